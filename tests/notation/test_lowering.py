"""Each mechanism of the generated code, through the public call."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import tilery
from support import presence
from support.random_notation import draw_case
from support.sparse_layouts import checked_dense, random_array
from tilery import sparse
from tilery.notation import chunks, sorting
from tilery.notation.functions import FUNCTIONS

PRODUCT = "C(i,j) = A(i,k) * B(k,j)"


def run(text, target, result=None, **operands):
    formats = {text.partition("(")[0]: result} if result else None
    return tilery.evaluate(text, formats=formats, target=target, **operands)


def tensor(rows, format):
    return sparse.asarray(np.array(rows, float), format)


def random_csr(rng, shape, count):
    coords = [rng.integers(extent, size=count) for extent in shape]
    return scipy.sparse.coo_array((rng.integers(1, 5, count).astype(float), coords), shape=shape).tocsr()


def assert_same_csr(got, want):
    want.sort_indices()
    for mine, theirs in zip(
        (got.pos[1], got.crd[1], got.values), (want.indptr, want.indices, want.data), strict=True
    ):
        np.testing.assert_array_equal(mine, theirs)


# Sparse results, mode orders and merges


@pytest.mark.parametrize(
    "a, b, c",
    [
        ("csr",) * 3,
        ("csc", "csr", "coo"),
        ("coo", "csc", "csr"),
        ("csr", "coo", "csc"),
        ("dcsr", "bsr:2x1", "bsr:1x2"),
    ],
)
def test_a_product_is_sorted_and_unique(target, a, b, c):
    got = run(PRODUCT, target, c, A=tensor([[1, 2], [0, 0], [0, 3]], a), B=tensor([[0, 4], [5, 6]], b))
    assert checked_dense(got).tolist() == [[10, 16], [0, 0], [15, 18]]
    assert got.to_format("csr").pos[1].tolist() == [0, 2, 2, 4]


def test_disjoint_patterns_give_an_empty_tensor_that_can_be_used(target):
    text, A = "C(i,j) = A(i,j) * B(i,j)", tensor([[1, 0], [0, 2]], "csr")
    empty = run(text, target, "csr", A=A, B=tensor([[0, 3], [4, 0]], "csr"))
    assert (empty.nnz, empty.pos[1].tolist()) == (0, [0, 0, 0])
    assert run(text, target, "csr", A=A, B=empty).nnz == 0


@pytest.mark.parametrize("source", ["dense", "csr", "sd:1,0", "coo", "bsr:2x1"])
def test_every_format_copies_and_transposes_into_every_other(target, source):
    array = np.array([[0.0, 1, 2], [3, 0, 0]])
    for format, (left, want) in itertools.product(
        ["dd:1,0", "csr", "sd", "uc:1,0"], [("i,j", array), ("j,i", array.T)]
    ):
        got = run(f"B({left}) = A(i,j)", target, format, A=sparse.asarray(array, source))
        np.testing.assert_array_equal(checked_dense(got), want)


@pytest.mark.parametrize(
    "value, want", [("b(i) - c(i)", [1, -3, 0]), ("b(i) + b(i)", [2, 0, 4]), ("b(i) + 1", [2, 1, 3])]
)
def test_merges(target, value, want):
    operands = {
        name: tensor(rows, "s") for name, rows in {"b": [1, 0, 2], "c": [0, 3, 2]}.items() if name in value
    }
    got = run(f"a(i) = {value}", target, "s", **operands)
    assert checked_dense(got).tolist() == want
    assert got.nnz == (2 if value == "b(i) + b(i)" else 3)  # a zero that is computed is kept


def test_diagonal_and_trace(target):
    A = tensor([[1, 2], [0, 4]], "csr")
    assert run("a(i) = A(i,i)", target, A=A).tolist() == [1, 4]
    assert run("a = A(i,i)", target, A=A) == 5


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_an_empty_sum_annihilates_nan(target, format):
    A, z = tensor([[1, 0], [0, 0]], format), np.array([2, np.nan])
    assert run("y(i) = abs(A(i,j) * z(j)) * z(i)", target, A=A, z=z).tolist() == [4, 0]


def test_a_transpose_leaves_a_remark(target):
    formats = dict.fromkeys("ABC", "csr")
    (remark,) = tilery.compile("C(i,j) = A(i,j) + B(j,i)", formats=formats, target=target).remarks
    assert "transposes B(j,i)" in remark
    assert tilery.compile("C(i,j) = A(i,j) + B(i,j)", formats=formats, target=target).remarks == []


@pytest.mark.parametrize("seed", range(10**6, 10**6 + 12))
def test_patterns_nan_and_out_in_many_chunks(monkeypatch, seed):
    monkeypatch.setattr(chunks, "TRIPS_PER_CHUNK", 8)
    monkeypatch.setattr(sorting, "_ENTRIES_PER_CHUNK", 8)
    presence.check(draw_case(seed), "cpu" if seed % 3 == 0 else "interpreter", np.random.default_rng(seed))


# Large inputs


@pytest.mark.parametrize(
    "columns, per_row",
    [(3000, 2), (3000, 40), (10**6, 12), (2**31 - 1, 12)],
    ids=["rank", "bits", "wide", "hashed"],
)
def test_each_way_to_sort_a_row(rng, columns, per_row):
    inner = 20_000 if columns == 10**6 else 300
    a, b = random_csr(rng, (200, inner), 200 * 12), random_csr(rng, (inner, columns), inner * per_row)
    used, compact = np.unique(b.indices, return_inverse=True)
    want = a @ scipy.sparse.csr_array((b.data, compact, b.indptr))
    want = scipy.sparse.csr_array((want.data, used[want.indices], want.indptr), shape=(200, columns))
    got = run(PRODUCT, "cpu", "csr", A=a, B=b)
    assert_same_csr(got, want)
    got.values[:] = 0
    assert_same_csr(run(PRODUCT, "cpu", "csr", A=a, B=b, out=got), want)


@pytest.mark.parametrize("shape", [(300, 500), (70_000, 90_000)], ids=["one pass", "two passes"])
def test_a_large_transpose_and_sum(rng, shape):
    a, b = random_csr(rng, shape, 100_000), random_csr(rng, shape[::-1], 100_000)
    assert_same_csr(run("C(i,j) = A(i,j) + B(j,i)", "cpu", "csr", A=a, B=b), (a + b.T).tocsr())


@pytest.mark.parametrize("n", [10**9, 10**15])
@pytest.mark.parametrize(
    "value, want",
    [
        ("A(i,j) + A(j,i)", {(0, -1): 3, (-1, 0): 3, (5, 5): 8}),
        ("A(i,k) * A(k,j)", {(0, 0): 2, (-1, -1): 2, (5, 5): 16}),
    ],
)
def test_cost_follows_the_entries_and_not_the_extents(target, n, value, want):
    A = sparse.from_coords([[0, n - 1, 5], [n - 1, 0, 5]], [1.0, 2.0, 4.0], (n, n), "dcsr")
    got = run(f"C(i,j) = {value}", target, "dcsr", A=A)
    assert dict(zip(map(tuple, got.coords.T.tolist()), got.values, strict=True)) == {
        (i % n, j % n): value for (i, j), value in want.items()
    }


def test_a_tensor_of_the_highest_rank_transposes(rng):
    indices, array = "abcdefghijklmnop", random_array(rng, (2,) * 16, 0.001)
    text = f"B({','.join(indices)}) = A({','.join(reversed(indices))})"
    got = run(text, "cpu", "coo", A=sparse.asarray(array, "csf"))
    np.testing.assert_array_equal(checked_dense(got), array.T)


def test_a_sum_of_eight_grows_linearly(rng):
    def source(count):
        names = "ABDEFGHK"[:count]
        text = f"C(i,j) = {' + '.join(f'{name}(i,j)' for name in names)}"
        kernel = tilery.compile(text, formats=dict.fromkeys(f"C{names}", "dcsr"), target="cpu")
        arrays = [random_array(rng, (9, 7), 0.1) for _ in names]
        np.testing.assert_array_equal(checked_dense(kernel(*arrays)), sum(arrays))
        return kernel.kernel_source

    assert len(source(8)) < 2.5 * len(source(4))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_kernel_takes_any_number_of_columns(rng, dtype):
    kernel = tilery.compile("Y(i,k) = A(i,j) * X(j,k)", formats={"A": "csr"}, dtype=dtype, target="cpu")
    a = random_csr(rng, (50, 40), 300).astype(dtype)
    for columns in [*range(35), 64, 127, 128, 255, 300]:
        X = rng.integers(-4, 5, (40, columns)).astype(dtype)
        np.testing.assert_array_equal(kernel(a, X), a @ X, strict=True)


def test_results_have_the_same_bits_for_every_thread_count():
    program = """
