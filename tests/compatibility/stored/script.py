# Tilery script, version 2
import tilery.language as T

n = T.dynamic("n")


@T.prim_func
def sampler(
    A: T.Tensor((n, 16), T.float16),
    B: T.StridedTensor((16, 16), (1, 16), T.int8),
    Sums: T.Tensor((n,), T.float32),
    Scans: T.Tensor((n, 16), T.float32),
    Lanes: T.Tensor((3, 32), T.int32),
    Count: T.Tensor((1,), T.int32),
):
    with T.Kernel((n + 15) // 16, threads=32) as b:
        a = T.alloc_shared((16, 16), T.float16)
        w = T.alloc_shared((16, 16), T.float16)
        c = T.alloc_fragment((16, 16), T.float32)
        s = T.alloc_fragment((16,), T.float32)
        T.clear(c)
        for k in T.Pipelined(2, num_stages=2):
            T.copy(A[b * 16 : b * 16 + 16, :], a)
            T.copy(B, w)
            T.gemm(a, w, c, transpose_B=True)
        for i, j in T.Parallel(16, 16):
            c[i, j] = T.if_then_else(j % 2 == 0 and c[i, j] > -T.infinity(T.float32), T.max(c[i, j], 0.0), T.abs(c[i, j]) * T.exp2(T.float32(j // 8)))
        T.reduce_sum(c, s, dim=1)
        T.copy(s, Sums[b * 16 : b * 16 + 16])
        T.cumsum(c, dim=1)
        T.copy(c, Scans[b * 16 : b * 16 + 16, :])
    with T.Kernel(1, threads=32) as bx:
        tx = T.get_thread_binding()
        shfl_xor = T.call("warp_xor", T.uint32(4294967295), tx, 1, 32, dtype=T.int32)
        Lanes[0, tx] = shfl_xor
        ballot = T.call("warp_ballot", T.uint32(4294967295), tx < 5, dtype=T.uint32)
        syncthreads_count = T.call("block_count", tx < 2, dtype=T.int32)
        Lanes[1, tx] = T.int32(T.popcount(T.uint32(T.uint64(ballot))) + T.uint32(syncthreads_count))
        steps = T.alloc_var(T.int32, init=0)
        while steps * steps < tx:
            steps = steps + 1
        Lanes[2, tx] = steps
        T.atomic_add(Count[0], 1)
