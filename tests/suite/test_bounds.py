import numpy as np
import pytest

import tilery
import tilery.language as T
from support.abilities import has_dtype
from support.arrays import assert_same


@pytest.mark.parametrize("index_dtype", ["int32", "int64", "uint8", "uint64"])
def test_loads_outside_a_tensor_give_zero_and_stores_are_dropped(index_dtype):
    @tilery.jit
    def indirect(A: T.Tensor(3, T.int32), P: T.Tensor(4, index_dtype), B: T.Tensor(3, T.int32)):
        Gathered = T.empty((4,), T.int32)
        with T.Kernel(1):
            for i in T.Parallel(4):
                Gathered[i] = A[P[i]]
                B[P[i]] = 7
        return Gathered

    memory = np.zeros(9, np.int32)
    limit = np.iinfo(index_dtype).max
    places = np.array([2, 3, limit, min(2**32, limit - 1)], index_dtype)
    assert indirect(np.array([10, 20, 30], np.int32), places, memory[3:6]).tolist() == [30, 0, 0, 0]
    assert memory.tolist() == [0, 0, 0, 0, 0, 7, 0, 0, 0]


def test_only_a_constant_negative_index_counts_from_the_end():
    @tilery.jit
    def look_back(A: T.Tensor(3, T.int32), back: T.int32):
        Out = T.empty((6,), T.int32)
        with T.Kernel(1):
            tile = T.alloc_shared(3, T.int32)
            T.copy(A, tile)
            for i in T.Parallel(3):
                Out[i] = A[i - 1]
            Out[3] = A[-1]
            Out[4] = tile[-2]
            Out[-1] = A[back]
        return Out

    assert look_back(np.array([10, 20, 30], np.int32), -1).tolist() == [0, 10, 20, 30, 20, 0]


def test_each_axis_is_guarded_on_its_own():
    @tilery.jit
    def stencil(A: T.Tensor((7, 37), T.float32)):
        B = T.empty((7, 37), T.float32)
        with T.Kernel(3, 2) as (bx, by):
            for i, j in T.Parallel(4, 16):
                y, x = by * 4 + i, bx * 16 + j
                B[y, x] = A[y - 1, x] + A[y + 1, x] + A[y, x - 1] + A[y, x + 1]
        return B

    a = np.arange(7 * 37, dtype=np.float32).reshape(7, 37)
    p = np.pad(a, 1)
    assert_same(stencil(a), p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:])


def test_indices_reach_past_two_to_the_31():
    @tilery.jit
    def far(A: T.Tensor((3, 2**30), T.int8), row: T.int32):
        Out = T.empty((4,), T.int8)
        with T.Kernel(1, threads=1) as b:
            flat = T.reshape(A, (3 * 2**30,))
            start = (b + 2) * 2**30
            Out[0] = A[2, 5]
            Out[1] = A[row, 5]
            Out[2] = flat[start + 5]
            T.copy(A[row, 5], Out[3])
        return Out

    # Pages that are never touched take no memory.
    a = np.zeros((3, 2**30), np.int8)
    a[2, 5] = 42
    if has_dtype("int64"):
        assert far(a, 2).tolist() == [42] * 4
    else:
        with pytest.raises(tilery.TileryError, match=r"int64|32-bit"):
            far(a, 2)


def test_a_one_element_copy_narrows_an_integer():
    @tilery.jit
    def narrow(A: T.Tensor(2, T.int64)):
        B = T.empty((1,), T.int32)
        with T.Kernel(1):
            T.copy(A[1], B[0])
        return B

    assert narrow(np.array([0, -5])).tolist() == [-5]


def test_a_provable_access_outside_a_tile_does_not_compile():
    @tilery.jit
    def overrun(A: T.Tensor(8, T.float32)):
        with T.Kernel(1):
            tile = T.alloc_shared(8, T.float32)
            T.fill(tile[6:12], 1)
            T.copy(tile, A)

    with pytest.raises(tilery.CompileError, match=r"test_bounds\.py:\d+") as caught:
        overrun.compile()
    assert "T.fill(tile[6:12], 1)" in str(caught.value)


@pytest.mark.parametrize("access", ["load", "store", "copy"])
def test_any_other_access_outside_a_tile_is_reported_when_it_happens(access, survives_faults):
    @tilery.jit
    def wander(A: T.Tensor(8, T.float32), place: T.int32):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared((2, 8), T.float32)
            T.fill(tile, 1)
            if access == "load":
                A[0] = tile[0, place]
            elif access == "store":
                tile[0, place] = 2
            else:
                T.copy(A[0:1], tile[0, place : place + 1])
            A[1] = tile[0, 7]

    a = np.zeros(8, np.float32)
    wander(a, 6)
    assert a[1] == 1
    for place in (8, -1, 2**30):
        with pytest.raises(tilery.TileryError, match=r"test_bounds\.py:\d+") as caught:
            wander(a, place)
        assert caught.value.kind == "out_of_bounds"
