"""How a kernel of index notation binds its operands and its result."""

import pickle

import numpy as np
import pytest

import tilery
from support.sparse_layouts import checked_dense
from tilery import sparse

MATRIX = np.array([[1.0, 0, 2], [0, 3, 0]])
X = np.array([1.0, 2, 3])


@pytest.fixture
def spmv(target):
    return tilery.compile("y(i) = A(i,j) * x(j)", formats={"A": "csr"}, target=target)


@pytest.fixture
def add(target):
    return tilery.compile("C(i,j) = A(i,j) + B(i,j)", formats=dict.fromkeys("ABC", "csr"), target=target)


def csr(array=MATRIX):
    return sparse.asarray(array, "csr")


def test_operands_go_by_name_or_position_in_any_format(spmv):
    assert isinstance(spmv, tilery.Kernel)
    for A in (csr(), csr().to_scipy(), sparse.asarray(MATRIX, "coo"), MATRIX):
        for got in (spmv(A=A, x=X), spmv(A, X), spmv(A, x=[1.0, 2, 3]), spmv(A, np.repeat(X, 2)[::2])):
            assert got.tolist() == [7, 6]


def test_unstated_types_follow_each_call(spmv):
    for a, x in [
        ("float32", "float32"),
        ("int32", "complex64"),
        ("float32", "float32"),
        ("float64", "float64"),
    ]:
        got = spmv(csr(MATRIX.astype(a)), X.astype(x))
        np.testing.assert_array_equal(got, MATRIX.astype(a) @ X.astype(x), strict=True)
    assert spmv(csr().astype(index_dtype="int64"), X).tolist() == [7, 6]


def test_a_python_number_adapts_and_a_numpy_one_does_not(target):
    kernel, x = tilery.compile("y(i) = a * x(i)", target=target), X.astype("float32")
    for a in (0.1, np.float64(0.1), 0.1, 2, 2j):
        np.testing.assert_array_equal(kernel(a, x), a * x, strict=True)


@pytest.mark.parametrize(
    "operands, cause",
    [
        ({"x": X[:2]}, "index j has the extent 3 in A .* but 2 in x"),
        ({"x": MATRIX}, "x: the expression gives it 1 indices"),
        ({"x": "text"}, "x: .* must be"),
        ({"x": X.astype("float32")}, "x: it must have dtype float64"),
        ({}, "x is missing"),
        ({"x": X, "z": X}, "one called z"),
        ({"x": X, "out": np.zeros(3)}, "index i has the extent 2 in A .* but 3 in out"),
        ({"x": X, "out": np.zeros(2, "float32")}, "out must have the result's dtype"),
        ({"x": X, "out": np.broadcast_to(0.0, 2)}, "read-only"),
    ],
)
def test_a_bad_operand_is_named(operands, cause):
    kernel = tilery.compile("y(i) = A(i,j) * x(j)", formats={"A": "csr"}, dtype="float64", target="cpu")
    with pytest.raises(tilery.ArgumentError, match=cause):
        kernel(A=csr(), **operands)


def test_bad_options_are_refused():
    with pytest.raises(tilery.CompileError, match="formats names 'B'"):
        tilery.compile("y(i) = A(i,j)", formats={"B": "csr"})
    with pytest.raises(tilery.FormatError, match=r"y: .* 2 modes"):
        tilery.compile("y(i) = A(i,j)", formats={"y": "csr"})
    with pytest.raises(tilery.TargetError):
        tilery.compile("y(i) = A(i,j)", formats={"A": "csr"}, target="cuda -arch=sm_80")
    with pytest.raises(tilery.ArgumentError, match="whole blocks"):
        tilery.compile("B(i,j) = A(i,j)", formats={"B": "bsr:2x2"}, target="interpreter")(MATRIX)


def test_out_may_be_strided_or_an_operand(spmv):
    memory = np.zeros(4)
    spmv(csr(), X, out=memory[::2])
    assert memory.tolist() == [7, 0, 6, 0]
    x = X.copy()
    assert spmv(csr(np.eye(3)[::-1]), x, out=x) is x
    assert x.tolist() == [3, 2, 1]


