"""The other atomics, reducers, and the small operations that are written out as loops."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small
from tilery.ir.traversal import walk


def test_the_other_atomics(rng):
    @tilery.jit
    def update(
        X: T.Tensor((5, 8), T.float32),
        Sums: T.Tensor((2, 8), T.float32),
        Words: T.Tensor(4, T.int32),
        Halves: T.Tensor(6, T.float16),
        Seen: T.Tensor(5, T.float16),
        Pairs: T.Tensor((5, 2), T.float32),
    ):
        with T.Kernel(5, threads=32) as b:
            for i in T.Parallel(2):
                T.atomic_addx4(Sums[0, i * 4], X[b, i * 4])
            for i in T.Parallel(4):
                T.atomic_addx2(Sums[1, i * 2], X[b, i * 2])
            if T.get_thread_binding() == b:
                T.atomic_or(Words[0], 1 << b, memory_order="release")
                T.atomic_store(Words[1], 7, memory_order="relaxed")
                T.atomic_add(Words[2], T.atomic_load(Words[3], memory_order="acquire"))
                T.atomic_store(Halves[b], T.atomic_load(Halves[b]) + 0.5)
                Seen[b] = T.atomic_load(Halves[b + 5])
                Seen[b] += T.extract_lane(T.atomic_addx2(Pairs[b, 0], X[b, 0], return_prev=True), 1)

    x, sums, words = small(rng, (5, 8)), np.zeros((2, 8), np.float32), np.int32([64, 1, 0, 3])
    halves, seen = np.arange(6, dtype=np.float16), np.ones(5, np.float16)
    pairs = np.arange(10, dtype=np.float32).reshape(5, 2)
    update(x, sums, words, halves, seen, pairs)
    assert_same(pairs - x[:, :2], np.arange(10, dtype=np.float32).reshape(5, 2))
    assert_same(sums, x.sum(0) * np.ones((2, 1), np.float32))
    assert words.tolist() == [95, 7, 15, 3]
    assert halves.tolist() == [0.5, 1.5, 2.5, 3.5, 4.5, 5]
    assert seen.tolist() == [6, 3, 5, 7, 9]


def test_reducers_in_both_styles(rng):
    @tilery.jit
    def reduce(X: T.Tensor((3, 6, 20), T.int32), Y: T.Tensor((6, 20), T.int32)):
        with T.Kernel(1, threads=128):
            ones = T.alloc_reducer(1, T.int32, replication="all")
            rows = T.alloc_reducer(6, T.int32, replication="all")
            tops = T.alloc_reducer(20, T.int32, op="max", replication="none")
            T.clear(ones)
            T.clear(rows)
            T.fill(tops, -99)
            for _ in T.Parallel(8):
                ones[0] += 1
            if T.get_thread_binding() < 5:
                ones[0] += 100
            for k in T.serial(3):
                for i, j in T.Parallel(6, 20):
                    rows[i] += X[k, i, j]
                    if i != 2:
                        tops[j] = T.max(tops[j], X[k, i, j])
            for each in (ones, rows, tops):
                T.finalize_reducer(each)
            ones[0] += 10
            Y[0, 0] = ones[0]
            T.copy(rows, Y[1, :6])
            T.copy(tops, Y[2, :])

            total, counts = T.alloc_reducer(1, T.int32), T.alloc_reducer(9, T.int32)
            parity = T.alloc_reducer(6, T.int32, op="bitxor")
            T.reducer_init(total, 1000)
            T.reducer_init(counts)
            T.reducer_init(parity)
            for k, i, j in T.Parallel(3, 6, 20):
                T.reducer_update(total[0], X[k, i, j])
                T.reducer_update(counts[X[k, i, j] + 4], 1)
                T.reducer_update(parity[i], X[k, i, j])
            T.finalize_reducer(total, Y[3, :1])
            T.finalize_reducer(counts, Y[4, :9])
            T.finalize_reducer(parity, Y[5, :6])

    x, y = small(rng, (3, 6, 20), "int32"), np.zeros((6, 20), np.int32)
    reduce(x, y)
    expected = [
        [518],
        x.sum((0, 2)),
        np.delete(x, 2, 1).max((0, 1)),
        [1000 + x.sum()],
        np.bincount(x.ravel() + 4, minlength=9),
        np.bitwise_xor.reduce(x, (0, 2)),
    ]
    assert_same(y, np.int32([np.pad(row, (0, 20 - len(row))) for row in expected]))


@pytest.mark.parametrize("rows, columns, threads", [(6, 37, 128), (1, 300, 32), (129, 128, 64)])
def test_a_reducer_of_rows_or_columns_needs_no_atomics_up_to_a_size(rng, rows, columns, threads):
    @tilery.jit
    def sums(X: T.Tensor((rows, columns), T.float32)):
        Rows, Tops = T.empty((rows,), T.float32), T.empty((columns,), T.float32)
        with T.Kernel(1, threads=threads):
            total, top = T.alloc_reducer(rows, T.float32), T.alloc_reducer(columns, T.float32, op="max")
            T.reducer_init(total)
            T.reducer_init(top)
            for i, j in T.Parallel(rows, columns):
                T.reducer_update(total[i], X[i, j])
                if X[i, j] != 4:
                    T.reducer_update(top[j], X[i, j])
            T.finalize_reducer(total, Rows)
            T.finalize_reducer(top, Tops)
        return Rows, Tops

    x = small(rng, (rows, columns))
    totals, tops = sums(x)
    assert_same(totals, x.sum(1))
    assert_same(tops, np.where(x == 4, -np.inf, x).max(0))
    lowered = sums.compile().artifact.definitions[0].body
    assert rows > 128 or not any(isinstance(node, tilery.ir.Atomic) for node in walk(lowered))


def test_dp4a_transpose_any_of_and_all_of(rng):
    @tilery.jit
    def mixed(A: T.Tensor((12, 8), T.int8), B: T.Tensor((2, 8, 12), T.int8), Y: T.Tensor((3, 12), T.int32)):
        with T.Kernel(1, threads=12):
            S, F = T.alloc_shared((12, 8), T.int8), T.alloc_shared((8, 12), T.int8)
            T.copy(A, S)
            T.transpose(S, F)
            T.copy(F, B[0, :, :])
            T.transpose(F[:, 2:10], F[:, 2:10])
            T.copy(F, B[1, :, :])
            t = T.get_thread_binding()
            T.dp4a(A[t, 0], S[11 - t, 4], Y[0, t])
            Y[1, t] = T.any_of(A[t, 2:5]) + 2 * T.any_of(S)
            Y[2, t] = T.all_of(S[t, :]) + 2 * T.all_of(S)

    a, b, y = (
        rng.integers(-128, 128, (12, 8), np.int8),
        np.zeros((2, 8, 12), np.int8),
        np.ones((3, 12), np.int32),
    )
    a[3, 2:5] = a[7, 7] = 0
    mixed(a, b, y)
    assert_same(b, np.array([a.T, np.hstack([a.T[:, :2], a[2:10], a.T[:, 10:]])]))
    dots = (a[:, :4].astype(np.int32) * a[::-1, 4:]).sum(1)
    assert_same(y, np.int32([dots + 1, a[:, 2:5].any(1) + 2, a.all(1)]))


def test_persistent_workers_visit_each_tile_once():
    from tilery.carver.arch.driver import get_num_sms

    workers = get_num_sms()

    @tilery.jit
    def visit(Order: T.Tensor((2, 3, 5), T.int32), Visits: T.Tensor((3, 5), T.int32)):
        with T.Kernel(workers, threads=1) as b:
            tiles = T.PersistentTileScheduler(3, 5, swizzle_size=2)
            tiles.init(b)
            while tiles.valid():
                Order[0, tiles.m_idx, tiles.n_idx] = tiles.current_iter * workers + b
                tiles.next_tile()
            pairs = T.PersistentTileScheduler(5, 5, column_major=False, cluster_size=2, stateful=False)
            for tile in T.serial(b, 15, workers):
                m, n = pairs.coord(tile)
                Order[1, m, n] = tile
            for m, n in T.Persistent([3, 5], workers, b):
                T.atomic_add(Visits[m, n], 1)

    order, visits = np.full((2, 3, 5), -1, np.int32), np.zeros((3, 5), np.int32)
    visit(order, visits)
    assert order[0].tolist() == [[0, 1, 6, 7, 12], [2, 3, 8, 9, 13], [4, 5, 10, 11, 14]]
    assert order[1].ravel().tolist() == list(range(15))
    assert (visits == 1).all()


@pytest.mark.parametrize("workers, group_size", [(1, 8), (4, 8), (7, 2), (40, 16)])
def test_a_persistent_loop_covers_a_domain_that_its_groups_do_not_divide(workers, group_size):
    @tilery.jit
    def visit(Visits: T.Tensor((3, 11), T.int32)):
        with T.Kernel(workers, threads=1) as b:
            for m, n in T.Persistent([3, 11], workers, b, group_size):
                Visits[m, n] += 1

    visits = np.zeros((3, 11), np.int32)
    visit(visits)
    assert (visits == 1).all()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "float32"])
def test_atomic_extremes_of_elements_and_of_tiles(rng, dtype):
    @tilery.jit
    def extremes(X: T.Tensor((5, 24), dtype), Out: T.Tensor((4, 24), dtype)):
        with T.Kernel(5, threads=24) as b:
            t = T.get_thread_binding()
            T.atomic_max(Out[0, t], X[b, t])
            T.atomic_min(Out[1, t], X[b, t], memory_order="acq_rel")
            tile = T.alloc_shared(24, dtype)
            T.copy(X[b, :], tile)
            T.atomic_max(Out[2, :], tile)
            T.atomic_min(Out[3, :], tile)

    x = rng.integers(-99, 99, (5, 24)).astype(dtype)
    out = np.tile(x[2], (4, 1))
    extremes(x, out)
    assert_same(out, np.stack([x.max(0), x.min(0)] * 2))


def test_a_reducer_is_compared_and_adjusted_in_the_dtypes_that_are_written(rng):
    @tilery.jit
    def reduce(X: T.Tensor((4, 8), T.int32), Y: T.Tensor((3, 4), T.float32)):
        with T.Kernel(1, threads=32):
            least, most = T.alloc_reducer(4, T.uint8, op="min"), T.alloc_reducer(4, T.int8, op="max")
            total = T.alloc_reducer(4, T.float32)
            for each in (least, most, total):
                T.fill(each, 100)
            for i, j in T.Parallel(4, 8):
                least[i] = T.min(least[i], X[i, j] + 260)
                T.reducer_update(most[i], X[i, j] - 135)
                total[i] += X[i, j]
            for each in (least, most, total):
                T.finalize_reducer(each)
            for i in T.Parallel(4):
                total[i] = T.int32(total[i] + 0.5)
                Y[0, i], Y[1, i], Y[2, i] = least[i], most[i], total[i]

    x, y = small(rng, (4, 8), "int32"), np.zeros((3, 4), np.float32)
    reduce(x, y)
    assert_same(y, np.float32([[100] * 4, [100] * 4, 100 + x.sum(1)]))
