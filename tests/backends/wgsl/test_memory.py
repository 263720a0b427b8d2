"""Narrow elements, which share their words with those of other threads and blocks."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small

pytestmark = pytest.mark.usefixtures("vulkan")


@pytest.mark.parametrize("dtype", ["int8", "bool", "bfloat16"])
def test_blocks_store_neighbouring_elements_and_leave_the_rest(rng, dtype):
    @T.prim_func
    def main(A: T.Tensor(3001, dtype), B: T.Tensor(3001, dtype)):
        with T.Kernel(3, threads=64) as b:
            for k in T.serial(12):
                i = (k * 64 + T.get_thread_binding()) * 4 + b
                B[i] = A[i]

    a, b = small(rng, (2, 3001), dtype)
    expected = np.where(np.arange(3001) % 4 == 3, b, a)
    tilery.compile(main)(a, b)
    assert_same(b, expected)


def test_a_narrow_tile_takes_no_more_shared_memory_than_its_bytes(rng, vulkan):
    n = vulkan.max_shared_memory_per_block

    @T.prim_func
    def main(A: T.Tensor(n, "int8"), B: T.Tensor(n, "int8")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared(n, "int8")
            T.copy(A, tile)
            for i in T.Parallel(n):
                B[i] = tile[n - 1 - i]

    a = small(rng, n, "int8", 100)
    assert_same(tilery.compile(main, out_idx=[1])(a), a[::-1])


def test_whole_words_are_stored_without_atomics():
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            T.copy(A, tile)
            T.copy(tile, B)

    assert "atomic" not in tilery.compile(main).kernel_source


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_local])
def test_views_of_other_widths_see_the_same_bytes(rng, allocate):
    @T.prim_func
    def main(A: T.Tensor(3, "float32"), B: T.Tensor(6, "int16")):
        with T.Kernel(1, threads=1):
            words = allocate(3, "float32")
            T.copy(A, words)
            T.view(words, (12,), "int8")[5] = -7
            T.copy(T.view(words, (6,), "int16"), B)

    a = rng.standard_normal(3, np.float32)
    b = tilery.compile(main, out_idx=[1])(a)
    a.view(np.int8)[5] = -7
    assert_same(b, a.view(np.int16))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_an_emulated_atomic_hands_out_each_ticket_once(dtype):
    @T.prim_func
    def main(Counters: T.Tensor(3, dtype), Tickets: T.Tensor((3, 120), dtype)):
        with T.Kernel(3, 5, threads=24) as (c, b):
            Tickets[c, b * 24 + T.get_thread_binding()] = T.atomic_add(Counters[c], 1, return_prev=True)

    counters = np.zeros(3, dtype)
    tickets = tilery.compile(main, out_idx=[1])(counters)
    assert counters.tolist() == [120] * 3
    assert np.sort(tickets).tolist() == [list(range(120))] * 3
