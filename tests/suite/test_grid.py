"""Blocks that wait for one another."""

import numpy as np

import tilery
import tilery.language as T
from support.arrays import assert_same, small


def test_sync_grid_orders_all_blocks(rng):
    @tilery.jit
    def rotate(X: T.Tensor((6, 40), T.float32), steps: T.int32):
        with T.Kernel(3, 2, threads=64) as (bx, by):
            F = T.alloc_fragment(40, T.float32)
            b = by * 3 + bx
            for step in T.serial(steps):
                T.copy(X[(b + 1) % 6, :], F)
                T.sync_grid()
                for i in T.Parallel(40):
                    X[b, 39 - i] = F[i] + step
                T.sync_grid()

    x = small(rng, (6, 40))
    expected = np.roll(x, -3, axis=0)[:, ::-1] + 3
    rotate(x, 3)
    assert_same(x, expected)


def test_a_block_can_wait_for_a_later_one(rng):
    @tilery.jit
    def suffix_sums(X: T.Tensor((5, 70), T.float32), Flags: T.Tensor(5, T.int32)):
        with T.Kernel(5, threads=64) as b:
            t = T.get_thread_binding()
            if b < 4:
                if t == 0:
                    while T.atomic_load(Flags[b + 1], memory_order="acquire") == 0:
                        pass
                T.sync_threads()
                for i in T.Parallel(70):
                    X[b, i] += X[b + 1, i]
            if t == 0:
                T.atomic_store(Flags[b], 1, memory_order="release")

    x = small(rng, (5, 70))
    expected = x[::-1].cumsum(0)[::-1]
    suffix_sums(x, np.zeros(5, np.int32))
    assert_same(x, expected)
