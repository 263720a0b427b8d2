import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import DTYPES, assert_same, normal, small


@pytest.mark.parametrize("dtype", DTYPES)
def test_tiles_pass_through_every_scope_with_ragged_edges(rng, dtype):
    @tilery.jit
    def copy(A: T.Tensor((19, 45), dtype)):
        B = T.empty((19, 45), dtype)
        with T.Kernel(3, 3) as (bx, by):
            shared = T.alloc_shared((8, 20), dtype)
            fragment = T.alloc_fragment((8, 20), dtype)
            T.copy(A[by * 8, bx * 20], shared)
            T.copy(shared, fragment)
            T.copy(fragment, B[by * 8, bx * 20])
        return B

    a = small(rng, (19, 45), dtype, limit=100)
    assert_same(copy(a), a)


@pytest.mark.parametrize(
    "source, tile, destination",
    [
        ("float32", "float16", "float32"),
        ("float32", "bfloat16", "float64"),
        ("float16", "float32", "bfloat16"),
        ("float64", "int8", "float16"),
        ("int64", "int32", "uint8"),
        ("int16", "bool", "float32"),
    ],
)
def test_a_copy_converts_at_every_step(rng, source, tile, destination):
    @tilery.jit
    def convert(A: T.Tensor((5, 37), source)):
        B = T.empty((5, 37), destination)
        with T.Kernel(1):
            shared = T.alloc_shared((5, 37), tile)
            T.copy(A, shared)
            T.copy(shared, B)
        return B

    a = (normal(rng, (5, 37)) * 10).astype(source)
    assert_same(convert(a), a.astype(tile).astype(destination))


def test_a_tile_that_hangs_over_any_edge_is_padded_with_zeros(rng):
    @tilery.jit
    def window(A: T.Tensor((5, 11), T.float32), row: T.int32, column: T.int32):
        B = T.empty((4, 16), T.float32)
        with T.Kernel(1):
            tile = T.alloc_shared((4, 16), T.float32)
            T.fill(tile, 9)
            T.copy(A[row, column], tile)
            T.copy(tile, B)
        return B

    a = small(rng, (5, 11)) + 5
    padded = np.pad(a, 40)
    for row, column in [(0, 0), (-2, -3), (3, 9), (-4, 0), (0, 11), (1, -20), (20, 20)]:
        assert_same(window(a, row, column), padded[40 + row : 44 + row, 40 + column : 56 + column])
    assert not window(a, 2**31 - 1, -(2**31)).any()


def test_stores_past_any_edge_are_dropped_axis_by_axis():
    @tilery.jit
    def stamp(A: T.Tensor((5, 11), T.int32), row: T.int32, column: T.int32):
        with T.Kernel(1):
            tile = T.alloc_fragment((3, 8), T.int32)
            T.fill(tile, 1)
            T.copy(tile, A[row, column])

    for row, column in [(0, 0), (-1, -3), (3, 9), (5, 0), (1, -8)]:
        memory = np.zeros((7, 5, 11), np.int32)
        expected = np.zeros((25, 31), np.int32)
        expected[10 + row : 13 + row, 10 + column : 18 + column] = 1
        stamp(memory[3], row, column)
        assert_same(memory[3], expected[10:15, 10:21])
        assert memory.sum() == memory[3].sum()


def test_axes_of_extent_one_are_dropped_and_the_rest_pair_up(rng):
    @tilery.jit
    def gather(Q: T.Tensor((2, 10, 3, 6), T.float32)):
        rows = T.empty((4, 6), T.float32)
        column = T.empty((1, 4), T.float32)
        point = T.empty((2, 6), T.float32)
        element = T.empty((1,), T.int32)
        with T.Kernel(1) as b:
            start = (b + 1) * 4
            stop = (b + 2) * 4
            named = Q[1, start:stop, 2, :]
            tile = T.alloc_shared((4, 6), T.float32)
            T.copy(named, tile)
            T.copy(tile, rows)
            T.copy(Q[1, start:stop, 2, 5], column)
            T.copy(Q[0, 9, 1, 0], point)
            T.copy(Q[1, 1, 1, 1], element[0])
        return rows, column, point, element

    q = small(rng, (2, 10, 3, 6), limit=100)
    rows, column, point, element = gather(q)
    assert_same(rows, q[1, 4:8, 2])
    assert_same(column, q[1, None, 4:8, 2, 5])
    assert_same(point, q[0, 9, 1:3])
    assert_same(element, q[1, 1, 1, 1:2].astype(np.int32))


def test_slices_may_have_run_time_extents(rng):
    @tilery.jit
    def prefix(A: T.Tensor((8, 20), T.float32), rows: T.int32):
        B = T.empty((8, 20), T.float32)
        with T.Kernel(1):
            tile = T.alloc_shared((8, 20), T.float32)
            T.fill(tile, -1)
            T.copy(A[0:rows, :], tile[0:rows, :])
            T.copy(tile, B)
        return B

    a = small(rng, (8, 20))
    for rows in (0, 1, 5, 8):
        assert_same(prefix(a, rows), np.where(np.arange(8)[:, None] < rows, a, -1))


