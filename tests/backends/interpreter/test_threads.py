"""What is reported in thread-level kernels. A `bug` is planted where its name is tested."""

import numpy as np
import pytest

import tilery.language as T


def reversal(barrier, threads):
    @T.prim_func
    def kernel(B: T.Buffer((threads,), "int32")):
        T.device_entry()
        thread = T.thread_id([threads])
        S = T.alloc_shared([threads], "int32")
        total = 0
        for turn in range(2):
            S[thread] = thread + turn
            if barrier == "warp":
                T.cuda.warp_sync()
            elif barrier != "none":
                T.cuda.cta_sync()
            total += S[threads - 1 - thread]
            if barrier != "one":
                T.cuda.cta_sync()
        B[thread] = total

    return kernel


@pytest.mark.parametrize("barrier, threads", [("block", 64), ("warp", 32)])
def test_a_barrier_orders_the_threads_that_it_holds(run, barrier, threads):
    np.testing.assert_array_equal(
        run(reversal(barrier, threads), out_idx=[0]), 2 * np.arange(threads)[::-1] + 1
    )


@pytest.mark.parametrize(
    "barrier, first", [("none", "stores to it"), ("warp", "stores to it"), ("one", "reads it")]
)
def test_a_missing_barrier_is_a_race(fault, barrier, first):
    error = fault("race", reversal(barrier, 64), out_idx=[0])
    assert f"{first} at" in error.message and "T.cuda.cta_sync()" in error.hint


def test_threads_may_store_equal_values_but_not_different_ones(run, fault):
    def kernel(step):
        @T.prim_func
        def store(B: T.Buffer((64,), "int32")):
            T.device_entry()
            thread = T.thread_id([64])
            S = T.alloc_shared([1], "int32")
            S[0] = 5 + step * thread
            B[thread] = S[0]

        return store

    assert (run(kernel(0), out_idx=[0]) == 5).all()
    assert "stores a different value" in fault("race", kernel(1), out_idx=[0]).message


def test_no_access_to_a_tensor_is_guarded(fault):
    @T.prim_func
    def kernel(B: T.Buffer((60,), "int32")):
        T.device_entry()
        B[T.thread_id([64])] = 0

    assert "B[60] is out of range" in fault("out_of_bounds", kernel, out_idx=[0]).message


def test_a_thread_may_spin_on_an_atomic_that_a_later_one_releases(run):
    @T.prim_func
    def kernel(B: T.Buffer((1,), "int32")):
        T.device_entry()
        thread = T.thread_id([64])
        flag, data = T.alloc_shared([1], "int32"), T.alloc_shared([1], "int32")
        flag[0] = 0
        T.cuda.cta_sync()
        if thread == 0:
            while T.atomic_add(flag[0], 0, memory_order="acquire", return_prev=True) == 0:
                pass
            B[0] = data[0]
        elif thread == 32:
            data[0] = 7
            T.atomic_add(flag[0], 1, memory_order="release")

    assert run(kernel, out_idx=[0]) == 7


def exchange(bug):
    @T.prim_func
    def kernel(B: T.Buffer((2, 32), "float32")):
        T.device_entry()
        rank, lane = T.cta_id_in_cluster([2]), T.lane_id([32])
        mine, theirs, landed = T.alloc_shared([32]), T.alloc_shared([32]), T.alloc_shared([1], "uint64")
        if lane == 0 and bug != "init":
            T.ptx.mbarrier.init(landed.ptr_to([0]), 1)
        mine[lane] = rank
        if bug == "start":
            T.cuda.cta_sync()
        else:
            T.cuda.cluster_sync()
        other: T.let = rank + 1 if bug == "rank" else 1 - rank
        if lane == 0:
            T.ptx.mbarrier.arrive.expect_tx(landed.ptr_to([0]), 32 if bug == "bytes" else 128)
            to = T.ptx.map_shared_rank(theirs.ptr_to([{"aligned": 1, "past": 4}.get(bug, 0)]), other)
            barrier = T.ptx.map_shared_rank(landed.ptr_to([0]), rank if bug == "barrier" else other)
            T.ptx.cp_async.bulk.s2c(to, mine.ptr_to([0]), 128, barrier)
        if bug == "source":
            mine[lane] = 9
        if bug != "wait":
            T.ptx.mbarrier.try_wait(landed.ptr_to([0]), 1 if bug == "parity" else 0)
        B[rank, lane] = theirs[lane]
        if bug == "exit":
            view = T.decl_buffer([32], data=T.ptx.map_shared_rank(mine.ptr_to([0]), other), scope="shared")
            B[rank, lane] = view[lane]
        elif bug != "diverged" or lane > 0:
            T.cuda.cluster_sync()
        else:
            T.cuda.cta_sync()

    return kernel


def test_blocks_exchange_by_bulk_copy(run):
    np.testing.assert_array_equal(run(exchange(""), out_idx=[0]), [[1] * 32, [0] * 32])


@pytest.mark.parametrize(
    "bug, kind, words",
    [
        ("init", "uninitialized", "not initialised yet"),
        ("start", "uninitialized", "no barrier orders its initialisation"),
        ("rank", "out_of_bounds", "block 2 outside the cluster"),
        ("bytes", "deadlock", "128 bytes have landed where 32 are expected"),
        ("aligned", "out_of_bounds", "misaligned"),
        ("past", "out_of_bounds", "takes 128 bytes from byte 16 of theirs"),
        ("barrier", "out_of_bounds", "its barrier is landed[0] of block"),
        ("source", "race", "may still be reading it"),
        ("exit", "out_of_bounds", "exited"),
        ("diverged", "deadlock", "thread 0 of block 0 to reach the cluster's barrier"),
    ],
)
def test_a_broken_exchange_is_reported(fault, bug, kind, words):
    assert words in fault(kind, exchange(bug), out_idx=[0]).message


@pytest.mark.parametrize("bug", ["wait", "parity"])
def test_a_read_before_the_copy_is_waited_for_is_a_race(fault, bug):
    assert "race on theirs[0]" in fault("race", exchange(bug), out_idx=[0]).message


def test_a_shuffle_waits_for_the_lanes_of_its_own_warp_alone(run, fault):
    def kernel(first_to_wait):
        @T.prim_func
        def handover(B: T.Buffer((64,), "int32")):
            T.device_entry()
            thread = T.thread_id([64])
            bar = T.alloc_shared([1], "uint64")
            if thread == 0:
                T.ptx.mbarrier.init(bar.ptr_to([0]), 1)
            T.cuda.cta_sync()
            if thread >= first_to_wait:
                T.ptx.mbarrier.try_wait(bar.ptr_to([0]), 0)
            B[thread] = T.shfl_xor(thread, 31)
            if thread == 0:
                T.ptx.mbarrier.arrive(bar.ptr_to([0]))

        return handover

    np.testing.assert_array_equal(run(kernel(40), out_idx=[0]), np.arange(64) ^ 31)
    assert "for threads 8 to 31, which share this" in fault("deadlock", kernel(8), out_idx=[0]).message
