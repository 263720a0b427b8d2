import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small


def test_a_pointer_parameter_becomes_the_tensor_that_is_made_of_it(rng):
    @T.prim_func
    def transpose(a: T.ptr, b: T.handle, m: T.int32):
        A = T.make_tensor(a, (m, 6), T.float16)
        B = T.match_buffer(b, (6, m), T.float16)
        with T.Kernel(m, threads=8) as i:
            flat = T.make_tensor(a, (m * 6,), T.float16)
            for j in T.Parallel(8):
                B[j, i] = A[i, j] + flat[i * 6 + j]

    a, kernel = small(rng, (5, 6), "float16"), tilery.compile(transpose, out_idx=1)
    assert_same(kernel(a, 5), 2 * a.T)
    with pytest.raises(tilery.ArgumentError, match="a must have shape"):
        kernel(a, 6)


def test_a_grouped_product_over_tensors_of_addresses(rng):
    if tilery.Target().kind in ("cuda", "hip"):
        pytest.skip("these are addresses of the host")

    @T.prim_func
    def grouped(
        As: T.Tensor(3, T.ptr), Bs: T.Tensor(3, T.ptr), Cs: T.Tensor(3, T.ptr), Rows: T.Tensor(3, "int32")
    ):
        with T.Kernel(2, threads=32) as block:
            a, b = T.alloc_shared((16, 16), T.float16), T.alloc_shared((16, 16), T.float16)
            c = T.alloc_fragment((16, 16), T.float32)
            for group in T.serial(3):
                A = T.make_tensor(As[group], (Rows[group], 48), T.float16)
                B = T.make_tensor(Bs[group], (48, 16), T.float16)
                C = T.make_tensor(Cs[group], (Rows[group], 16), strides=(32, 1))
                T.clear(c)
                for k in T.Pipelined(3, num_stages=2):
                    T.copy(A[block * 16, k * 16], a)
                    T.copy(B[k * 16, 0], b)
                    T.gemm(a, b, c)
                T.copy(c, C[block * 16, 0])

    rows = [20, 0, 7]
    left = [small(rng, (count, 48), "float16") for count in rows]
    right = [small(rng, (48, 16), "float16") for _ in rows]
    results = [np.full((32, 32), -1, np.float32) for _ in rows]
    tables = [np.int64([array.ctypes.data for array in arrays]) for arrays in (left, right, results)]
    tilery.compile(tilery.from_source(grouped.script()))(*tables, np.int32(rows))
    for a, b, c in zip(left, right, results, strict=True):
        expected = np.full_like(c, -1)
        expected[: len(a), :16] = a.astype(np.float32) @ b
        assert_same(c, expected)


def test_a_product_reads_and_fills_views_that_are_made_after_its_tiles(rng):
    @tilery.jit
    def running(
        A: T.Tensor(3 * 256, T.float16), Rows: T.Tensor(3, T.int32), Out: T.Tensor(3 * 256, T.float32)
    ):
        with T.Kernel(1, threads=32):
            a, c = T.alloc_shared((16, 16), T.float16), T.alloc_fragment((16, 16), T.float32)
            T.clear(c)
            for step in T.Pipelined(3, num_stages=2):
                source = T.reshape(A, (48, 16))
                T.copy(source[step * 16, 0], a)
                T.gemm(a, a, c)
                rows = T.clamp(Rows[step], 0, 48)  # WGSL needs a size that it can bound.
                T.copy(c, T.Tensor((rows, 16), T.float32, Out.data)[0, 0])

    a, out = small(rng, (3, 16, 16), "float16"), np.zeros((48, 16), np.float32)
    running(a.ravel(), np.int32([1, 0, 14]), out.ravel())
    assert_same(out, np.pad((a.astype(np.float32) @ a).sum(0)[:14], ((0, 34), (0, 0))))
