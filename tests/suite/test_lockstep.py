"""Threads that part ways still see one another's stores, and the order of blocks never shows."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same


@pytest.mark.parametrize("threads", [20, 96])
def test_threads_pass_values_around_in_a_loop_that_they_leave_at_different_times(rng, threads):
    @tilery.jit
    def relay(Steps: T.Tensor(threads, T.int32)):
        Out = T.empty((threads,), T.int32)
        with T.Kernel(1, threads=threads):
            tx = T.get_thread_binding()
            S = T.alloc_shared(threads, T.int32)
            S[tx] = tx
            for step in T.serial(Steps[tx]):
                if (tx + step) % 3 == 0:
                    continue
                next_one = S[(tx + 1) % threads]
                if next_one % 11 == 10:
                    break
                S[tx] += next_one
            Out[tx] = S[tx]
        return Out

    steps = rng.integers(0, 6, threads, np.int32)
    cells, is_running = np.arange(threads, dtype=np.int32), np.ones(threads, bool)
    for step in range(5):
        is_active = is_running & (step < steps) & ((np.arange(threads) + step) % 3 != 0)
        next_ones = np.roll(cells, -1)
        is_running &= ~(is_active & (next_ones % 11 == 10))
        cells = np.where(is_active & is_running, cells + next_ones, cells)
    assert_same(relay(steps), cells)


@pytest.mark.parametrize("split", [32, 40])
def test_the_else_branch_sees_what_the_other_threads_stored(split):
    @tilery.jit
    def hand_over():
        Out = T.empty((128,), T.int32)
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            S = T.alloc_shared(128, T.int32)
            if tx < split:
                S[tx] = tx * 2
                T.sync_threads()
                Out[tx] = S[split - 1 - tx]
            else:
                S[tx] = S[tx % split] + 1
                Out[tx] = S[127 + split - tx]
        return Out

    cells = np.array([tx % split * 2 + (tx >= split) for tx in range(128)], np.int32)
    assert_same(hand_over(), np.concatenate([cells[:split][::-1], cells[split:][::-1]]))


def test_a_while_loop_reads_its_condition_from_shared_memory():
    @tilery.jit
    def count_down():
        Out = T.empty((64,), T.int32)
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            left = T.alloc_shared(1, T.int32)
            rounds = T.alloc_var(T.int32)
            left[0] = 5
            while left[0] > 0:
                rounds += left[0]
                if tx == 63:
                    left[0] -= 1
            Out[tx] = rounds
        return Out

    assert count_down().tolist() == [15] * 64


@pytest.mark.parametrize("order, panel", [("row", 3), ("column", 2), ("row", 10)])
def test_swizzled_blocks_each_run_once(order, panel):
    @tilery.jit
    def visit(Counts):
        rows, columns = T.dynamic("rows, columns")
        Counts: T.Tensor((2, rows, columns), T.int32)
        with T.Kernel(columns, rows, 2, threads=1) as (bx, by, bz):
            T.use_swizzle(panel, order=order)
            T.atomic_add(Counts[bz, by, bx], 1 + bx + 10 * by)

    for shape in [(7, 5), (1, 4), (3, 1)]:
        counts = np.zeros((2, *shape), np.int32)
        visit(counts)
        _, by, bx = np.indices(counts.shape)
        assert (counts == 1 + bx + 10 * by).all()
