"""A kernel that uses every part of the CPU's fibers but the grid."""

import tilery.language as T


def specialised_matmul(m, n, k, bug=""):
    """Persistent, in clusters of two that share B, with a producer and two consumers that come before it."""

    @T.prim_func
    def matmul(A: T.Tensor((m, k), T.float16), B: T.Tensor((k, n), T.float16), C: T.Tensor((m, n))):
        with T.ClusterKernel(4, threads=384, cluster_dims=2) as b:
            a, shared_b = T.alloc_shared((3, 64, 32), T.float16), T.alloc_shared((3, 32, 48), T.float16)
            full, empty = T.alloc_barrier([2 if bug == "count" else 1] * 3), T.alloc_barrier([512] * 3)
            rank, steps = T.block_rank_in_cluster(), T.ceildiv(k, 32)
            tiles = T.PersistentTileScheduler(T.ceildiv(m, 64), T.ceildiv(n, 48), 2, cluster_size=2)
            tiles.init(b // 2)
            for half in (0, 1):
                with T.ws(half):
                    acc = T.alloc_fragment((32, 48), T.float32)
                    while tiles.valid():
                        for step in T.serial(steps):
                            phase, stage = divmod(tiles.current_iter * steps + step, 3)
                            T.barrier_wait(full[stage], phase)
                            rows = a[stage, half * 32 : half * 32 + 32, :]
                            T.wgmma_gemm(rows, shared_b[stage, :, :], acc, clear_accum=step == 0)
                            T.wait_wgmma(0)
                            for other in T.serial(2):
                                T.mbarrier_arrive(empty[stage], other)
                        T.copy(acc, C[(tiles.m_idx * 2 + rank) * 64 + half * 32, tiles.n_idx * 48])
                        tiles.next_tile()
            with T.ws(2):
                while tiles.valid():
                    for step in T.serial(steps):
                        phase, stage = divmod(tiles.current_iter * steps + step, 3)
                        T.barrier_wait(empty[stage], phase ^ 1)
                        row, column = (tiles.m_idx * 2 + rank) * 64, tiles.n_idx * 48
                        T.tma_copy(A[row, step * 32], a[stage, :, :], barrier=full[stage])
                        T.tma_copy(
                            B[step * 32, column], shared_b[stage, :, :], barrier=full[stage], cluster_mask=3
                        )
                        if T.shuffle_elect(128):
                            T.barrier_arrive(full[stage])
                    tiles.next_tile()
            T.cluster_sync()

    return matmul
