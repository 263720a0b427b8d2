"""Kernels whose parts wait for one another. tests/suite/test_grid.py has those that only blocks wait in."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small
from support.neon import compile_for_neon
from support.specialised import specialised_matmul


def on_cpu(func, **options):
    return tilery.compile(func, target="cpu", **options)


def test_a_warp_specialised_matmul_in_clusters(rng):
    a, b = small(rng, (300, 150), "float16"), small(rng, (150, 100), "float16")
    kernel = on_cpu(specialised_matmul(300, 100, 150), out_idx=[2])
    assert_same(kernel(a, b), a.astype(np.float32) @ b.astype(np.float32))
    assert "tl_gemm_acc" in kernel.kernel_source


def test_it_runs_on_arm(rng):
    a, b = small(rng, (130, 100), "float16"), small(rng, (100, 50), "float16")
    c = compile_for_neon(specialised_matmul(130, 50, 100), [2])(a, b)
    assert_same(c, a.astype(np.float32) @ b.astype(np.float32))


def test_a_deadlock_says_who_waits_in_an_export_too(tmp_path):
    on_cpu(specialised_matmul(128, 48, 160, "count"), out_idx=[2]).export(tmp_path / "matmul")
    kernel = tilery.load(tmp_path / "matmul")
    with pytest.raises(tilery.KernelError) as caught:
        kernel(np.zeros((128, 160), np.float16), np.zeros((160, 48), np.float16))
    assert caught.value.kind == "deadlock"
    assert caught.value.span.text == "T.barrier_wait(full[stage], phase)"
    first, *lines = caught.value.message.splitlines()
    assert first == "deadlock: no thread can go on (in cluster 0)"
    assert len(lines) == 6
    assert lines[2].startswith("  threads 256 to 383 of block 0 wait at") and "empty[stage]" in lines[2]


@T.prim_func
def shared_statements(A: T.Tensor((4, 96)), B: T.Tensor((4, 96)), Counts: T.Tensor(2, T.int32)):
    """Roles within a loop, and between them statements of every kind that all threads share."""
    with T.Kernel(1, threads=96):
        tx = T.get_thread_binding()
        first, second = T.alloc_shared(96, T.float32), T.alloc_shared(96, T.float32)
        landed, total = T.alloc_barrier(32), T.alloc_var(T.float32)
        for k in T.serial(4):
            if tx < 32:
                T.sync_threads(3, 64)
                total += second[tx]
            elif tx < 64 and k >= 0:
                T.barrier_wait(landed, k)
                T.copy(first, second)
                T.named_barrier_arrive(3, 64)
            if tx >= 64:
                if tx < 88:
                    at = (tx - 64) * 4
                    T.ptx_cp_async(T.access_ptr(first[at], "w"), T.access_ptr(A[k, at]), 4, predicate=at < 80)
                T.cp_async_barrier_noinc(landed)
            T.sync_threads()
            second[tx] = second[95 - tx] + T.shfl_xor(total, 1)
            Counts[0] += 1
            T.atomic_add(Counts[1], 1)
            if second[0] == 0:
                for i in T.Parallel(96):
                    B[k, i] = second[i] + total
            else:
                T.copy(second, B[k, :])


def test_statements_that_roles_share_run_in_lockstep(rng):
    a, results = small(rng, (4, 96)), []
    for target in ("interpreter", "cpu"):
        results.append((np.zeros_like(a), np.zeros(2, np.int32)))
        tilery.compile(shared_statements, target=target)(a, *results[-1])
    assert_same(results[1][0], results[0][0])
    assert results[1][1].tolist() == [4, 384]


def test_copies_between_blocks(rng):
    @T.prim_func
    def exchange(A: T.Tensor((8, 2, 32)), B: T.Tensor((8, 4, 2, 32)), step: T.int32):
        with T.ClusterKernel(4, 2, threads=64, cluster_dims=(2, 2)) as (bx, by):
            S, arrived = T.alloc_shared((4, 2, 32), T.float32), T.alloc_cluster_barrier(1)
            rank, b = T.block_rank_in_cluster(), bx // 2 * 4 + by * 2 + bx % 2
            T.copy(A[b, :, :], S[0, :, :])
            T.copy_cluster(S[0, :, :], S[1, :, :], dst_block=(rank + 1) % 4, remote_barrier=arrived)
            T.copy_cluster(S[0, :, :], S[2, :, :], dst_block=rank ^ step)
            T.copy_cluster(A[b, :, :], S[3, :, :], cluster_mask=0b1010)
            T.mbarrier_wait_parity(arrived, 0)
            T.cluster_sync()
            T.copy(S, B[b, :, :, :])

    a, kernel = small(rng, (8, 2, 32)), on_cpu(exchange, out_idx=[1])
    ranks = np.array([[0, 1, 2, 3], [3, 0, 1, 2], [2, 3, 0, 1], [0, 1, 2, 1]]).T
    assert_same(kernel(a, 2), a[np.vstack([ranks, ranks + 4])])
    with pytest.raises(tilery.KernelError, match="outside the cluster of 4"):
        kernel(a, 4)


def test_each_warp_can_wait_on_a_barrier_of_its_own(rng):
    @T.prim_func
    def reverse(A: T.Tensor((4, 32)), B: T.Tensor((4, 32))):
        with T.Kernel(1, threads=128):
            S, full, warp = T.alloc_shared((4, 32), T.float32), T.alloc_barrier([32] * 4), T.get_warp_idx()
            T.tma_copy(A[3 - warp, :], S[warp, :], barrier=full[warp], leader_scope_threads=32)
            T.barrier_arrive(full[warp])
            T.barrier_wait(full[warp], 0)
            T.sync_threads(warp // 2 + 1, 64)
            T.copy(S, B)

    a = small(rng, (4, 32))
    assert_same(on_cpu(reverse, out_idx=[1])(a), a[::-1])


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_waits_between_blocks_end_or_are_reported(target):
    @T.prim_func
    def wait(Flags: T.Tensor(2, T.int32), way: T.int32):
        with T.Kernel(3, threads=32) as b:
            seen, tries = T.alloc_var(T.int32), T.alloc_var(T.int32)
            if way == 0 and b > 0:
                T.sync_grid()
            if way == 1 and b == 1:
                while seen == 0:
                    seen = T.atomic_load(Flags[0])
            if way == 2 and b == 0:
                while T.atomic_load(Flags[0]) == 0:
                    tries += 1
                    if tries == 50:
                        break
                T.atomic_store(Flags[1], tries)

    kernel, flags = tilery.compile(wait, target=target), np.zeros(2, np.int32)
    for way, words in enumerate(["the rest of the grid", "a flag that nobody is left to change"]):
        with pytest.raises(tilery.KernelError, match=words) as caught:
            kernel(flags, way)
        assert caught.value.kind == "deadlock" and "(in block 1)" in caught.value.message
    kernel(flags, 2)
    assert flags.tolist() == [0, 50]


def test_a_kernel_that_never_waits_has_no_fibers(rng):
    @T.prim_func
    def copy(A: T.Tensor(64), B: T.Tensor(64)):
        with T.ClusterKernel(2, cluster_dims=2) as b:
            S = T.alloc_shared(32, T.float32)
            T.async_copy(A[b * 32], S)
            T.ptx_wait_group(0)
            T.tma_copy(S, B[(1 - T.block_rank_in_cluster()) * 32])
            T.tma_store_wait()

    a, kernel = small(rng, 64), on_cpu(copy, out_idx=[1])
    assert_same(kernel(a), np.roll(a, 32))
    assert "fibers" not in kernel.kernel_source + kernel.host_source


def test_a_view_at_a_loaded_address_or_of_a_loaded_size_outlasts_a_wait(rng):
    @T.prim_func
    def add(Rows: T.Tensor(3, T.ptr), Sizes: T.Tensor(3, T.int32), Out: T.Tensor((3, 8), T.float32)):
        with T.Kernel(3, threads=32) as block:
            for step in T.serial(3):
                size = Sizes[(block + step) % 3]
                row = T.make_tensor(Rows[(block + step) % 3], (size,), T.float32)
                T.sync_grid()
                for i in T.Parallel(8):
                    Out[block, i] += row[i] * size

    rows, sizes, out = small(rng, (3, 8)), np.int32([5, 8, 0]), np.zeros((3, 8), np.float32)
    on_cpu(add)(np.int64([row.ctypes.data for row in rows]), sizes, out)
    assert_same(out, np.float32([sizes @ (rows * (np.arange(8) < sizes[:, None]))] * 3))
