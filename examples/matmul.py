"""Matrix multiplication: plain, and with a bias and an activation fused into its epilogue.

Try: tilery run examples/matmul.py M=2048 N=2048 K=2048 --bench
"""

import numpy as np

import tilery
import tilery.language as T


def accumulator_for(dtype):
    return {"int8": T.int32, "float64": T.float64}.get(dtype, T.float32)


@tilery.jit(out_idx=[-1])
def matmul(
    M=1024, N=1024, K=1024, block_M=128, block_N=128, block_K=32, dtype="float32", threads=128, stages=3
):
    """C = A @ B. Each of M, N and K may be an int or a `T.dynamic`."""
    accum_dtype = accumulator_for(dtype)
    out_dtype = T.int32 if dtype == T.int8 else dtype

    @T.prim_func
    def matmul_kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), out_dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_tile = T.alloc_shared((block_M, block_K), dtype)
            B_tile = T.alloc_shared((block_K, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), accum_dtype)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], A_tile)
                T.copy(B[k * block_K, bx * block_N], B_tile)
                T.gemm(A_tile, B_tile, acc)
            T.copy(acc, C[by * block_M, bx * block_N])

    return matmul_kernel


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: T.max(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + T.erf(x * 0.5**0.5)),
    "silu": lambda x: x * T.sigmoid(x),
}


@tilery.jit(out_idx=[-1])
def linear(M=1024, N=1024, K=1024, activation="relu", block_M=128, block_N=128, block_K=32, dtype="float32"):
    """Y = activation(X @ W.T + bias)."""
    activate = ACTIVATIONS[activation]

    @T.prim_func
    def linear_kernel(
        X: T.Tensor((M, K), dtype),
        W: T.Tensor((N, K), dtype),
        bias: T.Tensor((N,), dtype),
        Y: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
            X_tile = T.alloc_shared((block_M, block_K), dtype)
            W_tile = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), accumulator_for(dtype))

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                T.copy(X[by * block_M, k * block_K], X_tile)
                T.copy(W[bx * block_N, k * block_K], W_tile)
                T.gemm(X_tile, W_tile, acc, transpose_B=True)
            for i, j in T.Parallel(block_M, block_N):
                acc[i, j] = activate(acc[i, j] + bias[bx * block_N + j])
            T.copy(acc, Y[by * block_M, bx * block_N])

    return linear_kernel


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((300, 200), np.float32)
    b = rng.standard_normal((200, 500), np.float32)
    bias = rng.standard_normal(500, np.float32)

    np.testing.assert_allclose(matmul(300, 500, 200)(a, b), a @ b, atol=1e-4)
    any_rows = matmul(T.dynamic("m"), 500, 200)
    np.testing.assert_allclose(any_rows(a[:77], b), a[:77] @ b, atol=1e-4)
    y = linear(300, 500, 200, "relu")(a, b.T.copy(), bias)
    np.testing.assert_allclose(y, np.maximum(a @ b + bias, 0), atol=1e-4)
    print("matmul and linear match NumPy")


if __name__ == "__main__":
    main()