def test_copy_within_one_tile_reads_before_it_writes():
    @tilery.jit
    def shift(A: T.Tensor(40, T.int32)):
        with T.Kernel(1):
            tile = T.alloc_shared(40, T.int32)
            T.copy(A, tile)
            T.copy(tile[0:37], tile[3:40])
            T.copy(tile, A)

    a = np.arange(40, dtype=np.int32)
    shift(a)
    assert a.tolist() == [0, 1, 2, *range(37)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool"])
def test_fill_sets_a_buffer_a_region_or_an_element(dtype):
    @tilery.jit
    def paint(value: T.float32):
        A = T.empty((6, 21), dtype)
        with T.Kernel(1):
            tile = T.alloc_fragment((6, 21), dtype)
            T.fill(tile, 3)
            T.clear(tile[1:3, 2:19])
            T.fill(tile[4, :], value)
            T.clear(tile[5, 20])
            T.copy(tile, A)
        with T.Kernel(1):
            T.clear(A[0, 18:30])
        return A

    expected = np.full((6, 21), 3.0)
    expected[1:3, 2:19] = expected[5, 20] = expected[0, 18:] = 0
    expected[4] = 7.5
    assert_same(paint(7.5), expected.astype(dtype))


def test_fragments_take_broadcast_transposed_and_divided_indices(rng):
    @tilery.jit
    def shuffle(A: T.Tensor((12, 20), T.float32)):
        B = T.empty((20, 12), T.float32)
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((12, 20), T.float32)
            first = T.alloc_fragment((12,), T.float32)
            out = T.alloc_fragment((20, 12), T.float32)
            T.copy(A, tile)
            for i in T.Parallel(12):
                first[i] = tile[i, 0]
            corner = tile[11, 19]
            for j, i in T.Parallel(20, 12):
                out[j, i] = tile[i, j] + 10 * tile[i, j // 2] + 100 * first[i] + 1000 * corner
            T.copy(out, B)
        return B

    a = small(rng, (12, 20))
    assert_same(shuffle(a), (a + 10 * a[:, np.arange(20) // 2] + 100 * a[:, :1] + 1000 * a[-1, -1]).T)


def test_a_parallel_loop_sees_all_of_the_one_before(rng):
    @tilery.jit
    def mix(A: T.Tensor((16, 16), T.float32)):
        B = T.empty((16, 16), T.float32)
        with T.Kernel(1):
            first = T.alloc_shared((16, 16), T.float32)
            second = T.alloc_shared((16, 16), T.float32)
            for i, j in T.Parallel(16, 16):
                first[i, j] = A[i, j] + 1
            for i, j in T.Parallel(16, 16):
                second[i, j] = first[j, i] + first[15 - i, (j + 1) % 16]
            for i, j in T.Parallel(16, 16):
                first[i, j] = second[i, j] * 2
            T.copy(first, B)
        return B

    a = small(rng, (16, 16))
    assert_same(mix(a), 2 * (a.T + np.roll(a[::-1], -1, axis=1) + 2))


def test_views_share_memory(rng):
    @tilery.jit
    def alias(A: T.Tensor((4, 6), T.float32)):
        flat = T.empty((24,), T.float32)
        halves = T.empty((4, 12), T.uint16)
        regrouped = T.empty((3, 8), T.float32)
        with T.Kernel(1):
            tile = T.alloc_shared((4, 6), T.float32)
            line = T.reshape(tile, (24,))
            T.copy(A, tile)
            line[7] = 99
            T.copy(line, flat)
            T.copy(T.view(tile, (4, 12), T.uint16), halves)
            T.copy(T.Tensor((3, 8), T.float32, A.data), regrouped)
        return flat, halves, regrouped

    a = normal(rng, (4, 6))
    changed = a.copy()
    changed[1, 1] = 99
    flat, halves, regrouped = alias(a)
    assert_same(flat, changed.ravel())
    assert_same(halves, changed.view(np.uint16))
    assert_same(regrouped, a.reshape(3, 8))


def test_im2col_gathers_padded_patches(rng):
    @tilery.jit
    def patches(image: T.Tensor((2, 5, 6, 3), T.float32)):
        columns = T.empty((24, 32), T.float32)
        with T.Kernel(3, 2) as (bx, by):
            tile = T.alloc_shared((8, 16), T.float32)
            T.im2col(image, tile, bx, by, 3, 2, 1, 1)
            T.copy(tile, columns[bx * 8, by * 16])
        return columns

    image = small(rng, (2, 5, 6, 3), limit=100)
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)])
    expected = [padded[n, h : h + 3, w : w + 3].ravel() for n in (0, 1) for h in (0, 2, 4) for w in (0, 2, 4)]
    assert_same(patches(image)[:18, :27], np.stack(expected))


def test_hints_change_nothing(rng):
    @tilery.jit(pass_configs={"tl.disable_tma_lower": True, "tl.some_future_key": 3})
    def hinted(A: T.Tensor((32, 64), T.float16)):
        B = T.empty((32, 64), T.float16)
        with T.Kernel(2, 2) as (bx, by):
            tile = T.alloc_shared((16, 32), T.float16, scope="shared")
            T.use_swizzle(panel_size=2, enable=True)
            T.annotate_layout({tile: tilery.layout.make_swizzled_layout(tile)})
            T.disable_warp_group_reg_alloc()
            T.assume(bx < 2)
            T.copy(A[by * 16, bx * 32], tile, coalesced_width=8, eviction_policy="evict_first")
            for i, j in T.Parallel(16, 32, coalesced_width=4):
                B[by * 16 + i, bx * 32 + j] = tile[i, j]
        return B

    a = normal(rng, (32, 64), "float16")
    assert_same(hinted(a), a)
