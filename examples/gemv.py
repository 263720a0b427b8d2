"""y = A @ x in three ways: a thread for each row, several threads for each row, and with tiles.

These are plain functions that return a `T.prim_func`, for `tilery.compile`.

Try: tilery run examples/gemv.py N=4096 K=4096 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T


def gemv(N=4096, K=4096, block_N=128, block_K=128, dtype="float32"):
    """Each thread sums one row, against a piece of x that the block stages in shared memory."""

    @T.prim_func
    def gemv_kernel(A: T.Tensor((N, K), dtype), x: T.Tensor((K,), dtype), y: T.Tensor((N,), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), threads=block_N) as bx:
            row = bx * block_N + T.get_thread_binding()
            x_tile = T.alloc_shared((block_K,), dtype)
            total = T.alloc_var(T.float32)

            for ko in T.serial(T.ceildiv(K, block_K)):
                T.copy(x[ko * block_K], x_tile)
                for k in T.serial(block_K):
                    total += A[row, ko * block_K + k].astype(T.float32) * x_tile[k]
            y[row] = total

    return gemv_kernel


def gemv_split(N=4096, K=4096, block_N=4, lanes=32, dtype="float32"):
    """`lanes` threads share a row, each loading 16 bytes at a time, and add up their sums atomically."""
    width = 16 // T.dtype(dtype).bytes

    @T.prim_func
    def gemv_kernel(A: T.Tensor((N, K), dtype), x: T.Tensor((K,), dtype), y: T.Tensor((N,), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), threads=(lanes, block_N)) as bx:
            lane = T.get_thread_binding(0)
            row = T.get_thread_binding(1)
            A_local = T.alloc_local((width,), dtype)
            x_local = T.alloc_local((width,), dtype)
            partial = T.alloc_local((1,), T.float32)
            totals = T.alloc_shared((block_N,), T.float32)

            T.clear(totals)
            T.clear(partial)
            for ko in T.serial(T.ceildiv(K, lanes * width)):
                start = (ko * lanes + lane) * width
                for k in T.vectorized(width):
                    A_local[k] = A[bx * block_N + row, start + k]
                    x_local[k] = x[start + k]
                for k in T.serial(width):
                    partial[0] += A_local[k].astype(T.float32) * x_local[k]
            T.atomic_add(totals[row], partial[0])
            if lane == 0:
                y[bx * block_N + row] = totals[row]

    return gemv_kernel


def gemv_tiled(N=4096, K=4096, block_N=8, block_K=256, dtype="float32"):
    """The compiler shares the work among the threads."""

    @T.prim_func
    def gemv_kernel(A: T.Tensor((N, K), dtype), x: T.Tensor((K,), dtype), y: T.Tensor((N,), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), threads=128) as bx:
            products = T.alloc_fragment((block_N, block_K), T.float32)
            totals = T.alloc_fragment((block_N,), T.float32)

            T.clear(products)
            for ko in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                for i, j in T.Parallel(block_N, block_K):
                    k = ko * block_K + j
                    products[i, j] += A[bx * block_N + i, k].astype(T.float32) * x[k]
            T.reduce_sum(products, totals, dim=1)
            T.copy(totals, y[bx * block_N])

    return gemv_kernel


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((300, 500), np.float32)
    x = rng.standard_normal(500, np.float32)
    for program in (gemv, gemv_split, gemv_tiled):
        kernel = tilery.compile(program(300, 500), out_idx=[2])
        np.testing.assert_allclose(kernel(a, x), a @ x, atol=1e-4)
    print("gemv, gemv_split and gemv_tiled match NumPy")


if __name__ == "__main__":
    main()
