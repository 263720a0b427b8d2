"""Explicit Hopper programming in tile programs: what the front end refuses, and what targets make of it."""

import re
import textwrap

import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery.ir import Gemm, WarpPolicy, assert_structural_equal
from tilery.ir.traversal import walk

KERNEL = """@T.prim_func
def kernel(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float32")):
    with T.Kernel(2, threads=256{options}):
        S = T.alloc_shared((64, 64), "float16")
        F = T.alloc_fragment((64, 64), "float32")
"""


def traced(body, options=", cluster_dims=2"):
    return tilery.from_source(
        KERNEL.format(options=options) + textwrap.indent(body.replace("; ", "\n"), " " * 8)
    )


@pytest.mark.parametrize(
    "body, message",
    [
        ("T.tma_copy(A, S)", "completes on a barrier"),
        ("T.tma_copy(S, A, barrier=T.alloc_barrier(1))", "leave the barrier out"),
        ("T.tma_copy(B, S, barrier=T.alloc_barrier(1))", "cannot convert float32 to float16"),
        ("T.tma_copy(F, B)", "between global and shared memory"),
        ("T.async_copy(S, A)", "from global to shared memory"),
        ("T.copy_cluster(S, S, dst_block=2)", "no block 2 in a cluster of 2"),
        ("T.copy_cluster(A, S, cluster_mask=0b100)", "does not name blocks of a cluster of 2"),
        ("T.mbarrier_arrive(S)", "needs an mbarrier"),
        ("T.mbarrier_arrive(T.alloc_barrier(1), cta_id=2)", "cta_id cannot be 2"),
        ("T.alloc_barrier([1, 0])", "arrive_count cannot be 0"),
        ("with T.ws(2): pass", r"a block of 256 threads has \[0, 1\]"),
        ("for i in T.Parallel(4): T.cluster_sync()", "cannot be inside T.Parallel"),
        ("T.named_barrier_arrive(16, 64)", "from 0 to 15"),
        ("T.sync_threads(1, 512)", "from 32 to 256"),
        ("T.set_max_nreg(100, 1)", "multiple of 8"),
        ('T.ptx_cp_async(T.access_ptr(S, "w"), T.access_ptr(A), 16)', "4, 8 or 16 bytes"),
        ("T.thread_id([256])", "belongs to a thread-level kernel"),
        ("T.device_entry()", "both T.device_entry.. and T.Kernel"),
    ],
)
def test_a_mistake_is_explained_at_its_line(body, message):
    with pytest.raises(tilery.CompileError) as caught:
        traced(body)
    assert re.search(message, str(caught.value), re.DOTALL)
    assert caught.value.span.text == body


def test_every_form_reads_back():
    func = traced(
        'T.use_swizzle(4, order="column"); '
        "bar = T.alloc_barrier([1, 128]); other = T.alloc_cluster_barrier(2); "
        "T.tma_copy(A, S, barrier=bar[1], cluster_mask=3); T.tma_copy(S, A, leader_scope_threads=128); "
        "T.tma_store_wait(1, read=False); T.async_copy(A, S); T.ptx_wait_group(0); "
        "T.copy_cluster(S, S, dst_block=1 - T.block_rank_in_cluster(), remote_barrier=other); "
        "T.wgmma_gemm(S, S, F, policy=T.GemmWarpPolicy.FullCol); T.wait_wgmma(0); T.sync_warp(); "
        "T.mbarrier_arrive(bar, cta_id=1); T.barrier_wait(bar, T.get_warp_idx()); T.dec_max_nreg(24)"
    )
    assert_structural_equal(tilery.from_source(func.script()), func)
    assert (func.body[0].panel_size, func.body[0].panel_order) == (4, "column")
    assert [node.policy for node in walk(func) if isinstance(node, Gemm)] == [WarpPolicy.FULL_COLUMN]


