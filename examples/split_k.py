"""Matmul with the sum over K cut into `splits` parts, for outputs too small to fill the machine.

Try: tilery run examples/split_k.py M=64 N=64 K=16384 splits=8 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T


@T.macro
def partial_product(A, B, acc, row, column, first_step, steps, block_K):
    block_M, block_N = acc.shape
    A_tile = T.alloc_shared((block_M, block_K), A.dtype)
    B_tile = T.alloc_shared((block_K, block_N), B.dtype)
    T.clear(acc)
    for k in T.Pipelined(first_step, first_step + steps, num_stages=3):
        T.copy(A[row, k * block_K], A_tile)
        T.copy(B[k * block_K, column], B_tile)
        T.gemm(A_tile, B_tile, acc)


@tilery.jit
def split_k(A, B, splits=4, block_M=64, block_N=64, block_K=32, dtype="float32"):
    """A @ B in two launches. The parts are added in order, so every run gives the same bits."""
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), dtype)
    B: T.Tensor((K, N), dtype)
    C = T.empty((M, N), dtype)
    parts = T.alloc_global((splits, M, N), T.float32)
    steps = T.ceildiv(K, splits * block_K)

    with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), splits, threads=128) as (bx, by, part):
        acc = T.alloc_fragment((block_M, block_N), T.float32)
        partial_product(A, B, acc, by * block_M, bx * block_N, part * steps, steps, block_K)
        T.copy(acc, parts[part, by * block_M, bx * block_N])

    with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
        total = T.alloc_fragment((block_M, block_N), T.float32)
        T.clear(total)
        for part in T.serial(splits):
            for i, j in T.Parallel(block_M, block_N):
                total[i, j] += parts[part, by * block_M + i, bx * block_N + j]
        T.copy(total, C[by * block_M, bx * block_N])
    return C


@tilery.jit
def split_k_atomic(A, B, C, splits=4, block_M=64, block_N=64, block_K=32, dtype="float32"):
    """C += A @ B in one launch, with atomic additions."""
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), dtype)
    B: T.Tensor((K, N), dtype)
    C: T.Tensor((M, N), T.float32)
    steps = T.ceildiv(K, splits * block_K)

    with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), splits, threads=128) as (bx, by, part):
        acc = T.alloc_fragment((block_M, block_N), T.float32)
        partial_product(A, B, acc, by * block_M, bx * block_N, part * steps, steps, block_K)
        T.atomic_add(C[by * block_M, bx * block_N], acc)


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((70, 1000), np.float32)
    b = rng.standard_normal((1000, 50), np.float32)
    np.testing.assert_allclose(split_k(a, b), a @ b, atol=1e-3)
    c = np.zeros((70, 50), np.float32)
    split_k_atomic(a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-3)
    print("split_k and split_k_atomic match NumPy")


if __name__ == "__main__":
    main()