def test_out_gives_the_extent_of_a_broadcast_index(target):
    kernel = tilery.compile("Y(i,j) = x(j)", target=target)
    assert kernel(X, out=np.empty((2, 3))).tolist() == [[1, 2, 3]] * 2
    with pytest.raises(tilery.ArgumentError, match="extent is unknown"):
        kernel(X)


def test_accumulating_updates_in_place(target):
    kernel, y = tilery.compile("y(i) += A(i,j) * x(j)", formats={"A": "csr"}, target=target), np.ones(2)
    assert kernel(A=csr(), x=X, y=y) is y
    assert kernel(A=csr(), x=X, out=y) is y
    assert y.tolist() == [15, 13]
    with pytest.raises(tilery.ArgumentError, match="cannot be added"):
        kernel(A=csr(), x=X, y=np.ones(2, int))
    C = csr(np.eye(2, 3))
    assert (
        tilery.compile("C(i,j) += A(i,j)", formats={"A": "csr", "C": "csr"}, target=target)(A=csr(), C=C) is C
    )
    np.testing.assert_array_equal(checked_dense(C), MATRIX + np.eye(2, 3))


def test_out_of_the_same_pattern_keeps_its_arrays(add):
    A, C = csr(), add(csr(), csr())
    arrays = C.pos[1], C.crd[1], C.values
    for scale in (3, 4):
        assert add(A, csr(MATRIX * (scale - 1)), out=C) is C
        assert all(new is old for new, old in zip((C.pos[1], C.crd[1], C.values), arrays, strict=True))
        np.testing.assert_array_equal(checked_dense(C), MATRIX * scale)


@pytest.mark.parametrize("other", [np.zeros((2, 3)), np.ones((2, 3)), MATRIX[::-1], MATRIX[:, [1, 0, 2]]])
def test_out_of_another_pattern_is_assembled_again(add, other):
    add(csr(), csr(), out=csr())
    C = add(csr(), csr(), out=csr(other))
    assert C.nnz == 3
    np.testing.assert_array_equal(checked_dense(C), MATRIX * 2)


def test_it_survives_pickling_and_the_cache(add):
    again = tilery.compile(add.signature.text, formats=dict.fromkeys("ABC", "csr"), target=add.target)
    assert again.from_cache or add.target.kind != "cpu"
    for kernel in (again, pickle.loads(pickle.dumps(add)), tilery.Kernel(add.artifact)):
        np.testing.assert_array_equal(kernel(A=csr(), B=csr()).to_dense(), MATRIX * 2)


def test_an_export_runs(tmp_path):
    kernel = tilery.compile("B(i,j) = A(j,i)", formats={"A": "csr", "B": "csr"}, target="cpu")
    kernel.export(tmp_path / "kernel")
    np.testing.assert_array_equal(tilery.load(tmp_path / "kernel")(A=csr()).to_dense(), MATRIX.T)


def test_nothing_reaches_the_compiled_code_unvalidated(spmv):
    with pytest.raises(tilery.TileryError, match="index notation"):
        spmv.get_profiler()


def test_constants_alone_and_awkward_names(target):
    assert tilery.compile("a = 1 / 4", target=target)() == 0.25
    kernel = tilery.compile("int(for) = out(for,chunk) * block(chunk)", formats={"out": "csr"}, target=target)
    assert kernel(out=csr(), block=X).tolist() == [7, 6]


def test_edited_source_runs_and_is_never_replaced_by_a_variant():
    kernel = tilery.compile("B(i,j) = A(i,j) * 2.5", formats={"A": "csr", "B": "csr"}, target="cpu")
    edited = kernel.with_source(kernel.kernel_source.replace("2.5", "4.0"))
    for out in (None, csr()):
        np.testing.assert_array_equal(edited(csr(), out=out).to_dense(), MATRIX * 4)
    with pytest.raises(tilery.ArgumentError, match="edited source"):
        edited(csr().astype("float32"))
