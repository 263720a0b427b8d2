"""A matmul in clusters of two blocks that need the same rows of A, which one TMA load brings to both.

Try: tilery check examples/hopper/multicast_matmul.py --target "cuda-sim -arch=sm_90a"
"""

import numpy as np

import tilery
import tilery.language as T

GROUP = 128  # threads
PAIR, BOTH = 2, 0b11


@tilery.jit(out_idx=[-1])
def multicast_matmul(M=128, N=256, K=256, block_M=64, block_N=128, block_K=64, stages=3, dtype="float16"):
    """C = A @ B, with float32 sums."""

    @T.prim_func
    def matmul(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        columns = T.align_up(T.ceildiv(N, block_N), PAIR)
        with T.ClusterKernel(columns, T.ceildiv(M, block_M), cluster_dims=PAIR, threads=2 * GROUP) as (
            bx,
            by,
        ):
            A_tiles = T.alloc_shared((stages, block_M, block_K), dtype)
            B_tiles = T.alloc_shared((stages, block_K, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)
            full = T.alloc_barrier([1] * stages)
            # A load writes to both blocks, so a stage is free only when both are done with it.
            empty = T.alloc_cluster_barrier([PAIR] * stages)
            steps = T.ceildiv(K, block_K)

            with T.ws(1):
                if T.shuffle_elect(GROUP):
                    for k in T.serial(steps):
                        stage = k % stages
                        T.barrier_wait(empty[stage], k // stages + 1)
                        rows, tile = A[by * block_M, k * block_K], A_tiles[stage, :, :]
                        T.tma_copy(rows, tile, barrier=full[stage], cluster_mask=BOTH)
                        T.tma_copy(B[k * block_K, bx * block_N], B_tiles[stage, :, :], barrier=full[stage])
                        T.barrier_arrive(full[stage])

            with T.ws(0):
                T.clear(acc)
                for k in T.serial(steps):
                    stage = k % stages
                    T.barrier_wait(full[stage], k // stages)
                    T.gemm(A_tiles[stage, :, :], B_tiles[stage, :, :], acc)
                    if T.shuffle_elect(GROUP):
                        for rank in T.unroll(PAIR):
                            T.mbarrier_arrive(empty[stage], rank)
                T.copy(acc, C[by * block_M, bx * block_N])

    return matmul


def reference(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def main(target="interpreter"):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((100, 328), (328, 264)))
    with tilery.Target(target):
        np.testing.assert_array_equal(multicast_matmul(100, 264, 328)(a, b), reference(a, b))
    print(f"the multicast matmul matches NumPy on {target}")


if __name__ == "__main__":
    main()
