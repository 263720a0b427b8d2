"""A warp-specialised matmul: one warp group loads tiles by TMA while two others multiply them.

A plain `T.Pipelined` matmul becomes much the same on sm_90a. Here every barrier is written out.

Try: tilery check examples/hopper/specialized_matmul.py --target "cuda-sim -arch=sm_90a"
"""

import numpy as np

import tilery
import tilery.language as T

GROUP = 128  # threads


@tilery.jit(out_idx=[-1])
def specialized_matmul(M=256, N=256, K=256, block_M=128, block_N=128, block_K=64, stages=3, dtype="float16"):
    """C = A @ B, with float32 sums."""
    assert stages >= 2, "a stage is freed only when the next is in use"

    @T.prim_func
    def matmul(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=3 * GROUP) as (bx, by):
            A_tiles = T.alloc_shared((stages, block_M, block_K), dtype)
            B_tiles = T.alloc_shared((stages, block_K, block_N), dtype)
            C_tile = T.alloc_shared((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)
            full = T.alloc_barrier([1] * stages)
            empty = T.alloc_barrier([2 * GROUP] * stages)
            steps = T.ceildiv(K, block_K)

            with T.ws(2):
                T.dec_max_nreg(40)
                if T.shuffle_elect(GROUP):
                    for k in T.serial(steps):
                        stage = k % stages
                        # A fresh barrier lets parity 1 pass, so the first round does not wait.
                        T.barrier_wait(empty[stage], k // stages + 1)
                        T.tma_copy(A[by * block_M, k * block_K], A_tiles[stage, :, :], barrier=full[stage])
                        T.tma_copy(B[k * block_K, bx * block_N], B_tiles[stage, :, :], barrier=full[stage])
                        T.barrier_arrive(full[stage])

            with T.ws(0, 1):
                T.inc_max_nreg(232)
                T.clear(acc)
                for k in T.serial(steps):
                    stage = k % stages
                    T.barrier_wait(full[stage], k // stages)
                    T.wgmma_gemm(A_tiles[stage, :, :], B_tiles[stage, :, :], acc)
                    T.wait_wgmma(1)  # This product goes on; the one before it is done with its stage.
                    if k > 0:
                        T.barrier_arrive(empty[(k - 1) % stages])
                T.wait_wgmma(0)
                T.copy(acc, C_tile)
                T.tma_copy(C_tile, C[by * block_M, bx * block_N])
                T.tma_store_wait()

    return matmul


def reference(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def main(target="interpreter"):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((200, 328), (328, 136)))
    with tilery.Target(target):
        np.testing.assert_array_equal(specialized_matmul(200, 136, 328)(a, b), reference(a, b))
    print(f"the warp-specialised matmul matches NumPy on {target}")


if __name__ == "__main__":
    main()
