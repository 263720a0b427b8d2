"""Layer norm and RMS norm over the last axis.

Try: tilery run examples/norm.py:layer_norm M=4096 N=1024 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T


@tilery.jit
def layer_norm(X, weight, bias, eps=1e-5, block_M=4, dtype="float32"):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), dtype)
    weight: T.Tensor((N,), dtype)
    bias: T.Tensor((N,), dtype)
    Y = T.empty((M, N), dtype)

    with T.Kernel(T.ceildiv(M, block_M), threads=128) as bx:
        x = T.alloc_fragment((block_M, N), T.float32)
        squares = T.alloc_fragment((block_M, N), T.float32)
        mean = T.alloc_fragment((block_M,), T.float32)
        scale = T.alloc_fragment((block_M,), T.float32)

        T.copy(X[bx * block_M, 0], x)
        T.reduce_sum(x, mean, dim=1)
        for i in T.Parallel(block_M):
            mean[i] /= N
        for i, j in T.Parallel(block_M, N):
            x[i, j] -= mean[i]
            squares[i, j] = x[i, j] * x[i, j]
        T.reduce_sum(squares, scale, dim=1)
        for i in T.Parallel(block_M):
            scale[i] = T.rsqrt(scale[i] / N + eps)
        for i, j in T.Parallel(block_M, N):
            x[i, j] = x[i, j] * scale[i] * weight[j] + bias[j]
        T.copy(x, Y[bx * block_M, 0])
    return Y


@tilery.jit
def rms_norm(X, weight, eps=1e-6, block_M=4, dtype="float32"):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), dtype)
    weight: T.Tensor((N,), dtype)
    Y = T.empty((M, N), dtype)

    with T.Kernel(T.ceildiv(M, block_M), threads=128) as bx:
        x = T.alloc_fragment((block_M, N), T.float32)
        squares = T.alloc_fragment((block_M, N), T.float32)
        scale = T.alloc_fragment((block_M,), T.float32)

        T.copy(X[bx * block_M, 0], x)
        for i, j in T.Parallel(block_M, N):
            squares[i, j] = x[i, j] * x[i, j]
        T.reduce_sum(squares, scale, dim=1)
        for i in T.Parallel(block_M):
            scale[i] = T.rsqrt(scale[i] / N + eps)
        for i, j in T.Parallel(block_M, N):
            Y[bx * block_M + i, j] = x[i, j] * scale[i] * weight[j]
    return Y


def reference_layer_norm(x, weight, bias, eps=1e-5):
    x, weight, bias = (a.astype(np.float64) for a in (x, weight, bias))
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def reference_rms_norm(x, weight, eps=1e-6):
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def main():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((50, 1000), np.float32)
    weight, bias = rng.standard_normal((2, 1000), np.float32)
    np.testing.assert_allclose(layer_norm(x, weight, bias), reference_layer_norm(x, weight, bias), atol=1e-5)
    np.testing.assert_allclose(rms_norm(x, weight), reference_rms_norm(x, weight), atol=1e-5)
    print("layer_norm and rms_norm match NumPy")


if __name__ == "__main__":
    main()
