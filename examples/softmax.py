"""Softmax over the last axis, in the eager style: the decorated function is the kernel.

Try: tilery run examples/softmax.py M=4096 N=1024 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T


@tilery.jit
def softmax(X, block_M=4, dtype="float32"):
    """For rows that fit in one tile."""
    M, N = T.const("M, N")
    X: T.Tensor((M, N), dtype)
    Y = T.empty((M, N), dtype)

    with T.Kernel(T.ceildiv(M, block_M), threads=128) as bx:
        x = T.alloc_fragment((block_M, N), T.float32)
        row_max = T.alloc_fragment((block_M,), T.float32)
        row_sum = T.alloc_fragment((block_M,), T.float32)

        T.copy(X[bx * block_M, 0], x)
        T.reduce_max(x, row_max, dim=1)
        for i, j in T.Parallel(block_M, N):
            x[i, j] = T.exp(x[i, j] - row_max[i])
        T.reduce_sum(x, row_sum, dim=1)
        for i, j in T.Parallel(block_M, N):
            x[i, j] /= row_sum[i]
        T.copy(x, Y[bx * block_M, 0])
    return Y


@tilery.jit
def online_softmax(X, block_M=4, block_N=256, dtype="float32"):
    """For rows of any length, compiled once: one pass finds each row's maximum and sum, a second writes."""
    m, n = T.dynamic("m, n")
    X: T.Tensor((m, n), dtype)
    Y = T.empty((m, n), dtype)

    with T.Kernel(T.ceildiv(m, block_M), threads=128) as bx:
        x = T.alloc_fragment((block_M, block_N), T.float32)
        row_max = T.alloc_fragment((block_M,), T.float32)
        old_max = T.alloc_fragment((block_M,), T.float32)
        row_sum = T.alloc_fragment((block_M,), T.float32)

        # Finite, so that a row that starts with masked (-inf) entries never computes inf - inf.
        T.fill(row_max, T.min_value(T.float32))
        T.clear(row_sum)
        for k in T.Pipelined(T.ceildiv(n, block_N), num_stages=2):
            T.copy(X[bx * block_M, k * block_N], x)
            for i, j in T.Parallel(block_M, block_N):
                x[i, j] = T.if_then_else(k * block_N + j < n, x[i, j], -T.infinity(T.float32))
            T.copy(row_max, old_max)
            T.reduce_max(x, row_max, dim=1, clear=False)
            for i in T.Parallel(block_M):
                row_sum[i] *= T.exp(old_max[i] - row_max[i])
            for i, j in T.Parallel(block_M, block_N):
                x[i, j] = T.exp(x[i, j] - row_max[i])
            T.reduce_sum(x, row_sum, dim=1, clear=False)

        for k in T.Pipelined(T.ceildiv(n, block_N), num_stages=2):
            T.copy(X[bx * block_M, k * block_N], x)
            for i, j in T.Parallel(block_M, block_N):
                x[i, j] = T.exp(x[i, j] - row_max[i]) / row_sum[i]
            T.copy(x, Y[bx * block_M, k * block_N])
    return Y


def reference(x):
    x = x.astype(np.float64)
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def main():
    x = np.random.default_rng(0).standard_normal((50, 1000), np.float32)
    np.testing.assert_allclose(softmax(x), reference(x), rtol=1e-5)
    np.testing.assert_allclose(online_softmax(x), reference(x), rtol=1e-5)
    print("softmax and online_softmax match NumPy")


if __name__ == "__main__":
    main()
