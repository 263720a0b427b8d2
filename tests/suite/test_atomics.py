import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import NUMBERS, assert_same, small


@pytest.mark.parametrize("dtype", NUMBERS)
def test_no_update_is_lost_between_blocks(rng, dtype):
    @tilery.jit
    def histogram(Keys: T.Tensor(400, T.int32), Counts: T.Tensor(7, dtype)):
        with T.Kernel(20) as b:
            for i in T.Parallel(20):
                T.atomic_add(Counts[Keys[b * 20 + i]], 1)

    keys = rng.integers(-1, 9, 400, np.int32)
    counts = np.ones(7, dtype)
    histogram(keys, counts)
    assert_same(counts, (np.bincount(keys + 1)[1:8] + 1).astype(dtype))


def test_an_atomic_outside_a_parallel_loop_happens_once_per_thread():
    @tilery.jit
    def count(Element: T.Tensor(3, T.float32), Whole: T.Tensor(1, T.float32)):
        with T.Kernel(3, threads=128):
            T.atomic_add(Element[0], 1.0)
            if T.get_thread_binding() < 5:
                T.atomic_add(Element[1], 1.0, memory_order="acq_rel")
            for _ in T.Parallel(7):
                T.atomic_add(Element[2], 1.0)
        with T.Kernel(1, threads=128):
            T.atomic_add(Whole, 1.0)

    element, whole = np.zeros(3, np.float32), np.zeros(1, np.float32)
    count(element, whole)
    assert element.tolist() == [384, 15, 21]
    assert whole.tolist() == [128]


def test_return_prev_hands_out_each_ticket_once():
    @tilery.jit
    def take(Counter: T.Tensor(1, T.int32)):
        Tickets = T.empty((5, 24), T.int32)
        with T.Kernel(5, threads=24) as b:
            Tickets[b, T.get_thread_binding()] = T.atomic_add(Counter[0], 1, return_prev=True)
        return Tickets

    counter = np.zeros(1, np.int32)
    assert sorted(take(counter).ravel()) == list(range(120))
    assert counter[0] == 120


def test_a_shared_cell_is_complete_straight_after_all_threads_add_to_it():
    @tilery.jit
    def total():
        Out = T.empty((2, 40), T.int32)
        with T.Kernel(2, threads=40) as b:
            tx = T.get_thread_binding()
            S = T.alloc_shared(1, T.int32)
            S[0] = b
            T.atomic_add(S[0], tx)
            Out[b, tx] = S[0]
        return Out

    assert total().tolist() == [[780] * 40, [781] * 40]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_tile_is_added_once_per_block_and_clipped_at_the_edges(rng, dtype):
    @tilery.jit
    def add_layers(A: T.Tensor((6, 9, 21), T.float32), Sum: T.Tensor((9, 21), dtype)):
        with T.Kernel(2, 2, 6) as (bx, by, layer):
            tile = T.alloc_fragment((8, 16), T.float32)
            T.copy(A[layer, by * 8, bx * 16], tile)
            T.atomic_add(Sum[by * 8 : by * 8 + 8, bx * 16 : bx * 16 + 16], tile)

    a, total = small(rng, (6, 9, 21)), np.ones((9, 21), dtype)
    add_layers(a, total)
    assert_same(total, (a.sum(0) + 1).astype(dtype))


def test_a_tile_update_keeps_its_memory_order():
    @T.prim_func
    def publish(X: T.Tensor(40, T.int32), Flags: T.Tensor(40, T.int32)):
        with T.Kernel(1, threads=32):
            T.atomic_add(Flags, X, memory_order="release")
            own = T.alloc_local(2, T.int32)
            T.fill(own, 1)
            T.atomic_add(Flags[0:2], own, memory_order="release")

    assert publish.script().count('"release"') == 2
    x, flags = np.arange(40, dtype=np.int32), np.zeros(40, np.int32)
    tilery.compile(publish)(x, flags)
    assert flags.tolist() == [32, 33, *range(2, 40)]
