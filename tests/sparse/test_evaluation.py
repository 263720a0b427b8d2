import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import tilery
from support.sparse_layouts import checked_dense, random_array
from tilery import ArgumentError, FormatError, TargetError, sparse
from tilery.sparse import evaluation

SPMV = "y(i) = A(i,j) * x(j)"


def test_any_operands_take_turns_in_one_expression(target, rng):
    a, x = random_array(rng, (5, 4)), random_array(rng, 4, 1)
    for _ in range(2):
        for A in (
            sparse.asarray(a, "csr"),
            sp.csc_array(a),
            sp.csr_matrix(a),
            sp.lil_array(a),
            a,
            a.tolist(),
        ):
            assert_array_equal(tilery.evaluate(SPMV, A=A, x=x), a @ x, strict=True)


def test_a_repeated_call_compiles_nothing(monkeypatch, rng):
    tilery.evaluate(SPMV, A=sparse.asarray(np.eye(2), "csr"), x=np.ones(2))
    monkeypatch.setattr(evaluation, "_first_kernel", None)
    a = random_array(rng, (7, 3))
    assert_array_equal(tilery.evaluate(SPMV, A=sparse.asarray(a, "csr"), x=np.ones(3)), a.sum(1))


def test_the_automatic_target_is_looked_up_at_each_call(monkeypatch):
    def chosen(target="auto"):
        return evaluation.kernel_for("y(i) = x(i)", {"x": np.ones(2)}, None, None, target).target.kind

    assert (chosen(), chosen({"kind": "interpreter"})) == ("cpu", "interpreter")
    with tilery.Target("interpreter"):
        assert chosen() == "interpreter"
    monkeypatch.setenv("TILERY_TARGET", "interpreter")
    assert chosen() == "interpreter"


def test_repeats_in_a_scipy_row_are_summed_and_its_arrays_stay(target):
    A = sp.csr_array(([1.0, 5.0, 3.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    C = tilery.evaluate(
        "C(i,j) = A(i,j) * B(i,j)", A=A, B=sp.csr_array(np.ones((1, 3))), formats={"C": "csr"}
    )
    assert checked_dense(C).tolist() == [[5, 0, 4]]
    assert (A.indices.tolist(), A.data.tolist(), A.indptr.tolist()) == ([2, 0, 2], [1, 5, 3], [0, 3])


def test_a_foreign_array_is_checked_at_each_call():
    A = sp.csr_array(np.eye(3))
    for _ in range(2):
        tilery.evaluate(SPMV, A=A, x=np.ones(3))
    A.indices[1] = 10**9
    with pytest.raises(FormatError, match="A: the coordinate 1000000000"):
        tilery.evaluate(SPMV, A=A, x=np.ones(3))


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
def test_torch_in_torch_out(torch, rng):
    a, x = torch.from_numpy(random_array(rng, (4, 3))), torch.ones(3, dtype=torch.float64)
    assert torch.equal(tilery.evaluate(SPMV, A=a.to_sparse_csr(), x=x), a @ x)


@pytest.mark.parametrize("dtype", ["float32", "int32", "complex64"])
@pytest.mark.parametrize("scale", [2, 0.5, 1j, np.float64(2)])
def test_types_promote_as_in_numpy(rng, dtype, scale):
    x = random_array(rng, 6, dtype=dtype)
    got = tilery.evaluate("y(i) = a * x(i)", a=scale, x=sparse.asarray(x, "s"), target="interpreter")
    assert_array_equal(got, scale * x, strict=True)


def test_an_imaginary_constant_adds_to_a_complex_result(target):
    y = np.ones(2, complex)
    assert tilery.evaluate("y(i) += x(i) * 2j", x=np.ones(2), y=y) is y
    assert y.tolist() == [1 + 2j] * 2


def test_out_is_reused(target, rng):
    a, y = random_array(rng, (5, 4)), np.full(5, np.nan)
    A = sparse.asarray(a, "csr")
    assert tilery.evaluate(SPMV, A=A, x=np.ones(4), out=y) is y
    assert_array_equal(y, a.sum(1))
    B = tilery.evaluate("B(i,j) = A(i,j) * A(i,j)", A=A, formats={"B": "csr"})
    view = B.to_scipy()
    A.values *= 2
    assert tilery.evaluate("B(i,j) = A(i,j) * A(i,j)", A=A, formats={"B": "csr"}, out=B) is B
    assert_array_equal(view.toarray(), 4 * a * a)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"x": np.ones(2, np.float16)}, ArgumentError, "x: .*float16"),
        ({"x": np.ones(3)}, ArgumentError, "index j .* A .* x"),
        ({"x": "text"}, ArgumentError, "x: "),
        ({}, ArgumentError, "x is missing"),
        ({"x": np.ones(2), "formats": "csr"}, tilery.TileryError, "must be a dict"),
        ({"x": np.ones(2), "formats": {"A": ["csr"]}}, FormatError, "must be a string"),
        ({"x": np.ones(2), "target": "cuda"}, TargetError, "cuda"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tilery.evaluate(SPMV, A=sparse.asarray(np.eye(2), "csr"), **options)
