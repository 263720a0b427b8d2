"""Roles, asynchronous work and clusters in tile programs. A `bug` is planted where its name is tested."""

import numpy as np
import pytest

import tilery.language as T


@pytest.fixture
def operands():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 80, 80)).astype(np.float32)
    return a[:20].copy(), b[:, :16].copy()


def pipelined_matmul(bug="", is_async=True):
    """The consumer comes first in the text, so it must wait for a role that has not begun."""

    @T.prim_func
    def matmul(A: T.Tensor((20, 80)), B: T.Tensor((80, 16)), C: T.Tensor((20, 16))):
        with T.Kernel(2, threads=256) as bx:
            a, b = T.alloc_shared((2, 16, 16), "float32"), T.alloc_shared((2, 16, 16), "float32")
            acc, out = T.alloc_fragment((16, 16), "float32"), T.alloc_shared((16, 16), "float32")
            full = T.alloc_barrier([256 if bug == "count" else 128] * 2)
            empty = T.alloc_barrier([128, 128])
            with T.ws(0):
                for k in range(5):
                    if bug != "full":
                        T.barrier_wait(full[k % 2], 0 if bug == "parity" else k // 2)
                    T.wgmma_gemm(a[k % 2, :, :], b[k % 2, :, :], acc, clear_accum=k == 0)
                    if bug != "product":
                        T.wait_wgmma(0)
                    T.barrier_arrive(empty[k % 2])
                T.copy(acc, out)
            phase = T.alloc_var("int32", init=1)
            with T.ws(1):
                for k in range(5):
                    if bug != "empty":
                        T.barrier_wait(empty[k % 2], phase)
                    phase ^= k % 2
                    if is_async:
                        T.tma_copy(A[bx * 16, k * 16], a[k % 2, :, :], barrier=full[k % 2])
                        T.tma_copy(B[k * 16, 0], b[k % 2, :, :], barrier=full[k % 2])
                    else:
                        T.copy(A[bx * 16, k * 16], a[k % 2, :, :])
                        T.copy(B[k * 16, 0], b[k % 2, :, :])
                    if bug == "bytes" and T.shuffle_elect(128):
                        T.mbarrier_expect_tx(full[k % 2], 16)
                    T.barrier_arrive(full[k % 2])
            # All threads share this, so the producer waits here for the consumer.
            for i, j in T.Parallel(16, 16):
                out[i, j] += 1
            T.tma_copy(out, C[bx * 16, 0])
            if bug == "store":
                T.clear(out)
            T.tma_store_wait()

    return matmul


@pytest.mark.parametrize("is_async", [True, False])
def test_roles_interleave(run, operands, is_async):
    a, b = operands
    np.testing.assert_array_equal(run(pipelined_matmul(is_async=is_async), a, b, out_idx=[2]), a @ b + 1)


@pytest.mark.parametrize(
    "bug, is_async, kind, words",
    [
        (
            "count",
            True,
            "deadlock",
            ["threads 0 to 127 wait at", "full[0]", "128 of 256 arrivals", "empty[0]"],
        ),
        ("bytes", True, "deadlock", ["2048 bytes have landed where 2064 are expected"]),
        ("parity", True, "race", ["race on a[0, 0, 0]"]),
        ("full", True, "race", ["race on a[0, 0, 0]"]),
        ("full", False, "race", ["the role of thread 128 stores"]),
        ("empty", True, "race", ["race on a[0, 0, 0]"]),
        ("empty", False, "race", ["race on a[0, 0, 0]"]),
        ("product", True, "race", ["asynchronous product", "T.wait_wgmma"]),
        ("store", True, "race", ["may still be reading it", "T.tma_store_wait"]),
    ],
)
def test_a_broken_pipeline_is_reported(fault, operands, bug, is_async, kind, words):
    error = fault(kind, pipelined_matmul(bug, is_async), *operands, out_idx=[2])
    assert [word for word in words if word not in str(error)] == []


def staged_sum(pending, by_thread):
    @T.prim_func
    def total(A: T.Tensor((3, 120)), B: T.Tensor((128,))):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            S, acc = T.alloc_shared((3, 128), "float32"), T.alloc_fragment((128,), "float32")
            T.clear(acc)
            for k in range(4):
                if by_thread:
                    if k < 3:
                        T.ptx_cp_async(T.access_ptr(S[k, tx * 4], "w"), T.access_ptr(A[k, tx * 4]), 4)
                    T.ptx_commit_group()
                elif k < 3:
                    T.async_copy(A[k, 0], S[k, :])
                else:
                    T.ptx_commit_group()
                T.ptx_wait_group(pending)
                for i in T.Parallel(128):
                    if k > 0:
                        acc[i] += S[k - 1, i]
            T.copy(acc, B)

    return total


@pytest.mark.parametrize("by_thread", [False, True])
def test_a_group_of_copies_lands_at_the_wait_that_covers_it(run, fault, by_thread):
    a = np.arange(360, dtype=np.float32).reshape(3, 120)
    np.testing.assert_array_equal(run(staged_sum(1, by_thread), a, out_idx=[1]), np.pad(a.sum(0), (0, 8)))
    assert "T.ptx_wait_group" in fault("race", staged_sum(2, by_thread), a, out_idx=[1]).hint


def handover(count):
    @T.prim_func
    def kernel(A: T.Tensor((128,)), B: T.Tensor((128,))):
        with T.Kernel(1, threads=96):
            tx = T.get_thread_binding()
            first, second = T.alloc_shared((128,), "float32"), T.alloc_shared((128,), "float32")
            landed = T.alloc_barrier(32)
            if tx < 32:
                T.sync_threads(3, count)
                T.copy(second, B)
            elif tx < 64:
                T.barrier_wait(landed, 0)
                T.copy(first, second)
                T.named_barrier_arrive(3, count)
            else:
                at = (tx - 64) * 4
                T.ptx_cp_async(T.access_ptr(first[at], "w"), T.access_ptr(A[at]), 4, predicate=at < 100)
                T.cp_async_barrier_noinc(landed)

    return kernel


def test_named_barriers_count_threads(run, fault):
    a = np.arange(128, dtype=np.float32)
    np.testing.assert_array_equal(run(handover(64), a, out_idx=[1]), a * (a < 100))
    assert (
        "named barrier 3, at which 64 of 96 threads"
        in fault("deadlock", handover(96), a, out_idx=[1]).message
    )


def rotate(way, bug=""):
    @T.prim_func
    def kernel(A: T.Tensor((8, 32)), B: T.Tensor((8, 32))):
        with T.ClusterKernel(8, threads=64, cluster_dims=4) as bx:
            S, arrived = T.alloc_shared((2, 32), "float32"), T.alloc_cluster_barrier(1)
            following = T.block_rank_in_cluster() + 1
            T.copy(A[bx, :], S[0, :])
            rank = following if bug == "rank" else following % 4
            T.copy_cluster(
                S[0, :], S[1, :], dst_block=rank, remote_barrier=arrived if way == "bulk" else None
            )
            if bug != "wait" and way == "bulk":
                T.mbarrier_wait_parity(arrived, 0)
            elif bug != "wait":
                T.cluster_sync()
            T.copy(S[1, :], B[0 if bug == "tensor" else bx, :])

    return kernel


@pytest.mark.parametrize("way", ["bulk", "stores"])
def test_blocks_copy_to_one_another(run, fault, way):
    a = np.arange(256, dtype=np.float32).reshape(8, 32)
    expected = np.roll(a.reshape(2, 4, 32), 1, axis=1).reshape(8, 32)
    np.testing.assert_array_equal(run(rotate(way), a, out_idx=[1]), expected)
    assert (
        "no block 4 in a cluster of 4" in fault("out_of_bounds", rotate(way, "rank"), a, out_idx=[1]).message
    )
    assert "race on B[0, 0]" in fault("race", rotate(way, "tensor"), a, out_idx=[1]).message
    assert "race on S[1, 0]" in fault("race", rotate(way, "wait"), a, out_idx=[1]).message


@pytest.mark.parametrize("waits", [False, True])
def test_a_multicast_gives_the_blocks_of_its_mask_the_tile_of_the_lowest(run, waits):
    @T.prim_func
    def kernel(A: T.Tensor((4, 32)), B: T.Tensor((4, 32))):
        with T.ClusterKernel(2, 2, threads=32, cluster_dims=(2, 2)) as (bx, by):
            S, full = T.alloc_shared((32,), "float32"), T.alloc_barrier(32)
            if waits:
                T.copy_cluster(A[bx + 2 * by, 0], S, cluster_mask=0b1010)
            else:
                T.tma_copy(A[bx + 2 * by, 0], S, barrier=full, cluster_mask=0b1010)
                T.barrier_arrive(full)
                T.barrier_wait(full, 0)
            T.copy(S, B[T.block_rank_in_cluster(), 0])

    a = np.arange(128, dtype=np.float32).reshape(4, 32)
    np.testing.assert_array_equal(run(kernel, a, out_idx=[1]), a[[0, 1, 2, 1]])


def test_each_leader_issues_a_copy_of_its_own(run):
    @T.prim_func
    def kernel(A: T.Tensor((4, 32)), B: T.Tensor((4, 32))):
        with T.Kernel(1, threads=128):
            S, full, warp = T.alloc_shared((4, 32), "float32"), T.alloc_barrier([32] * 4), T.get_warp_idx()
            T.tma_copy(A[3 - warp, :], S[warp, :], barrier=full[warp], leader_scope_threads=32)
            T.barrier_arrive(full[warp])
            T.barrier_wait(full[warp], 0)
            T.copy(S, B)

    a = np.arange(128, dtype=np.float32).reshape(4, 32)
    np.testing.assert_array_equal(run(kernel, a, out_idx=[1]), a[::-1])


def test_a_grid_that_clusters_do_not_divide_is_reported(fault):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n,))):
        with T.ClusterKernel(n, cluster_dims=2) as bx:
            A[bx] = 0

    assert "do not divide" in fault("assertion", kernel, np.zeros(3, np.float32)).message
