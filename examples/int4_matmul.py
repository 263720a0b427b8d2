"""Y = X @ W.T with 4-bit weights, which are dequantised tile by tile on their way into `T.gemm`.

A byte holds two weights of a row, the even column in its low half. A weight is (nibble - 8) * scale,
with one scale for every `group` columns.

Try: tilery run examples/int4_matmul.py M=16 N=4096 K=4096 block_M=16 --bench
"""

import numpy as np

import tilery
import tilery.language as T


@tilery.jit(out_idx=[-1])
def int4_matmul(M=64, N=1024, K=1024, group=128, block_M=64, block_N=64, block_K=64, dtype="float16"):
    assert K % 2 == 0 and block_K % 2 == 0, "a byte holds two columns"

    @T.prim_func
    def int4_kernel(
        X: T.Tensor((M, K), dtype),
        packed: T.Tensor((N, K // 2), T.uint8),
        scales: T.Tensor((N, T.ceildiv(K, group)), dtype),
        Y: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
            X_tile = T.alloc_shared((block_M, block_K), dtype)
            packed_tile = T.alloc_shared((block_N, block_K // 2), T.uint8)
            W_tile = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(X[by * block_M, k * block_K], X_tile)
                T.copy(packed[bx * block_N, k * block_K // 2], packed_tile)
                for i, j in T.Parallel(block_N, block_K):
                    nibble = (packed_tile[i, j // 2] >> (j % 2 * 4)) & 15
                    scale = scales[bx * block_N + i, (k * block_K + j) // group]
                    W_tile[i, j] = T.cast(nibble - 8, dtype) * scale
                T.gemm(X_tile, W_tile, acc, transpose_B=True)
            T.copy(acc, Y[by * block_M, bx * block_N])

    return int4_kernel


def reference(x, packed, scales, group=128):
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    column_scales = scales[:, np.arange(nibbles.shape[1]) // group].astype(np.float64)
    weights = ((nibbles - 8.0) * column_scales).astype(x.dtype)
    return x.astype(np.float64) @ weights.astype(np.float64).T


def main():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((20, 512)).astype(np.float16)
    packed = rng.integers(0, 256, (100, 256), np.uint8)
    scales = rng.uniform(0.01, 0.02, (100, 4)).astype(np.float16)
    y = int4_matmul(20, 100, 512)(x, packed, scales)
    np.testing.assert_allclose(y, reference(x, packed, scales), rtol=1e-3, atol=1e-4)
    print("int4_matmul matches NumPy")


if __name__ == "__main__":
    main()
