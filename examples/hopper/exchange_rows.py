"""Two blocks of a cluster exchange rows by bulk copy, in a thread-level kernel.

Try: tilery check examples/hopper/exchange_rows.py rows=8 columns=256 --target "cuda-sim -arch=sm_90a"
"""

import numpy as np

import tilery
import tilery.language as T


@tilery.jit(out_idx=[1])
def exchange_rows(rows, columns, threads=128):
    """Swap rows 0 and 1, rows 2 and 3, and so on. No block reads another's row from global memory."""
    assert rows % 2 == 0 and columns % 4 == 0, "rows come in pairs, and a bulk copy moves 16 bytes at a time"
    row_bytes = columns * 4

    @T.prim_func
    def exchange(A: T.Buffer((rows, columns), "float32"), B: T.Buffer((rows, columns), "float32")):
        T.device_entry()
        row = T.cta_id([rows])
        rank = T.cta_id_in_cluster([2])
        thread = T.thread_id([threads])
        mine = T.alloc_shared([columns], "float32")
        theirs = T.alloc_shared([columns], "float32")
        landed = T.alloc_shared([1], "uint64")

        if thread == 0:
            T.ptx.mbarrier.init(landed.ptr_to([0]), 1)
            T.ptx.fence.mbarrier_init()
        for column in T.serial(thread, columns, threads):
            mine[column] = A[row, column]
        # The copy engine is another proxy: it sees ordinary stores only after this fence.
        T.ptx.fence.proxy_async("shared::cta")
        # Both rows are now staged, and both barriers exist.
        T.cuda.cluster_sync()

        if thread == 0:
            T.ptx.mbarrier.arrive.expect_tx(landed.ptr_to([0]), row_bytes)
            destination = T.ptx.map_shared_rank(theirs.ptr_to([0]), 1 - rank)
            barrier = T.ptx.map_shared_rank(landed.ptr_to([0]), 1 - rank)
            T.ptx.cp_async.bulk.s2c(destination, mine.ptr_to([0]), row_bytes, barrier)
        T.ptx.mbarrier.try_wait(landed.ptr_to([0]), 0)
        for column in T.serial(thread, columns, threads):
            B[row, column] = theirs[column]
        # A block must stay until the other has all of its row.
        T.cuda.cluster_sync()

    return exchange


def reference(a):
    return a[np.arange(len(a)) ^ 1]


def main(target="interpreter"):
    a = np.random.default_rng(0).standard_normal((6, 200), np.float32)
    with tilery.Target(target):
        np.testing.assert_array_equal(exchange_rows(*a.shape)(a), reference(a))
    print(f"{len(a) // 2} pairs of blocks exchanged their rows on {target}")


if __name__ == "__main__":
    main()
