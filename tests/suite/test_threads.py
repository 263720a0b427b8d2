"""Per-thread code: every thread runs the body, in lockstep where shared memory is concerned."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small


@pytest.mark.parametrize("threads", [(5, 1, 1), (4, 3, 1), (8, 3, 2)])
def test_each_thread_of_each_block_knows_where_it_is(threads):
    @tilery.jit
    def locate():
        Out = T.empty((2, 3, 4, *threads[::-1], 4), T.int32)
        with T.Kernel(4, 3, 2, threads=threads) as (bx, by, bz):
            tx, ty, tz = T.get_thread_bindings()
            Out[bz, by, bx, tz, ty, tx, 0] = T.get_thread_binding() + 10 * ty + 100 * T.get_thread_binding(2)
            Out[bz, by, bx, tz, ty, tx, 1] = bx + 10 * T.get_block_binding(1) + 100 * bz
            Out[bz, by, bx, tz, ty, tx, 2] = T.get_thread_extent(0) + 10 * T.get_thread_extent(1)
            Out[bz, by, bx, tz, ty, tx, 3] = T.get_block_extent(0) + 10 * T.get_block_extent(2)
        return Out

    out = locate()
    bz, by, bx, tz, ty, tx = np.indices(out.shape[:-1])
    assert (out[..., 0] == tx + 10 * ty + 100 * tz).all()
    assert (out[..., 1] == bx + 10 * by + 100 * bz).all()
    assert (out[..., 2:] == [threads[0] + 10 * threads[1], 24]).all()


def test_threads_that_take_a_branch_see_each_others_stores():
    @tilery.jit
    def mirror(Limit: T.Tensor(1, T.int32), Out: T.Tensor((2, 64), T.int32)):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            S = T.alloc_shared(64, T.int32)
            if tx < 48:
                S[tx] = tx
                Out[0, tx] = S[47 - tx]
            if tx < Limit[0]:
                S[tx] = tx + 100
                Out[1, tx] = S[Limit[0] - 1 - tx]

    out = np.full((2, 64), -1, np.int32)
    mirror(np.array([21], np.int32), out)
    assert out.tolist() == [[*range(47, -1, -1)] + [-1] * 16, [*range(120, 99, -1)] + [-1] * 43]


def test_all_threads_read_before_any_writes_in_one_statement():
    @tilery.jit
    def rotate():
        Out = T.empty((33,), T.int32)
        with T.Kernel(1, threads=33):
            tx = T.get_thread_binding()
            S = T.alloc_shared(33, T.int32)
            S[tx] = tx
            for _ in T.serial(5):
                S[tx] = S[(tx + 1) % 33]
            Out[tx] = S[tx]
        return Out

    assert_same(rotate(), np.roll(np.arange(33, dtype=np.int32), -5))


def test_a_tree_reduction_in_shared_memory(rng):
    @tilery.jit
    def row_sums(A: T.Tensor((3, 64), T.float32)):
        Sums = T.empty((3,), T.float32)
        with T.Kernel(3, threads=64) as row:
            tx = T.get_thread_binding()
            S = T.alloc_shared(64, T.float32)
            stride = T.alloc_var(T.int32, init=32)
            S[tx] = A[row, tx]
            while stride > 0:
                if tx < stride:
                    S[tx] += S[tx + stride]
                stride //= 2
            if tx == 0:
                Sums[row] = S[0]
        return Sums

    a = small(rng, (3, 64))
    assert_same(row_sums(a), a.sum(1))


def test_a_scan_in_shared_memory_keeps_per_thread_values_across_steps(rng):
    @tilery.jit
    def prefix_sums(A: T.Tensor(50, T.int32)):
        Out = T.empty((50,), T.int32)
        with T.Kernel(1, threads=50):
            tx = T.get_thread_binding()
            S = T.alloc_shared(50, T.int32)
            own = A[tx]
            S[tx] = own
            for step in T.serial(6):
                earlier = S[tx - (1 << step)] if tx >= 1 << step else 0
                S[tx] += earlier
            Out[tx] = S[tx] - own
        return Out

    a = small(rng, 50, "int32")
    assert_same(prefix_sums(a), np.cumsum(a, dtype=np.int32) - a)


def test_a_matmul_on_a_2d_block_of_threads(rng):
    @tilery.jit
    def matmul(A: T.Tensor((13, 20), T.float32), B: T.Tensor((20, 11), T.float32)):
        C = T.empty((13, 11), T.float32)
        with T.Kernel(2, 2, threads=(8, 8)) as (bx, by):
            tx, ty = T.get_thread_binding(0), T.get_thread_binding(1)
            a = T.alloc_shared((8, 8), T.float32)
            b = T.alloc_shared((8, 8), T.float32)
            total = T.alloc_local(1, T.float32)
            T.clear(total)
            for step in T.serial(3):
                a[ty, tx] = A[by * 8 + ty, step * 8 + tx]
                b[ty, tx] = B[step * 8 + ty, bx * 8 + tx]
                for k in T.unroll(8):
                    total[0] += a[ty, k] * b[k, tx]
            C[by * 8 + ty, bx * 8 + tx] = total[0]
        return C

    a, b = small(rng, (13, 20)), small(rng, (20, 11))
    assert_same(matmul(a, b), a @ b)


def test_threads_leave_a_loop_at_different_times(rng):
    @tilery.jit
    def first_negative(A: T.Tensor((20, 9), T.int32)):
        Out = T.empty((2, 20), T.int32)
        with T.Kernel(1, threads=20):
            tx = T.get_thread_binding()
            S = T.alloc_shared(20, T.int32)
            S[tx] = 0
            for j in T.serial(tx % 10):
                if A[tx, j] < 0:
                    break
                if A[tx, j] == 0:
                    continue
                S[tx] += 1
            Out[0, tx] = S[tx]
            Out[1, tx] = S[19 - tx]
        return Out

    a = rng.integers(-1, 6, (20, 9), np.int32)
    counts = [(np.cumprod(row[: n % 10] >= 0) * (row[: n % 10] > 0)).sum() for n, row in enumerate(a)]
    assert first_negative(a).tolist() == [counts, counts[::-1]]


def test_tile_operations_on_locals_act_per_thread(rng):
    @tilery.jit
    def per_thread(A: T.Tensor((10, 6), T.float32)):
        Shifted = T.empty((10, 6), T.float32)
        Sums = T.empty((10,), T.float32)
        with T.Kernel(1, threads=10):
            tx = T.get_thread_binding()
            row = T.alloc_local(6, T.float32)
            total = T.alloc_local(1, T.float32)
            T.copy(A[tx, 0], row)
            T.reduce_sum(row, total, dim=0)
            T.fill(row[2:4], tx)
            row[tx % 6] += 100
            T.copy(row, Shifted[9 - tx, 0])
            Sums[tx] = total[0]
        return Shifted, Sums

    a = small(rng, (10, 6))
    expected = a.copy()
    expected[:, 2:4] = np.arange(10)[:, None]
    expected[np.arange(10), np.arange(10) % 6] += 100
    shifted, sums = per_thread(a)
    assert_same(shifted, expected[::-1])
    assert_same(sums, a.sum(1))


def test_per_thread_code_and_tile_operations_mix(rng):
    @tilery.jit
    def mixed(A: T.Tensor((16, 16), T.float32)):
        Out = T.empty((16,), T.float32)
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            a = T.alloc_shared((16, 16), T.float32)
            c = T.alloc_fragment((16, 16), T.float32)
            sums = T.alloc_shared(16, T.float32)
            mine = T.alloc_var(T.float32, init=tx)
            T.copy(A, a)
            if tx < 16:
                a[tx, 15 - tx] = mine
            T.gemm(a, a, c, clear_accum=True)
            T.reduce_sum(c, sums, dim=1)
            if tx >= 16:
                Out[tx - 16] = sums[tx - 16] + mine
        return Out

    a = small(rng, (16, 16))
    changed, rows = a.copy(), np.arange(16)
    changed[rows, 15 - rows] = rows
    assert_same(mixed(a), ((changed @ changed).sum(1) + rows + 16).astype(np.float32))


def test_an_update_that_every_thread_makes_alike_to_shared_memory_happens_once():
    @tilery.jit
    def bump():
        Out = T.empty((1,), T.int32)
        with T.Kernel(1, threads=64):
            S = T.alloc_shared(1, T.int32)
            S[0] = 5
            S[0] += 1
            Out[0] = S[0]
        return Out

    assert bump().tolist() == [6]
