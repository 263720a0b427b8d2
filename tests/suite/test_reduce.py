import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import FLOATS, INTEGERS, NUMBERS, assert_same, full_range, normal, small


@tilery.jit
def reduce_each(A, shape, dim, reductions, dtype, out_dtype, threads=128):
    """Row r of the result is `reductions[r]` of A, flattened. Each starts from a tile of ones."""
    A: T.Tensor(shape, dtype)
    kept = [size for axis, size in enumerate(shape) if axis != dim % len(shape)] or [1]
    Out = T.empty((len(reductions), *kept), out_dtype)
    with T.Kernel(1, threads=threads):
        tile = T.alloc_fragment(shape, dtype)
        out = T.alloc_fragment(kept, out_dtype)
        T.copy(A, tile)
        for row, (name, options) in list(enumerate(reductions)):
            T.fill(out, 1)
            getattr(T, f"reduce_{name}")(tile, out, dim=dim, **options)
            T.copy(out, Out[(row, *[0] * len(kept))])
    return Out


def check(a, dim, cases, out_dtype=None, threads=128):
    out_dtype = out_dtype or a.dtype.name
    reductions = [(name, options) for name, options, _ in cases]
    results = reduce_each(a, a.shape, dim, reductions, a.dtype.name, out_dtype, threads)
    for result, (_, _, expected) in zip(results, cases, strict=True):
        assert_same(result, np.atleast_1d(expected).astype(out_dtype))


def arithmetic_cases(a, dim):
    x = a.astype(np.float64 if a.dtype.name in FLOATS else np.int64)
    keep = {"clear": False}
    return [
        ("sum", {}, x.sum(dim)),
        ("max", {}, x.max(dim)),
        ("min", {}, x.min(dim)),
        ("absmax", {}, abs(x).max(dim)),
        ("abssum", {}, abs(x).sum(dim)),
        ("sum", keep, x.sum(dim) + 1),
        ("max", keep, np.maximum(x.max(dim), 1)),
        ("min", keep, np.minimum(x.min(dim), 1)),
    ]


@pytest.mark.parametrize("width", [1, 3, 33, 48, 100])
def test_each_element_counts_once_whatever_the_thread_count(width):
    a = np.arange(1, width + 1, dtype=np.float32)
    check(a, 0, [("sum", {}, width * (width + 1) / 2)], threads=48)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_rows_reduce_in_every_dtype(rng, dtype):
    a = small(rng, (5, 37), dtype, limit=3)
    if not dtype.startswith("uint"):
        a[0] = -3
    check(a, 1, arithmetic_cases(a, 1))


@pytest.mark.parametrize("shape, dim", [((37, 21), 0), ((3, 5, 19), 0), ((3, 5, 19), 1), ((3, 5, 19), -1)])
def test_any_axis_reduces(rng, shape, dim):
    a = small(rng, shape, limit=50)
    check(a, dim, arithmetic_cases(a, dim))


@pytest.mark.parametrize("dtype, out_dtype, value", [("float16", "float32", 1001), ("int8", "int32", 101)])
def test_sums_accumulate_in_the_dtype_of_out(dtype, out_dtype, value):
    check(np.full((2, 101), value, dtype), 1, [("sum", {}, [101 * value] * 2)], out_dtype)


@pytest.mark.parametrize("dtype", INTEGERS[::3])
def test_integer_reductions_cover_the_whole_range(rng, dtype):
    a = full_range(rng, (9, 3), dtype)
    cases = [
        ("bitand", {}, np.bitwise_and.reduce(a, 1)),
        ("bitor", {}, np.bitwise_or.reduce(a, 1)),
        ("bitxor", {}, np.bitwise_xor.reduce(a, 1)),
        ("bitxor", {"clear": False}, np.bitwise_xor.reduce(a, 1) ^ 1),
        ("sum", {}, a.sum(1, dtype)),
        ("max", {}, a.max(1)),
        ("min", {}, a.min(1)),
    ]
    check(a, 1, cases)


