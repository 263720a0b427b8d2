"""Matmul in which every processor takes the same number of steps along K, however many tiles there are.

The steps of all tiles are laid end to end and cut into equal shares (Osama et al., "Stream-K", 2023). A tile
that lies within one share is stored at once. A second launch adds the parts of the others, in a fixed order.

Try: tilery run examples/stream_k.py M=384 N=384 K=8192 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T


@tilery.jit
def stream_k(A, B, workers=None, block_M=64, block_N=64, block_K=32, dtype="float32"):
    """A @ B on `workers` blocks: by default, one for each processor."""
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), dtype)
    B: T.Tensor((K, N), dtype)
    C = T.empty((M, N), dtype)

    workers = workers or tilery.Target().num_processors
    tiles_N, steps = T.ceildiv(N, block_N), T.max(T.ceildiv(K, block_K), 1)
    all_steps = T.ceildiv(M, block_M) * tiles_N * steps
    share = T.ceildiv(all_steps, workers)
    # A share can cut two tiles: its first, which an earlier worker began, and its last.
    continued = T.alloc_global((workers, block_M, block_N), T.float32)
    begun = T.alloc_global((workers, block_M, block_N), T.float32)

    with T.Kernel(T.ceildiv(all_steps, share), threads=128) as worker:
        A_tile = T.alloc_shared((block_M, block_K), dtype)
        B_tile = T.alloc_shared((block_K, block_N), dtype)
        acc = T.alloc_fragment((block_M, block_N), T.float32)

        start, stop = worker * share, T.min((worker + 1) * share, all_steps)
        for tile in T.serial(start // steps, T.ceildiv(stop, steps)):
            row, column = tile // tiles_N * block_M, tile % tiles_N * block_N
            first, last = T.max(start - tile * steps, 0), T.min(stop - tile * steps, steps)
            T.clear(acc)
            for k in T.Pipelined(first, last, num_stages=3):
                T.copy(A[row, k * block_K], A_tile)
                T.copy(B[k * block_K, column], B_tile)
                T.gemm(A_tile, B_tile, acc)
            if first > 0:
                T.copy(acc, continued[worker, 0, 0])
            elif last < steps:
                T.copy(acc, begun[worker, 0, 0])
            else:
                T.copy(acc, C[row, column])

    with T.Kernel(T.ceildiv(all_steps, share), threads=128) as worker:
        total = T.alloc_fragment((block_M, block_N), T.float32)

        stop = T.min((worker + 1) * share, all_steps)
        tile = stop // steps
        if worker * share <= tile * steps < stop:
            T.copy(begun[worker, 0, 0], total)
            for other in T.serial(worker + 1, T.ceildiv((tile + 1) * steps, share)):
                for i, j in T.Parallel(block_M, block_N):
                    total[i, j] += continued[other, i, j]
            T.copy(total, C[tile // tiles_N * block_M, tile % tiles_N * block_N])
    return C


def reference(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((150, 1000), np.float32)
    b = rng.standard_normal((1000, 130), np.float32)
    np.testing.assert_allclose(stream_k(a, b, workers=4), reference(a, b), atol=1e-3)
    print("stream_k matches NumPy")


if __name__ == "__main__":
    main()
