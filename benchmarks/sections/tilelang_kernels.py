"""Kernels in TileLang's own language, whose sm_90a PTX calibrates the simulator."""

import tilelang.language as T


@T.prim_func
def matmul(
    A: T.Tensor((200, 320), "float16"), B: T.Tensor((320, 136), "float16"), C: T.Tensor((200, 136), "float16")
):
    with T.Kernel(2, 2, threads=256) as (j, i):
        a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
        total, c = T.alloc_fragment((128, 128), "float32"), T.alloc_shared((128, 128), "float16")
        T.clear(total)
        for k in T.Pipelined(5, num_stages=2):
            T.copy(A[i * 128, k * 64], a)
            T.copy(B[k * 64, j * 128], b)
            T.gemm(a, b, total)
        T.copy(total, c)
        T.copy(c, C[i * 128, j * 128])


def exchange(in_bulk):
    @T.prim_func
    def exchange(X: T.Tensor((2, 256), "float32"), Y: T.Tensor((2, 256), "float32")):
        with T.ClusterKernel(2, threads=128, cluster_dims=(2, 1, 1)) as rank:
            mine, theirs = T.alloc_shared((256,), "float32"), T.alloc_shared((256,), "float32")
            barrier = T.alloc_cluster_barrier([1])
            for i in T.Parallel(256):
                mine[i] = X[rank, i]
            T.cluster_sync()
            if in_bulk:
                T.copy_cluster(mine, theirs, dst_block=1 - rank, remote_barrier=barrier[0])
                T.mbarrier_wait_parity(barrier[0], 0)
            else:
                T.copy_cluster(mine, theirs, dst_block=1 - rank)
                T.cluster_sync()
            for i in T.Parallel(256):
                Y[rank, i] = theirs[i]
            T.cluster_sync()

    return exchange


@T.prim_func
def multicast(X: T.Tensor((64, 64), "float16"), Y: T.Tensor((2, 64, 64), "float16")):
    with T.ClusterKernel(2, threads=128, cluster_dims=(2, 1, 1)) as rank:
        tile = T.alloc_shared((64, 64), "float16")
        T.cluster_sync()  # Without it, the other block's mbarrier may not be ready.
        T.copy_cluster(X, tile, cluster_mask=3)
        for i, j in T.Parallel(64, 64):
            Y[rank, i, j] = tile[i, j]
