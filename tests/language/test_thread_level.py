"""Kernels that begin with T.device_entry(): their rules, and their results as interpreted and simulated."""

import re
import textwrap

import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery.ir import PointerType, PrimType, assert_structural_equal

on_hopper = pytest.mark.parametrize("target", ["interpreter", "cuda-sim -arch=sm_90a"], indirect=True)
SHARED_INT = PointerType(PrimType("int32"), "shared")


def result(func, *inputs):
    assert_structural_equal(tilery.from_source(func.script()), func)
    return tilery.compile(func, out_idx=[-1])(*inputs)


def traced(body):
    header = '@T.prim_func\ndef kernel(A: T.Buffer((64,), "int32"), n: T.int32):\n    T.device_entry()\n'
    text = header + textwrap.indent(body.replace("; ", "\n"), "    ")
    return tilery.from_source(text, {"SHARED_INT": SHARED_INT})


@pytest.mark.parametrize(
    "body, grid, cluster, threads",
    [
        ("pass", (1,), (1, 1, 1), (1, 1, 1)),
        ("T.cta_id([2, 3]); T.thread_id([8, 4])", (2, 3), (1, 1, 1), (8, 4, 1)),
        ("T.cluster_id([3]); T.cta_id_in_cluster([2]); T.warp_id([3])", (6,), (2, 1, 1), (96, 1, 1)),
        ("T.cluster_id([2, 1]); T.cta_id([4, 2]); T.lane_id([32])", (4, 2), (2, 2, 1), (32, 1, 1)),
        ("T.cta_id_in_cluster([4]); T.lane_id(); T.warpgroup_id([2])", (4,), (4, 1, 1), (256, 1, 1)),
        ("T.thread_id(); T.warp_id_in_wg([4]); T.lane_id([32])", (1,), (1, 1, 1), (128, 1, 1)),
    ],
)
def test_declarations_complete_one_another(body, grid, cluster, threads):
    (launch,) = traced(body).body
    assert (tuple(extent.value for extent in launch.grid), launch.cluster, launch.threads) == (
        grid,
        cluster,
        threads,
    )


@pytest.mark.parametrize(
    "body, message",
    [
        ("T.thread_id([64]); T.warp_id([4])", r"T.warp_id\(\[4\]\) contradicts T.thread_id\(\[64\]\)"),
        ("T.cta_id([6]); T.cta_id_in_cluster([4])", "6 blocks along x, which clusters of 4 do not divide"),
        ("T.cluster_id([4]); T.cta_id([6])", "contradicts"),
        ("T.cta_id_in_cluster([17])", "at most 16 blocks"),
        ("T.lane_id([16])", "must count 32"),
        ("T.warp_id()", "no other declaration gives the size"),
        ("k = 4; T.cta_id([k])", "needed before the kernel starts, but depends on k"),
        ("k = 4; T.alloc_shared([k])", r"T.meta_var\(64\)"),
        ("with T.Kernel(1): pass", "both T.device_entry.. and T.Kernel"),
        ("for i in T.Parallel(4): A[i] = 0", "share no loop"),
        ("T.alloc_barrier(1)", "sets up its own barriers"),
        ("T.get_thread_binding()", "use T.thread_id"),
        ("p = A.ptr_to([0]); p = A.ptr_to([1])", "pointer p cannot be assigned again"),
        ("p = A.ptr_to([0]) + 1", "neither arithmetic nor elements"),
        ("k: T.let = A[0]; for i in range(4): k = k + 1", "k is immutable"),
        ("T.reinterpret(SHARED_INT, A.ptr_to([0]))", "global memory cannot become one to shared"),
        ("T.reinterpret(SHARED_INT, n)", "only a 64-bit address"),
        ("T.ptx.map_shared_rank(A.ptr_to([0]), 1)", "must point into shared memory"),
        ('S = T.alloc_shared([1], "uint64"); T.ptx.mbarrier.init(S[0], 1)', "ptr_to"),
        ("p = T.alloc_shared([8]).ptr_to([0]); T.ptx.cp_async.bulk.s2c(p, p, 24, p)", "multiple of 16"),
        ('T.ptx.fence.proxy_async("local")', "space cannot be 'local'"),
        ("T.ptx.tcgen05.wait()", "T.ptx.tcgen05 is not supported"),
    ],
)
def test_a_mistake_is_explained_at_its_line(body, message):
    with pytest.raises(tilery.CompileError) as caught:
        traced(body)
    assert re.search(message, str(caught.value), re.DOTALL)
    assert caught.value.span.text == body.split("; ")[-1]


