"""Explicit bulk copies: by TMA where it can take them, and right in any case."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small


def round_trip(shape, dtype, tile, place, slot="S"):
    """Loads `A[place]` into `slot` of a tile, and stores it to the same place in B."""
    return tilery.compile(
        tilery.from_source(
            f"""
@T.prim_func
def main(A: T.Tensor({shape}, "{dtype}"), B: T.Tensor(A.shape, "{dtype}"), Out: T.Tensor({tile}, "{dtype}")):
    with T.Kernel(1, threads=64):
        S = T.alloc_shared({tile}, "{dtype}")
        landed = T.alloc_barrier(64)
        T.fill(S, 9)
        T.tma_copy(A[{place}], {slot}, barrier=landed)
        T.barrier_arrive(landed)
        T.barrier_wait(landed, 0)
        T.copy(S, Out)
        T.tma_copy({slot}, B[{place}])
""".replace("A.shape", str(shape))
        )
    )


@pytest.mark.parametrize(
    "shape, dtype, tile, place, slot, maps",
    [
        ((70, 104), "float16", (32, 128), "48:80, 0:128", "S", 2),  # two panels, past both edges
        ((300, 16), "float16", (512, 16), "0:512, 0:16", "S", 2),  # taller than a box
        ((3, 20, 2, 48), "int8", (2, 16, 32), "1, 8:24, 1, 16:48", "S[1, :, :]", 2),
        ((1000,), "float32", (512,), "600:1112", "S", 2),
        ((9, 12), "float32", (5, 12), "2:7, 0:12", "S", 2),  # no swizzle
        ((4, 6, 8), "float64", (2, 3, 8), "1:3, 2:5, 0:8", "S", 2),
        ((9, 13), "float16", (8, 16), "0:8, 0:16", "S", 0),  # rows of 26 bytes
        ((9, 32), "float16", (8, 16), "0:8, 3:19", "S", 0),  # a start of 6 bytes
        ((16, 32), "float16", (16, 32), "0:3, 0:32", "S[2:5, :]", 0),  # within a swizzle's period
    ],
)
def test_a_tile_goes_in_and_out(rng, shape, dtype, tile, place, slot, maps):
    kernel = round_trip(shape, dtype, tile, place, slot)
    a = small(rng, shape, dtype)
    found = np.full(shape, 7, dtype), np.zeros(tile, dtype)
    expected = tuple(each.copy() for each in found)
    kernel(a, *found)
    tilery.compile(kernel.prim_func, target="interpreter")(a, *expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)
    assert len(kernel.definition.tensor_maps) == maps
    assert any("not by TMA" in each for each in kernel.remarks) == (not maps)


def test_the_launcher_checks_dynamic_strides_and_takes_empty_and_unaligned_arrays(rng):
    @tilery.jit
    def corner(A):
        m, n = T.dynamic("m, n")
        A: T.Tensor((m, n), T.float16)
        Out = T.empty((8, 16), T.float16)
        with T.Kernel(1, threads=32):
            S = T.alloc_shared((8, 16), T.float16)
            landed = T.alloc_barrier(32)
            T.tma_copy(A[0, 0], S, barrier=landed)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.copy(S, Out)
        return Out

    a = small(rng, 5 * 24 + 1, "float16")
    for matrix in (a[:-1].reshape(5, 24), a[1:].reshape(5, 24), a[:0].reshape(0, 24)):
        assert_same(corner(matrix), np.pad(matrix[:, :16], ((0, 8 - len(matrix)), (0, 0))))
    with pytest.raises(tilery.ArgumentError, match=r"TMA copies A.*multiples of 16 bytes"):
        corner(a[:100].reshape(5, 20))


@pytest.mark.parametrize("has_barrier", [False, True])
def test_a_block_copies_a_slice_to_its_neighbour(rng, has_barrier):
    @tilery.jit
    def pass_on(A: T.Tensor((3, 8, 32), T.float32)):
        Out = T.empty((3, 8, 16), T.float32)
        with T.ClusterKernel(3, cluster_dims=3, threads=64) as b:
            mine = T.alloc_shared((8, 32), T.float32)
            given = T.alloc_shared((8, 16), T.float32)
            landed = T.alloc_cluster_barrier(1)
            T.copy(A[b, :, :], mine)
            T.copy_cluster(
                mine[:, 4:20], given, dst_block=(b + 1) % 3, remote_barrier=landed if has_barrier else None
            )
            if has_barrier:
                T.barrier_wait(landed, 0)
            else:
                T.cluster_sync()
            T.copy(given, Out[b, :, :])
        return Out

    a = small(rng, (3, 8, 32))
    assert_same(pass_on(a), np.roll(a, 1, axis=0)[:, :, 4:20])


@pytest.mark.parametrize("has_barrier", [False, True])
def test_a_multicast_gives_the_lowest_rank_s_tile_to_the_ranks_of_its_mask(rng, has_barrier):
    @tilery.jit
    def share(A: T.Tensor((8, 8, 32), T.float16)):
        Out = T.empty((8, 8, 32), T.float16)
        with T.ClusterKernel(2, 4, cluster_dims=(2, 2), threads=32) as (bx, by):
            S = T.alloc_shared((8, 32), T.float16)
            if has_barrier:
                landed = T.alloc_barrier(32)
                T.tma_copy(A[by * 2 + bx, :, :], S, barrier=landed, cluster_mask=0b0110)
                T.barrier_arrive(landed)
                T.barrier_wait(landed, 0)
            else:
                T.copy_cluster(A[by * 2 + bx, :, :], S, cluster_mask=0b0110)
            T.copy(S, Out[by * 2 + bx, :, :])
        return Out

    a = small(rng, (8, 8, 32), "float16")
    assert_same(share(a), a[[0, 1, 1, 3, 4, 5, 5, 7]])


def test_each_warp_waits_for_a_copy_of_its_own_before_the_block_reads_them_all(rng):
    @tilery.jit
    def gather(A: T.Tensor((4, 8, 32), T.float32)):
        Out = T.empty((4, 8, 32), T.float32)
        with T.Kernel(1, threads=128):
            S = T.alloc_shared((4, 8, 32), T.float32)
            landed = T.alloc_barrier([32] * 4)
            warp = T.get_warp_idx()
            T.tma_copy(A[3 - warp, :, :], S[warp, :, :], barrier=landed[warp], leader_scope_threads=32)
            T.barrier_arrive(landed[warp])
            T.barrier_wait(landed[warp], 0)
            T.copy(S, Out)
        return Out

    a = small(rng, (4, 8, 32))
    assert_same(gather(a), a[::-1])


def test_a_tile_that_cp_async_fills_by_address_can_feed_wgmma():
    @T.prim_func
    def main(A: T.Tensor((64, 64), T.float16), C: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            tx = T.get_thread_binding()
            for step in T.serial(4):
                row, column = step * 16 + tx // 8, tx % 8 * 8
                T.ptx_cp_async(T.access_ptr(a[row, column], "w"), T.access_ptr(A[63 - row, column]), 8)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.gemm(a, a, acc, clear_accum=True)
            T.copy(acc, C)

    kernel = tilery.compile(main, out_idx=[1])
    a = (np.arange(4096).reshape(64, 64) % 7).astype(np.float32)
    assert (kernel(a.astype(np.float16)) == a[::-1] @ a[::-1]).all()
    assert not kernel.remarks and "wgmma" in kernel.get_ptx()


def test_a_plain_copy_to_another_block_moves_16_bytes_at_a_time():
    @T.prim_func
    def main(A: T.Tensor((2, 16, 32), T.float32), B: T.Tensor((2, 16, 32), T.float32)):
        with T.ClusterKernel(2, cluster_dims=2, threads=64) as block:
            mine, theirs = T.alloc_shared((16, 32), T.float32), T.alloc_shared((16, 32), T.float32)
            T.copy(A[block, 0, 0], mine)
            T.copy_cluster(mine, theirs, dst_block=1 - block)
            T.cluster_sync()
            T.copy(theirs, B[block, 0, 0])

    kernel, a = tilery.compile(main, out_idx=[1]), np.arange(1024, dtype=np.float32).reshape(2, 16, 32)
    assert (kernel(a) == a[::-1]).all() and not kernel.last_report.bank_conflicts


def test_each_warp_can_load_one_row_of_a_tile():
    @T.prim_func
    def main(A: T.Tensor((8, 64), T.float32), B: T.Tensor((8, 64), T.float32)):
        with T.Kernel(1, threads=256):
            tile, bar = T.alloc_shared((8, 64), T.float32), T.alloc_barrier(256)
            tx = T.get_thread_binding()
            if tx % 32 == 0:
                T.tma_copy(A[7 - tx // 32, :], tile[tx // 32, :], barrier=bar)
            T.mbarrier_arrive(bar)
            T.mbarrier_wait_parity(bar, 0)
            T.copy(tile, B)

    kernel, a = tilery.compile(main, out_idx=[1]), np.arange(512, dtype=np.float32).reshape(8, 64)
    assert (kernel(a) == a[::-1]).all() and kernel.definition.tensor_maps and not kernel.remarks
