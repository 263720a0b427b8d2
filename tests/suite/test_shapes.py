"""Dynamic sizes, strides, scalars, and programs of several launches."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import DTYPES, assert_same, normal, small


def test_dynamic_sizes_work_in_shapes_grids_bounds_and_arithmetic(rng):
    m, n = T.dynamic("m, n")

    @T.prim_func
    def program(A: T.Tensor((m, n), T.float32), Sums: T.Tensor((m, n + 1), T.float32)):
        with T.Kernel(T.ceildiv(m, 4)) as b:
            for i in T.Parallel(4):
                row = b * 4 + i
                Sums[row, 0] = m * 1000 + n
                for j in T.serial(n):
                    Sums[row, j + 1] = Sums[row, j] + A[row, j]

    kernel = tilery.compile(program, out_idx=[1])
    for shape in [(1, 1), (9, 13), (4, 0), (0, 5)]:
        a = small(rng, shape)
        start = np.full((shape[0], 1), shape[0] * 1000 + shape[1], np.float32)
        assert_same(kernel(a), np.cumsum(np.hstack([start, a]), axis=1))


def test_a_parallel_extent_may_be_dynamic(rng):
    @tilery.jit
    def reverse(A):
        n = T.dynamic("n")
        A: T.Tensor((n,), T.int16)
        B = T.empty((n,), T.int16)
        with T.Kernel(1):
            for i in T.Parallel(n):
                B[i] = A[n - 1 - i]
        return B

    for n in (0, 1, 16, 131):
        a = small(rng, n, "int16", limit=99)
        assert_same(reverse(a), a[::-1])


def test_a_strided_tensor_reads_and_writes_any_view(rng):
    m, n, row_in, column_in, row_out, column_out = T.dynamic("m, n, s0, s1, s2, s3")

    @T.prim_func
    def program(
        A: T.StridedTensor((m, n), (row_in, column_in), T.float32),
        B: T.StridedTensor((m, n), (row_out, column_out), T.float32),
    ):
        with T.Kernel(T.ceildiv(n, 16), T.ceildiv(m, 4)) as (bx, by):
            tile = T.alloc_shared((4, 16), T.float32)
            T.copy(A[by * 4, bx * 16], tile)
            for i, j in T.Parallel(4, 16):
                B[by * 4 + i, bx * 16 + j] = tile[i, j] + 1

    kernel = tilery.compile(program)
    a = small(rng, (40, 40), limit=99)
    views = [
        a[:9, :19],
        a.T[:9, :19],
        a[:18:2, 1:39:2],
        a[8::-1, 18::-1],
        np.broadcast_to(a[0, :19], (9, 19)),
    ]
    for view in views:
        memory = np.zeros((38, 9), np.float32)
        kernel(view, memory[::2].T)
        assert_same(memory[::2].T, view + 1)
        assert not memory[1::2].any()


def test_constant_strides_are_read_from_the_argument_or_checked(rng):
    @tilery.jit
    def gram(A):
        m, k, stride = T.const("m, k, stride")
        A: T.StridedTensor((m, k), (1, stride), T.float32)
        C = T.empty((m, m), T.float32)
        with T.Kernel(1):
            a = T.alloc_shared((m, k), T.float32)
            c = T.alloc_fragment((m, m), T.float32)
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)
        return C

    a = small(rng, (16, 30)).T[:20]
    assert_same(gram(a), a @ a.T)
    with pytest.raises(tilery.ArgumentError, match="A"):
        gram.compile(m=20, k=16, stride=30)(a.copy())


@pytest.mark.parametrize("dtype", DTYPES)
def test_scalars_of_every_dtype_arrive_in_order(dtype):
    @tilery.jit
    def store(first: T.dtype(dtype), between: T.int32, second: T.dtype(dtype)):
        Out = T.empty((3,), dtype)
        with T.Kernel(1, threads=1):
            Out[0], Out[1], Out[2] = first, between, second
        return Out

    largest, smallest = T.dtype(dtype).max_value, T.dtype(dtype).min_value
    if dtype == "bool":
        largest, smallest = True, False
    assert_same(store(largest, 1, smallest), np.array([largest, 1, smallest], dtype))


def test_a_tensor_may_have_no_axes():
    @tilery.jit
    def double(X: T.Tensor((), T.float32)):
        Y = T.empty((), T.float32)
        with T.Kernel(1):
            Y[()] = X[()] * 2
        return Y

    assert_same(double(np.array(21, np.float32)), np.array(42, np.float32))


def test_an_empty_sum_is_zero_and_an_empty_grid_does_nothing():
    @tilery.jit
    def matmul(A, B):
        m, n, k = T.const("m, n, k")
        A: T.Tensor((m, k), T.float32)
        B: T.Tensor((k, n), T.float32)
        C = T.empty((m, n), T.float32)
        with T.Kernel(T.ceildiv(n, 64), T.ceildiv(m, 64)) as (bx, by):
            a = T.alloc_shared((64, 16), T.float32)
            b = T.alloc_shared((16, 64), T.float32)
            c = T.alloc_fragment((64, 64), T.float32)
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, 16), num_stages=2):
                T.copy(A[by * 64, step * 16], a)
                T.copy(B[step * 16, bx * 64], b)
                T.gemm(a, b, c)
            T.copy(c, C[by * 64, bx * 64])
        return C

    ones = np.ones((128, 128), np.float32)
    assert_same(matmul(ones.T[:, :0], ones[:0:2]), np.zeros_like(ones))
    assert matmul(ones[:0], ones).shape == (0, 128)


def test_each_launch_sees_the_writes_of_those_before(rng):
    @tilery.jit
    def center(A, blocks: T.int32):
        n = T.dynamic("n")
        A: T.Tensor((n,), T.float32)
        Total = T.empty((1,), T.float32)
        partial = T.alloc_global((T.ceildiv(n, 32),), T.float32)
        with T.Kernel(T.ceildiv(n, 32)) as b:
            tile = T.alloc_fragment(32, T.float32)
            tile_sum = T.alloc_fragment(1, T.float32)
            T.copy(A[b * 32], tile)
            T.reduce_sum(tile, tile_sum, dim=0)
            partial[b] = tile_sum[0]
        with T.Kernel(1, threads=1):
            Total[0] = 0
            for b in T.serial(T.ceildiv(n, 32)):
                Total[0] += partial[b]
        with T.Kernel(blocks, threads=10) as b:
            A[b * 10 + T.get_thread_binding()] -= Total[0]
        return Total

    for n, blocks in [(200, 20), (33, 2), (5, 0)]:
        a = small(rng, n)
        total = a.sum()
        expected = np.where(np.arange(n) < blocks * 10, a - total, a)
        assert center(a, blocks).tolist() == [total]
        assert_same(a, expected)


def test_every_run_gives_the_same_bits(rng):
    @tilery.jit
    def row_sums(A: T.Tensor((64, 300), T.float32)):
        Sums = T.empty((64,), T.float32)
        with T.Kernel(32) as b:
            tile = T.alloc_fragment((2, 300), T.float32)
            sums = T.alloc_fragment(2, T.float32)
            for i, j in T.Parallel(2, 300):
                tile[i, j] = T.exp(A[b * 2 + i, j])
            T.reduce_sum(tile, sums)
            T.copy(sums, Sums[b * 2])
        return Sums

    a = normal(rng, (64, 300))
    assert len({row_sums(a).tobytes() for _ in range(5)}) == 1


def test_dynamic_shapes_compare_equal_to_themselves():
    @tilery.jit
    def same(A, B):
        n = T.dynamic("n")
        A: T.Tensor((n, n + 1), T.int32)
        B: T.Tensor((n, n + 1), T.int32)
        assert A.shape == B.shape == (n, n + 1)
        with T.Kernel(1):
            T.copy(A, B)

    b = np.zeros((1, 2), np.int32)
    same(b + 3, b)
    assert b.tolist() == [[3, 3]]


def test_the_extent_of_a_grid_is_read_once():
    @tilery.jit
    def count(A: T.Tensor(2, T.int32)):
        with T.Kernel(A[0], threads=1):
            A[0] = 9
            A[1] = T.get_block_extent()

    a = np.array([1, 0], np.int32)
    count(a)
    assert a.tolist() == [9, 1]


def test_only_a_tensor_that_is_never_touched_may_be_none():
    @tilery.jit
    def shifted(Bias, X, has_bias):
        n = T.dynamic("n")
        Bias: T.Tensor((n, 1), T.int32)
        X: T.Tensor((n,), T.int32)
        with T.Kernel(n, threads=1) as i:
            X[i] += Bias[i, 0] if has_bias else 1

    x = np.zeros(3, np.int32)
    shifted(None, x, False)
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(tilery.ArgumentError, match=r"Bias must be .* but is None"):
        shifted(None, x, True)
