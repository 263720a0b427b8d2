import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.sparse_layouts import checked_dense, random_array
from tilery import ArgumentError, CompileError, sparse

i, j, k = sparse.get_index_vars(3)


def test_a_dense_result_is_written_in_place(target, rng):
    a, x, held = random_array(rng, (4, 4)), random_array(rng, 4, 1), np.ones(4)
    A, X, y = sparse.asarray(a, "csr"), sparse.asarray(x), sparse.asarray(held)
    y[i] += A[i, j] * X[j]
    assert_array_equal(held, 1 + a @ x)
    y[i] = A[i, j] * y[j] - X[i]
    assert_array_equal(held, a @ (1 + a @ x) - x)


def test_a_sparse_result_takes_the_new_pattern(target, rng):
    a = random_array(rng, (5, 5), 0.3)
    A, C = sparse.asarray(a, "csr"), sparse.Tensor([5, 5], "csr")
    C[i, j] = A[i, k] * A[k, j]
    assert_array_equal(checked_dense(C), a @ a)
    C[i, j] -= A[j, i]
    assert_array_equal(checked_dense(C), a @ a - a.T)


def test_scalars_functions_and_broadcasting(target, rng):
    x = random_array(rng, 6, 0.5)
    X, total, table = sparse.asarray(x, "s"), sparse.Tensor(), sparse.zeros((6, 2))
    total[None] = X[i] * X[i]
    total[None] += abs(-X[i])
    assert float(total) == x @ x + abs(x).sum()
    table[i, j] = np.float64(2) * sparse.exp(X[i]) / total + (1 - np.cos(X[i]))
    assert_allclose(table.to_dense().T, [2 * np.exp(x) / float(total) + 1 - np.cos(x)] * 2, rtol=1e-14)
    table[i, j] = 7
    assert (table.values == 7).all()


def test_the_result_keeps_its_dtype_and_shape():
    x, narrow, whole = (
        sparse.asarray([0.5, 0], "s"),
        sparse.zeros(2, "s", "float32"),
        sparse.zeros(2, dtype=int),
    )
    narrow[i] = x[i]
    assert_array_equal(narrow.values, np.float32([0.5]), strict=True)
    with pytest.raises(ArgumentError, match="cannot assign values of dtype float64"):
        whole[i] = x[i]
    with pytest.raises(ArgumentError, match="extent 2"):
        sparse.zeros(3)[i] = x[i]


def test_indices_differ_even_if_their_names_do_not():
    (other,) = sparse.index_vars("i")
    x = sparse.asarray([1.0, 2.0])
    assert repr(x[i] * (x[other] + 1)) == "A(i) * (A(i2) + B)"


def test_mistakes_are_named():
    A = sparse.asarray(np.eye(2), "csr")
    with pytest.raises(ArgumentError, match="takes 2 index variables"):
        A[i]
    with pytest.raises(ArgumentError, match="takes 2 index variables"):
        A[i, 0]
    with pytest.raises(ArgumentError, match="asarray"):
        A[i, j] * np.ones(2)
    with pytest.raises(ArgumentError, match="from_coords"):
        A[0, 1] = 1
    with pytest.raises(CompileError, match="limit"):
        sum([A[i, j]] * 5000)