@pytest.mark.parametrize("dtype, dim", [("float32", 1), ("float32", 0), ("float16", 1), ("float64", 1)])
def test_max_and_min_skip_nan_unless_asked(rng, dtype, dim):
    a = normal(rng, (6, 37), dtype)
    a[0, 0] = a[1, 36] = a[2, 17] = np.nan
    a[3] = -np.inf
    a = a if dim == 1 else a.T.copy()
    propagate = {"nan_propagate": True}
    cases = [
        ("max", {}, np.nanmax(a, dim)),
        ("min", {}, np.nanmin(a, dim)),
        ("absmax", {}, np.nanmax(abs(a), dim)),
        ("max", propagate, a.max(dim)),
        ("min", propagate, a.min(dim)),
        ("absmax", propagate, abs(a).max(dim)),
        ("max", {"clear": False, **propagate}, np.maximum(a.max(dim), 1)),
    ]
    check(a, dim, cases)


def test_reductions_mix_scopes_and_may_keep_the_axis(rng):
    @tilery.jit
    def sums(A: T.Tensor((6, 20), T.float32)):
        rows = T.empty((6, 1), T.float32)
        columns = T.empty((20,), T.float32)
        with T.Kernel(1):
            shared = T.alloc_shared((6, 20), T.float32)
            fragment = T.alloc_fragment((6, 20), T.float32)
            row_sums = T.alloc_fragment((6, 1), T.float32)
            column_max = T.alloc_shared((20,), T.float32)
            T.copy(A, shared)
            T.copy(A, fragment)
            T.reduce_sum(shared, row_sums)
            T.reduce(fragment, column_max, "max", 0, True)
            T.copy(row_sums, rows)
            T.copy(column_max, columns)
        return rows, columns

    a = small(rng, (6, 20))
    rows, columns = sums(a)
    assert_same(rows, a.sum(1, keepdims=True))
    assert_same(columns, a.max(0))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize("dim", [0, 1])
def test_scans_are_inclusive_from_either_end(rng, dtype, dim):
    @tilery.jit
    def scans(A: T.Tensor((11, 37), dtype)):
        Out = T.empty((4, 11, 37), dtype)
        with T.Kernel(1):
            tile = T.alloc_shared((11, 37), dtype)
            out = T.alloc_fragment((11, 37), dtype)
            T.copy(A, tile)
            T.cumsum(tile, out, dim=dim)
            T.copy(out, Out[0, 0, 0])
            T.cummax(tile, out, dim=dim)
            T.copy(out, Out[1, 0, 0])
            T.cummax(tile, out, dim=dim, reverse=True)
            T.copy(out, Out[2, 0, 0])
            T.cumsum(tile, dim=dim, reverse=True)
            T.copy(tile, Out[3, 0, 0])
        return Out

    a = small(rng, (11, 37), dtype, limit=20)
    forward = [ufunc.accumulate(a, dim) for ufunc in (np.add, np.maximum)]
    backward = [np.flip(ufunc.accumulate(np.flip(a, dim), dim), dim) for ufunc in (np.maximum, np.add)]
    assert_same(scans(a), np.stack(forward + backward).astype(dtype))


def test_a_scan_runs_down_the_rows_and_stays_in_its_region():
    @tilery.jit
    def count():
        Out = T.empty((2, 32, 64), T.float32)
        with T.Kernel(1):
            tile = T.alloc_shared((32, 64), T.float32)
            T.fill(tile, 1)
            T.cumsum(tile)
            T.copy(tile, Out[0, 0, 0])
            T.fill(tile, 1)
            T.cumsum(tile[4:8, :])
            T.copy(tile, Out[1, 0, 0])
        return Out

    whole, part = count()
    assert whole.T.tolist() == [list(range(1, 33))] * 64
    assert part.T.tolist() == [[1] * 4 + [1, 2, 3, 4] + [1] * 24] * 64


@pytest.mark.parametrize("source, result", [("int8", "int32"), ("int32", "uint64"), ("int64", "float32")])
def test_the_most_negative_integer_has_its_magnitude_in_a_wider_result(source, result):
    @tilery.jit
    def magnitudes(A: T.Tensor(20, source)):
        Out = T.empty(2, dtype=result)
        with T.Kernel(1):
            tile, out = T.alloc_shared(20, source), T.alloc_shared(2, result)
            T.copy(A, tile)
            T.reduce_absmax(tile, out[0:1])
            T.reduce_abssum(tile, out[1:2])
            T.copy(out, Out)
        return Out

    a = np.zeros(20, source)
    a[3] = a[19] = least = np.iinfo(source).min
    assert magnitudes(a).tolist() == [-least, -2 * least]
