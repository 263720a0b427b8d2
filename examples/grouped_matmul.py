"""Matmul in which each group of rows has a right-hand matrix of its own (Gale et al., "MegaBlocks", 2022).

Group `g` is rows `offsets[g]` to `offsets[g + 1]`, and may be empty. The groups' sizes stay on the device:
the grid has as many tiles as any sizes could need, and each block finds its own.

Try: tilery run examples/grouped_matmul.py rows=4096 groups=16 --check --bench
"""

from itertools import pairwise

import numpy as np

import tilery
import tilery.language as T


@tilery.jit(out_idx=[-1])
def grouped_matmul(groups=8, N=512, K=512, block_M=64, block_N=64, block_K=32, dtype="float32"):
    rows = T.dynamic("rows")

    @T.prim_func
    def grouped_kernel(
        A: T.Tensor((rows, K), dtype),
        B: T.Tensor((groups, K, N), dtype),
        offsets: T.Tensor((groups + 1,), T.int32),
        C: T.Tensor((rows, N), dtype),
    ):
        # Each group ends in at most one tile that is not full.
        with T.Kernel(rows // block_M + groups, T.ceildiv(N, block_N), threads=128) as (bx, by):
            A_tile = T.alloc_shared((block_M, block_K), dtype)
            B_tile = T.alloc_shared((block_K, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)
            group = T.alloc_var(T.int32, init=0)
            tile = T.alloc_var(T.int32, init=bx)  # counted from the start of `group`

            while group < groups:
                tiles = T.ceildiv(offsets[group + 1] - offsets[group], block_M)
                if tile < tiles:
                    break
                tile -= tiles
                group += 1

            if group < groups:
                first, end = offsets[group] + tile * block_M, offsets[group + 1]
                T.clear(acc)
                for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                    T.copy(A[first, k * block_K], A_tile)
                    T.copy(B[group, k * block_K, by * block_N], B_tile)
                    T.gemm(A_tile, B_tile, acc)
                for i, j in T.Parallel(block_M, block_N):
                    if first + i < end:
                        C[first + i, by * block_N + j] = acc[i, j]

    return grouped_kernel


def reference(a, b, offsets):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.concatenate([a[start:stop] @ b[g] for g, (start, stop) in enumerate(pairwise(offsets))])


def main():
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, 100, 0, 7, 193], dtype=np.int32)
    a = rng.standard_normal((300, 200), np.float32)
    b = rng.standard_normal((4, 200, 90), np.float32)
    np.testing.assert_allclose(grouped_matmul(4, 90, 200)(a, b, offsets), reference(a, b, offsets), atol=1e-4)
    print("grouped_matmul matches NumPy")


if __name__ == "__main__":
    main()
