"""Triton's PTX gives NumPy's answers with no findings, and has findings once its synchronisation is cut."""

import itertools
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tilery.ptxsim import SimulationError

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def multiply(triton, dtype="float16", total="float32", flip_a=False, flip_b=False, edit=str):
    m, n, k = 80, 48, 256
    a, b, c = integers((m, k), dtype, 1), integers((k, n), dtype, 2), np.zeros((m, n), total)
    args = [a.T.copy() if flip_a else a, b.T.copy() if flip_b else b, c]
    sizes = {"M": m, "N": n, "K": k, "TILE": 64, "DEPTH": 32}
    report = triton.launch(triton.matmul, (2, 1), args, edit=edit, FLIP_A=flip_a, FLIP_B=flip_b, **sizes)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
    return report


@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize(
    "dtype, total",
    [("float16", "float32"), (BFLOAT16, "float32"), ("float32", "float32"), ("int8", "int32")],
    ids=str,
)
def test_matmul_is_exact(triton, dtype, total, flip_a, flip_b):
    report = multiply(triton, dtype, total, flip_a, flip_b)
    depth = 32 // np.dtype(dtype).itemsize
    assert report.instructions["mma"] == 2 * 64 * 64 * 256 // (16 * 8 * depth)


def test_matmul_accumulates_in_float16(triton):
    multiply(triton, total="float16")


def test_counts_fall_on_the_python_lines(triton):
    lines = {span.text: counts for span, counts in multiply(triton).by_line.items()}
    assert [text for text, counts in lines.items() if counts.instructions["mma"]] == [
        "total = tl.dot(a, b, total, out_dtype=C.dtype.element_ty)"
    ]
    assert lines["tl.store(C + i * N + j, total, (i < M) & (j < N))"].global_sectors == 80 * 48 * 4 // 32


def attend(triton, edit=str):
    q, k, v = np.random.default_rng(0).standard_normal((3, 256, 32)).astype(np.float16)
    out = np.zeros_like(q)
    triton.launch(triton.attention, 4, [q, k, v, out, np.int32(256)], edit=edit, D=32, TILE=64)
    weights = np.tril(np.exp(q.astype(float) @ k.astype(float).T / 32**0.5))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ v, atol=2e-3)


def test_attention(triton):
    attend(triton)


def normalise(triton, edit=str, dtype="float32", tolerance=1e-6):
    x = np.random.default_rng(0).standard_normal((3, 333)).astype(dtype)
    y = np.zeros_like(x)
    triton.launch(triton.softmax, 3, [x, y, np.int32(333)], edit=edit, WIDTH=512)
    weights = np.exp(x.astype(float))
    np.testing.assert_allclose(y.astype(float), weights / weights.sum(1, keepdims=True), rtol=tolerance)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-6), (BFLOAT16, 2**-8)], ids=str)
def test_softmax(triton, dtype, tolerance):
    normalise(triton, dtype=dtype, tolerance=tolerance)


def accumulate(triton, edit=str, dtype="int32"):
    x = integers(500, dtype)
    y = np.zeros_like(x)
    triton.launch(triton.scan, 1, [x, y, np.int32(500)], edit=edit, WIDTH=512)
    np.testing.assert_array_equal(y, x.cumsum())


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_scan(triton, dtype):
    accumulate(triton, dtype=dtype)


@pytest.mark.parametrize("dtype", ["int32", "float16", "float32"])
def test_atomics(triton, dtype):
    bins, weights = integers(768, "int32") + 4, integers(768, dtype, 1)
    sums, peaks = np.zeros(9, dtype), np.zeros(9, np.int32)
    triton.launch(triton.histogram, 3, [bins, weights, sums, peaks], WIDTH=256)
    np.testing.assert_array_equal(sums, np.bincount(bins, weights))
    np.testing.assert_array_equal(peaks, [np.flatnonzero(bins == i).max() for i in range(9)])


def test_a_lock_orders_blocks_only_with_release_and_acquire(triton):
    x, total, lock = integers((3, 128), "int32"), np.zeros(128, np.int32), np.zeros(1, np.int32)
    triton.launch(triton.locked_sum, 3, [x, total, lock], WIDTH=128, SEMANTICS="acq_rel")
    np.testing.assert_array_equal(total, x.sum(0))
    with pytest.raises(SimulationError, match=r"race: thread 0 of block 1 reads byte 0 of argument 1"):
        triton.launch(triton.locked_sum, 3, [x, total, lock], WIDTH=128, SEMANTICS="relaxed")


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16, "float32", "float64", "int8", "int64"], ids=str)
def test_arithmetic_rounds_as_numpy_does(triton, dtype):
    x, y = (np.random.default_rng(0).standard_normal((2, 256)) * 30).astype(dtype)
    z = np.zeros_like(x)
    triton.launch(triton.elementwise, 1, [x, y, z], WIDTH=256)
    np.testing.assert_array_equal(z, np.where(x < y, x * y, np.maximum(np.abs(x - y), y)))


def test_sort(triton):
    x, y = np.random.default_rng(0).standard_normal((2, 256), np.float32)
    triton.launch(triton.sort, 1, [x, y], WIDTH=256)
    np.testing.assert_array_equal(y, np.sort(x))


def test_a_product_smaller_than_its_warps(triton):
    x, y = integers((16, 16), "float16"), np.zeros((16, 16), np.float32)
    triton.launch(triton.gram, 1, [x, y], WIDTH=16)
    np.testing.assert_array_equal(y, x @ x.T)


BARRIER, WAIT = r"bar\.sync[^;]*;", r"cp\.async\.wait[^;]*;"


# Each group is deleted in turn. Triton's matmul has a barrier (1) that the one before it makes needless, and
# three waits (1 to 3) with no commit between them, of which the loop needs one.
@pytest.mark.parametrize(
    "kernel, pattern, needed, needless",
    [
        (multiply, BARRIER, [[0], [2], [3], [4], [5], [6], [7]], [[1]]),
        (multiply, WAIT, [[0], [1, 2, 3], [4]], [[1, 2]]),
        (attend, BARRIER, [[0], [1], [2], [3]], []),
        (attend, WAIT, [[0], [1]], []),
        (normalise, BARRIER, [[0], [1], [2]], []),
        (accumulate, BARRIER, [[0]], []),
    ],
)
def test_deleting_a_needed_barrier_or_wait_is_a_race(triton, kernel, pattern, needed, needless):
    def without(group):
        def edit(ptx):
            assert len(re.findall(pattern, ptx)) == len(set().union(*needed, *needless))
            position = itertools.count()
            return re.sub(pattern, lambda match: "" if next(position) in group else match[0], ptx)

        return edit

    for group in needless:
        kernel(triton, edit=without(group))
    for group in needed:
        with pytest.raises(SimulationError) as caught:
            kernel(triton, edit=without(group))
        spans = [caught.value.span, *(span for span, _ in caught.value.related)]
        assert caught.value.kind == "race"
        assert [Path(span.file).name for span in spans] == ["triton_kernels.py"] * 2