@pytest.mark.parametrize(
    "body, target, lacks",
    [
        ("T.wgmma_gemm(S, S, F)", "cuda -arch=sm_90", "wgmma.mma_async, which CUDA has on sm_90a"),
        ("T.tma_copy(S, A)", "cuda -arch=sm_89", "cp.async.bulk.tensor"),
        ("T.async_copy(A, S)", "cuda -arch=sm_75", "cp.async, which CUDA has on sm_80 or later"),
        ("bar = T.alloc_barrier(1)", "opencl", "mbarrier.init"),
        ("T.sync_threads(1, 64)", "opencl", "bar.sync"),
    ],
)
def test_a_target_that_lacks_an_instruction_is_named(body, target, lacks):
    with pytest.raises(tilery.CompileError) as caught:
        tilery.compile(traced(body, options=""), target=target)
    assert f"the target {target} lacks the instruction {lacks}" in caught.value.message
    assert caught.value.span.text == body


def test_roles_and_indices_need_no_instruction(target):
    @T.prim_func
    def kernel(B: T.Tensor((384, 5), "int32")):
        with T.Kernel(1, threads=(64, 6)):
            thread = T.get_thread_binding(0) + 64 * T.get_thread_binding(1)
            B[thread, 0], B[thread, 1] = T.get_lane_idx(), T.get_warp_idx()
            B[thread, 2], B[thread, 3], B[thread, 4] = T.get_warp_group_idx(), T.shuffle_elect(128), 0
            with T.ws(0, 2):
                T.set_max_nreg(64, 0)
                T.sync_warp()
                B[thread, 4] = 1

    t = np.arange(384)
    expected = np.stack([t % 32, t // 32, t // 128, t % 128 == 0, t // 128 != 1], axis=-1)
    np.testing.assert_array_equal(tilery.compile(kernel, out_idx=[0])(), expected)


@pytest.mark.parametrize("target", ["interpreter", "cuda-sim -arch=sm_90a"], indirect=True)
def test_roles_hand_tiles_over_at_barriers(target):
    @T.prim_func
    def total(A: T.Tensor((2, 5, 512)), B: T.Tensor((2, 512))):
        with T.ClusterKernel(2, threads=384, cluster_dims=2) as bx:
            tx = T.get_thread_binding()
            S, out = T.alloc_shared((2, 512), "float32"), T.alloc_shared((512,), "float32")
            acc = T.alloc_fragment((512,), "float32")
            full, empty, greeted = T.alloc_barrier([128, 128]), T.alloc_barrier([1, 1]), T.alloc_barrier(1)
            if tx < 128:
                T.inc_max_nreg(168)
                T.clear(acc)
                for k in range(5):
                    T.barrier_wait(full[k % 2], k // 2)
                    for i in T.Parallel(512):
                        acc[i] += S[k % 2, 511 - i]
                    if T.shuffle_elect(128):
                        T.barrier_arrive(empty[k % 2])
                T.copy(acc, out)
                T.named_barrier_arrive(1, 256)
            elif tx < 256:
                T.dec_max_nreg(40)
                for k in range(5):
                    T.barrier_wait(empty[k % 2], k // 2 + 1)
                    if k % 2:
                        T.copy(A[bx, k, :], S[k % 2, :])
                        T.barrier_arrive(full[k % 2])
                    else:
                        at = (tx - 128) * 4
                        T.ptx_cp_async(T.access_ptr(S[k % 2, at], "w"), T.access_ptr(A[bx, k, at]), 4)
                        T.cp_async_barrier_noinc(full[k % 2])
            else:
                if tx == 256:
                    T.mbarrier_arrive(greeted, cta_id=1 - T.block_rank_in_cluster())
                T.barrier_wait(greeted, 0)
                T.sync_threads(1, 256)
                T.copy(out, B[bx, :])

    a = np.random.default_rng(0).integers(-9, 10, (2, 5, 512)).astype(np.float32)
    np.testing.assert_array_equal(tilery.compile(total, out_idx=[1])(a), a.sum(axis=1)[:, ::-1])
