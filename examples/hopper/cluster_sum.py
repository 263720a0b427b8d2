"""Row sums in which the blocks of a cluster each add a part, and then read one another's shared memory.

Try: tilery check examples/hopper/cluster_sum.py rows=4 columns=3000 --target "cuda-sim -arch=sm_90a"
"""

import numpy as np

import tilery
import tilery.language as T
from tilery.ir import PointerType, PrimType

SHARED_FLOAT = PointerType(PrimType("float32"), "shared")


@tilery.jit(out_idx=[1])
def cluster_sum(rows, columns, blocks=4, threads=128):
    """One cluster for each row. It needs no atomics, so every run gives the same bits."""
    assert threads & (threads - 1) == 0 and threads >= blocks, "the threads must be a power of two"
    halvings = threads.bit_length() - 1

    @T.prim_func
    def row_sums(A: T.Buffer((rows, columns), "float32"), S: T.Buffer((rows,), "float32")):
        T.device_entry()
        row = T.cluster_id([rows])
        rank = T.cta_id_in_cluster([blocks])
        thread = T.thread_id([threads])
        sums = T.alloc_shared([threads], "float32")

        total = 0.0
        for column in T.serial(rank * threads + thread, columns, blocks * threads):
            total += A[row, column]
        sums[thread] = total
        for step in T.unroll(halvings):
            T.cuda.cta_sync()
            half: T.let = threads // 2 >> step
            if thread < half:
                sums[thread] += sums[thread + half]
        T.cuda.cluster_sync()

        if rank == 0 and thread == 0:
            total = 0.0
            for other in T.unroll(blocks):
                pointer = T.reinterpret(SHARED_FLOAT, T.ptx.map_shared_rank(sums.ptr_to([0]), other))
                theirs = T.decl_buffer([1], "float32", data=pointer, scope="shared")
                total += theirs[0]
            S[row] = total
        # The others must stay until block 0 has read their sums.
        T.cuda.cluster_sync()

    return row_sums


def reference(a):
    return a.sum(axis=1)


def main(target="interpreter"):
    a = np.random.default_rng(0).integers(-9, 10, (3, 2500)).astype(np.float32)
    with tilery.Target(target):
        np.testing.assert_array_equal(cluster_sum(*a.shape)(a), reference(a))
    print(f"{len(a)} clusters summed their rows on {target}")


if __name__ == "__main__":
    main()
