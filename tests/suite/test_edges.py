"""Programs at the edges of what loop optimisations assume."""

import numpy as np
import pytest

import tilery
import tilery.language as T


def test_a_constant_index_outside_a_tensor_inside_a_loop(target):
    @T.prim_func
    def main(A: T.Tensor((4, 32), "int32"), B: T.Tensor((32,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(32):
                B[i] = A[9, i] + A[1, i]
                A[7, i] = 1

    a = np.arange(128, dtype=np.int32).reshape(4, 32)
    np.testing.assert_array_equal(tilery.compile(main, out_idx=[1])(a), np.arange(32, 64))


@pytest.mark.parametrize("start", [2**63 - 1, 2**63 - 20, -(2**63), 2**58, 2**32, -5, 50])
def test_a_loaded_offset_near_the_limits_of_int64(target, start):
    @T.prim_func
    def main(A: T.Tensor((64,)), P: T.Tensor((1,), "int64"), B: T.Tensor((32,))):
        with T.Kernel(1):
            for i in T.Parallel(32):
                B[i] = A[P[0] + i]

    a = np.arange(1, 65, dtype=np.float32)
    expected = [a[start + i] if 0 <= start + i < 64 else 0 for i in range(32)]
    np.testing.assert_array_equal(tilery.compile(main, out_idx=[2])(a, np.array([start])), expected)


@pytest.mark.parametrize("distance", [1, 3, 16, 17])
def test_a_serial_loop_sees_its_own_earlier_stores(target, distance):
    @T.prim_func
    def main(A: T.Tensor((80,), "int32")):
        with T.Kernel(1, threads=1):
            for i in T.serial(distance, 80):
                A[i] += A[i - distance]

    a = np.ones(80, np.int32)
    tilery.compile(main)(a)
    np.testing.assert_array_equal(a, np.arange(80) // distance + 1)


def test_a_loop_keeps_the_bound_that_it_started_with(target):
    @T.prim_func
    def main(A: T.Tensor((64,), "int32"), N: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            for i in T.serial(N[0]):
                N[0] += A[i]

    n = np.array([37], np.int32)
    tilery.compile(main)(np.ones(64, np.int32), n)
    assert n[0] == 74


def test_a_serial_maximum_of_nothing_but_nan_is_nan(target):
    @T.prim_func
    def main(A: T.Tensor((2, 64)), B: T.Tensor((2,))):
        with T.Kernel(2, threads=1) as b:
            best = T.alloc_var(T.float32, init=A[b, 0])
            for i in T.serial(64):
                best = T.max(best, A[b, i])
            B[b] = best

    a = np.full((2, 64), np.nan, np.float32)
    a[1, 40] = -3
    np.testing.assert_array_equal(tilery.compile(main, out_idx=[1])(a), [np.nan, -3])


@pytest.mark.parametrize("source", ["float32", "float64", "float16"])
@pytest.mark.parametrize("result", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_floats_saturate_on_the_way_to_integers(target, source, result):
    @T.prim_func
    def main(A: T.Tensor((35,), source), B: T.Tensor((35,), result)):
        with T.Kernel(1):
            T.copy(A, B)

    a = np.tile(np.array([np.nan, np.inf, -np.inf, -1.5, 300.75, -0.5, 7.9], source), 5)
    limits = np.iinfo(result)
    expected = [0, limits.max, limits.min, max(-1, limits.min), min(300, limits.max), 0, 7] * 5
    assert tilery.compile(main, out_idx=[1])(a).tolist() == expected


def test_an_index_outside_a_tile_is_reported_only_where_it_is_used(survives_faults):
    @T.prim_func
    def main(P: T.Tensor((32,), "int32"), B: T.Tensor((32,))):
        with T.Kernel(1):
            table = T.alloc_shared((8,), T.float32)
            T.fill(table, 2)
            for i in T.Parallel(32):
                B[i] = table[P[i]] if P[i] != 100 else 1

    kernel, p = tilery.compile(main, out_idx=[1]), np.array([3, 100] * 16, np.int32)
    np.testing.assert_array_equal(kernel(p), [2, 1] * 16)
    p[5] = 8
    with pytest.raises(tilery.KernelError, match=r"table\[P\[i\]\]"):
        kernel(p)
