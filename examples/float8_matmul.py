"""Y = X @ W.T in 8-bit floats, with scales for each `group` columns (DeepSeek-AI, "DeepSeek-V3", 2024).

A scale serves one row of X, or `group` rows of W. Each group's product is scaled as it joins the total,
which also keeps the long sum out of the tensor cores' narrower accumulators.

Try: tilery run examples/float8_matmul.py M=1024 N=1024 K=4096 --check --bench
"""

import ml_dtypes
import numpy as np

import tilery
import tilery.language as T


@tilery.jit(out_idx=[-1])
def float8_matmul(
    M=256, N=512, K=1024, group=128, block_M=64, block_N=64, dtype="float8_e4m3fn", out_dtype="bfloat16"
):
    assert group % block_N == 0, "block_N must divide group, so that a tile of W has one scale"
    steps = T.ceildiv(K, group)

    @T.prim_func
    def float8_kernel(
        X: T.Tensor((M, K), dtype),
        X_scales: T.Tensor((M, steps), T.float32),
        W: T.Tensor((N, K), dtype),
        W_scales: T.Tensor((T.ceildiv(N, group), steps), T.float32),
        Y: T.Tensor((M, N), out_dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
            X_tile = T.alloc_shared((block_M, group), dtype)
            W_tile = T.alloc_shared((block_N, group), dtype)
            scales = T.alloc_fragment((block_M,), T.float32)
            part = T.alloc_fragment((block_M, block_N), T.float32)
            total = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(total)
            for k in T.Pipelined(steps, num_stages=3):
                T.copy(X[by * block_M, k * group], X_tile)
                T.copy(W[bx * block_N, k * group], W_tile)
                for i in T.Parallel(block_M):
                    scales[i] = X_scales[by * block_M + i, k] * W_scales[bx * block_N // group, k]
                T.gemm(X_tile, W_tile, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, block_N):
                    total[i, j] += part[i, j] * scales[i]
            T.copy(total, Y[by * block_M, bx * block_N])

    return float8_kernel


def spread(scales, shape, block):
    """The scale of each element."""
    return scales[np.arange(shape[0])[:, None] // block[0], np.arange(shape[1]) // block[1]]


def quantise(x, block, dtype="float8_e4m3fn"):
    """The values and the scales of `x`, with the largest of each block at the top of the dtype's range."""
    largest = np.abs(x)
    for axis in (0, 1):
        largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], block[axis]), axis)
    scales = (np.where(largest > 0, largest, 1) / float(ml_dtypes.finfo(dtype).max)).astype(np.float32)
    return (x / spread(scales, x.shape, block)).astype(dtype), scales


def reference(x, x_scales, w, w_scales, group=128):
    x = x.astype(np.float64) * spread(x_scales, x.shape, (1, group))
    w = w.astype(np.float64) * spread(w_scales, w.shape, (group, group))
    return x @ w.T


def main():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((70, 500)), rng.standard_normal((200, 500))
    inputs = (*quantise(x, (1, 128)), *quantise(w, (128, 128)))
    y = float8_matmul(70, 200, 500)(*inputs)
    np.testing.assert_allclose(y.astype(np.float64), reference(*inputs), rtol=4e-3, atol=1e-2)
    print("float8_matmul matches NumPy")


if __name__ == "__main__":
    main()