import hashlib, numpy as np, scipy.sparse, tilery
A = scipy.sparse.random_array((2000, 2000), density=0.05, format="csr", rng=0)
x = np.random.default_rng(0).random(2000)
for text in ("y(j) = A(i,j) * x(i)", "s = A(i,j) * x(i)"):
    print(hashlib.sha256(tilery.evaluate(text, A=A, x=x, target="cpu")).hexdigest())
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"TILERY_NUM_THREADS": threads}
        )
        for threads in ("1", "5")
    }
    assert len(outputs) == 1


# Values


@pytest.mark.parametrize("dtype", ["float64", "complex128", "int32"])
def test_functions_match_numpy(dtype):
    x = np.array([0, 0.5 + 2j, -0.25 - 0.75j, -1, 3 - 1j, 30 + 0.5j])
    x = (x if dtype == "complex128" else x.real).astype(dtype)
    others = {"relu": lambda x: np.maximum(x, 0), "rsqrt": lambda x: 1 / np.sqrt(x)}
    others |= {"sigmoid": scipy.special.expit, "erf": scipy.special.erf}
    for name, traits in FUNCTIONS.items():
        if traits.takes_complex or dtype != "complex128":
            with np.errstate(all="ignore"):
                want = (others.get(name) or getattr(np, name))(x)
            got = run(f"y(i) = {name}(x(i))", "interpreter", x=sparse.asarray(x, "s"))
            np.testing.assert_allclose(got, want, rtol=1e-14, atol=1e-20, strict=True, err_msg=name)


def test_complex_division_does_not_overflow(target):
    a, b = np.array([1e300 + 2e300j, 1, 3j]), np.array([2e300 - 1e300j, 1e-200j, 4 + 1j])
    np.testing.assert_allclose(run("y(i) = a(i) / b(i)", target, a=a, b=b), a / b, rtol=1e-14)


def test_a_sparse_divisor_is_refused():
    with pytest.raises(tilery.CompileError, match=r"cannot divide by b\(i\), which is sparse"):
        tilery.compile("y(i) = a(i) / b(i)", formats={"b": "s"})


def test_the_function_reads_back_from_its_script():
    formats = {"A": "coo", "B": "csc", "C": "dcsr"}
    func = tilery.compile(PRODUCT, formats=formats, dtype="complex64", target="interpreter").prim_func
    tilery.ir.assert_structural_equal(tilery.from_source(func.script()), func)
