"""Triton's PTX gives NumPy's answers with no findings, and has findings once its synchronisation is cut."""

import itertools
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tilery.ptxsim import SimulationError

BFLOAT16, E4M3, E5M2 = map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))


def integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def multiply(triton, dtype="float16", total="float32", flip_a=False, flip_b=False, edit=str, arch=80):
    m, n, k = 80, 48, 256
    a, b, c = integers((m, k), dtype, 1), integers((k, n), dtype, 2), np.zeros((m, n), total)
    args = [a.T.copy() if flip_a else a, b.T.copy() if flip_b else b, c]
    sizes = {"M": m, "N": n, "K": k, "TILE": 64, "DEPTH": 32}
    report = triton.launch(
        triton.matmul, (2, 1), args, edit=edit, arch=arch, FLIP_A=flip_a, FLIP_B=flip_b, **sizes
    )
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


def attend(triton, edit=str, arch=80):
    q, k, v = np.random.default_rng(0).standard_normal((3, 256, 32)).astype(np.float16)
    out = np.zeros_like(q)
    triton.launch(triton.attention, 4, [q, k, v, out, np.int32(256)], edit=edit, arch=arch, D=32, TILE=64)
    weights = np.tril(np.exp(q.astype(float) @ k.astype(float).T / 32**0.5))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ v, atol=2e-3)


@pytest.mark.parametrize("arch", [80, 90])
def test_attention(triton, arch):
    attend(triton, arch=arch)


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


@pytest.mark.parametrize(
    "dtype, total, arch, opcode",
    [
        (BFLOAT16, "float32", 90, "wgmma"),
        ("float32", "float32", 90, "wgmma"),
        ("int8", "int32", 90, "wgmma"),
        (E4M3, "float32", 90, "wgmma"),
        (E5M2, "float32", 90, "wgmma"),
        (E4M3, "float32", 89, "mma"),
    ],
    ids=str,
)
def test_later_architectures_multiply_each_type(triton, dtype, total, arch, opcode):
    assert multiply(triton, dtype, total, flip_b=True, arch=arch).instructions[opcode]


def multiply_tiles(triton, tile=(64, 64, 64), flip_a=False, flip_b=False, total="float32", **options):
    (m, n, k), (rows, columns, depth) = (80, 48, 272), tile
    a, b, c = integers((m, k), "float16", 1), integers((k, n), "float16", 2), np.zeros((m, n), total)
    args = [
        triton.Tiles(a.T.copy(), (depth, rows)) if flip_a else triton.Tiles(a, (rows, depth)),
        triton.Tiles(b.T.copy(), (columns, depth)) if flip_b else triton.Tiles(b, (depth, columns)),
        triton.Tiles(c, (rows, columns)),
        np.int32(k),
    ]
    grid = -(-m // rows), -(-n // columns)
    triton.launch(triton.tiled_matmul, grid, args, arch=90, FLIP_A=flip_a, FLIP_B=flip_b, **options)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (64, 64, 64)},
        {"tile": (64, 32, 32), "total": "float16"},
        {"tile": (64, 16, 16)},
        {"tile": (64, 8, 32), "flip_a": True},
        {"tile": (128, 128, 32), "flip_a": True, "warps": 8},
        {"tile": (64, 128, 64), "flip_b": True, "blocks": 2},
    ],
    ids=str,
)
def test_tensor_copies_feed_wgmma_in_each_swizzle_and_order(triton, options):
    multiply_tiles(triton, **options)


def multiply_in_roles(triton, edit=str):
    a, b = integers((100, 320), "float16", 1), integers((96, 320), "float16", 2)
    c = np.zeros((100, 96), "float16")
    report = triton.launch(triton.matmul_in_roles, 1, [a, b, c], edit=edit, arch=90, M=100, N=96, K=320)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float).T)
    return report


def test_a_producer_and_two_consumers_with_tensor_maps_made_on_the_device(triton):
    assert {"setmaxnreg", "tensormap", "stmatrix"} <= multiply_in_roles(triton).instructions.keys()


@pytest.mark.parametrize("rank", [1, 3, 5])
def test_a_box_over_the_edge_is_loaded_stored_and_added(triton, rank):
    shape, box, corner = (3, 4, 3, 11, 24)[-rank:], (2, 2, 2, 8, 16)[-rank:], (2, 1, 0, 5, 12)[-rank:]
    x, y, z = integers(shape, "float32"), np.zeros(shape, "float32"), np.ones(shape, "float32")
    triton.launch(
        triton.add_box, 1, [triton.Tiles(array, box) for array in (x, y, z)], arch=90, CORNER=corner
    )
    expected, inside = np.zeros_like(x), tuple(map(slice, corner, np.add(corner, box)))
    expected[inside] = x[inside] + 1
    np.testing.assert_array_equal([y, z], [expected, expected + 1])


def centre(triton, edit=str):
    x, y = integers((4, 512), "int32"), np.zeros((4, 512), "int32")
    report = triton.launch(triton.centre, 1, [x, y], edit=edit, arch=90, blocks=4, ROWS=4, WIDTH=512)
    np.testing.assert_array_equal(y, x - x.sum())
    return report


def test_a_sum_over_a_cluster(triton):
    assert centre(triton).instructions["mapa"]


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_float8_is_converted_as_ml_dtypes_does(triton, dtype):
    codes, wide = np.arange(256, dtype=np.uint8).view(dtype), np.zeros(256, np.float32)
    triton.launch(triton.convert, 1, [codes, wide], arch=90, WIDTH=256)
    np.testing.assert_array_equal(wide, codes.astype(np.float32))
    # Each value, each tie, values in between, and infinities, which saturate.
    x = np.concatenate([wide, (wide + np.roll(wide, 1)) / 2, wide * 1.1, wide * 0.3])
    y, largest = np.zeros(len(x), dtype), float(ml_dtypes.finfo(dtype).max)
    triton.launch(triton.convert, 1, [x, y], arch=90, WIDTH=len(x))
    np.testing.assert_array_equal(y.astype(float), x.clip(-largest, largest).astype(dtype).astype(float))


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


@pytest.mark.parametrize(
    "kernel, pattern, kind",
    [
        (multiply_tiles, r"fence\.proxy\.async[^;]*;", "race"),
        (multiply_tiles, r"wgmma\.(fence|wait)[^;]*;", "race"),
        (multiply_tiles, r"cp\.async\.bulk\.(commit|wait)[^;]*;", "race"),
        (multiply_tiles, r"mbarrier\.try_wait[^;]*;[^;]*;", "race"),
        (multiply_tiles, r"@%p\d+ mbarrier\.init[^;]*;", "uninitialized"),
        (multiply_tiles, r"@%p\d+ mbarrier\.arrive[^;]*;", "deadlock"),
        (multiply_in_roles, r"wgmma\.wait[^;]*;", "race"),
        (multiply_in_roles, r"(@%p\d+ )?mbarrier\.arrive[^;]*;", "deadlock"),
        (centre, r"barrier\.cluster\.arrive[^;]*;[^;]*;", "race|out_of_bounds"),
    ],
)
def test_each_deletion_from_a_hopper_kernel_is_found(triton, kernel, pattern, kind):
    texts = []
    kernel(triton, edit=lambda ptx: texts.append(ptx) or ptx)
    cuts = [texts[0][: match.start()] + texts[0][match.end() :] for match in re.finditer(pattern, texts[0])]
    assert cuts
    for cut in cuts:
        with pytest.raises(SimulationError) as caught:
            kernel(triton, edit=lambda _, cut=cut: cut)
        assert caught.value.kind in kind.split("|")