@pytest.mark.parametrize("target", ["interpreter", "cpu", "cuda-sim"], indirect=True)
def test_names_are_mutable_unless_they_say_otherwise(target):
    @T.prim_func
    def kernel(B: T.Buffer((4, 5), "float32")):
        T.device_entry()
        thread = T.thread_id([4])
        width = T.meta_var(3)
        scratch = T.alloc_local([width])
        count = 0
        total: T.float32 = 0
        late: T.int32
        copy = thread
        before: T.let = count
        for i in range(thread):
            count = count + 1
            total += 0.5
            copy += i
        late = 7
        scratch[width - 1] = late
        B[thread, 0], B[thread, 1], B[thread, 2] = count, total, before
        B[thread, 3], B[thread, 4] = copy, scratch[2]

    expected = [[n, n / 2, 0, n + sum(range(n)), 7] for n in range(4)]
    np.testing.assert_array_equal(result(kernel), expected)


@on_hopper
def test_every_scope_id_counts_with_x_fastest(target):
    @T.prim_func
    def kernel(B: T.Buffer((2, 4, 256, 10), "int32")):
        T.device_entry()
        bx, by = T.cta_id([4, 2])
        cx, cy = T.cta_id_in_cluster([2, 2])
        thread = T.thread_id()
        ids = [cx, cy, T.cta_id_in_cluster(), T.cluster_id(), T.cta_id(), T.warpgroup_id([2])]
        for at, value in enumerate([*ids, T.warp_id(), T.lane_id(), T.warp_id_in_wg(), T.thread_id_in_wg()]):
            B[by, bx, thread, at] = value

    y, x, t = np.indices((2, 4, 256))
    expected = [x % 2, y, x % 2 + 2 * y, x // 2, x + 4 * y, t // 128, t // 32, t % 32, t // 32 % 4, t % 128]
    np.testing.assert_array_equal(result(kernel), np.stack(expected, axis=-1))


@on_hopper
def test_views_take_offsets_strides_and_other_dtypes(target):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Buffer((n, 16), "int32"), B: T.Buffer((n, 16), "int32")):
        T.device_entry()
        row = T.cta_id([n])
        thread = T.thread_id([16])
        S = T.alloc_buffer([20], "int32", scope="shared", align=128)
        source = T.decl_buffer([16], "int32", data=A.ptr_to([row, 0]))
        shifted = T.decl_buffer([16], "int32", data=S.data, elem_offset=4, scope="shared")
        shifted[thread] = source[thread]
        T.cuda.warp_sync()
        transposed = T.decl_buffer([4, 4], "int16", data=S.ptr_to([4]), strides=[2, 8], scope="shared")
        mine = T.decl_buffer([1], "int32", data=B.data, elem_offset=row * 16 + thread)
        mine[0] = transposed[thread // 4, thread % 4]

    a = np.arange(48, dtype=np.int32).reshape(3, 16)
    np.testing.assert_array_equal(result(kernel, a), a.reshape(3, 4, 4).swapaxes(1, 2).reshape(3, 16))


@on_hopper
def test_each_thread_stores_to_a_block_of_its_own_and_arrives_there(target):
    @T.prim_func
    def kernel(B: T.Buffer((4, 4), "int32")):
        T.device_entry()
        rank = T.cta_id_in_cluster([4])
        warp, lane = T.warp_id([2]), T.lane_id([32])
        inbox = T.alloc_shared([4], "int32")
        full = T.alloc_shared([1], "uint64")
        if warp == 0 and T.ptx.elect_sync():
            T.ptx.mbarrier.init(full.ptr_to([0]), 4)
        T.ptx.fence.mbarrier_init()
        T.ptx.barrier.cluster.arrive(sem="relaxed")
        T.ptx.barrier.cluster.wait()
        if warp == 0:
            T.ptx.mbarrier.try_wait(full.ptr_to([0]), 0)
            if lane < 4:
                B[rank, lane] = inbox[lane]
        else:
            if lane < 4:
                there = T.reinterpret(SHARED_INT, T.ptx.map_shared_rank(inbox.ptr_to([0]), lane))
                T.decl_buffer([4], "int32", data=there, scope="shared")[rank] = 10 * lane + rank
            T.ptx.mbarrier.arrive(full.ptr_to([0]), cta_id=lane, pred=lane < 4)

    np.testing.assert_array_equal(result(kernel), np.add.outer(10 * np.arange(4), np.arange(4)))
