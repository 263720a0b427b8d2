"""An ordinary pipelined product gets a producer warp where it can, and cp.async with a remark elsewhere."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small


def matmul(m, n, k, threads=128, stages=3, block=(64, 64, 32), stages_output=False):
    rows, columns, depth = block

    @T.prim_func
    def main(A: T.Tensor((m, k), T.float16), B: T.Tensor((k, n), T.float16), C: T.Tensor((m, n), T.float32)):
        with T.Kernel(T.ceildiv(n, columns), T.ceildiv(m, rows), threads=threads) as (bx, by):
            a = T.alloc_shared((rows, depth), T.float16)
            b = T.alloc_shared((depth, columns), T.float16)
            acc = T.alloc_fragment((rows, columns), T.float32)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=stages):
                T.copy(A[by * rows, step * depth], a)
                T.copy(B[step * depth, bx * columns], b)
                T.gemm(a, b, acc)
            if stages_output:
                c = T.alloc_shared((rows, columns), T.float32)
                T.copy(acc, c)
            T.copy(c if stages_output else acc, C[by * rows, bx * columns])

    return main


def check(rng, kernel, m, n, k):
    a, b = small(rng, (m, k), "float16"), small(rng, (k, n), "float16")
    assert_same(kernel(a, b), a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize("threads, stages, added", [(128, 1, 32), (128, 2, 32), (256, 4, 128)])
def test_the_producer_is_added_to_the_block(rng, threads, stages, added):
    kernel = tilery.compile(matmul(100, 72, 200, threads, stages, (128, 64, 32)), out_idx=[2])
    check(rng, kernel, 100, 72, 200)
    assert kernel.definition.block_dim == (threads + added, 1, 1)
    assert [each.name for each in kernel.definition.tensor_maps] == ["A_map", "B_map"]
    assert not kernel.remarks and not kernel.last_report.bank_conflicts


def test_dynamic_rows_keep_tma_and_may_be_none(rng):
    kernel = tilery.compile(matmul(T.dynamic("m"), 64, 96), out_idx=[2])
    for m in (70, 0):
        check(rng, kernel, m, 64, 96)
    assert kernel.definition.tensor_maps


@pytest.mark.parametrize("k", [70, T.dynamic("k")], ids=["odd", "dynamic"])
def test_rows_that_tma_cannot_take_use_cp_async(rng, k):
    kernel = tilery.compile(matmul(64, 64, k), out_idx=[2])
    check(rng, kernel, 64, 64, 70)
    assert any("uses cp.async, not TMA" in each and "rows of A" in each for each in kernel.remarks)
    assert not kernel.definition.tensor_maps and kernel.definition.block_dim == (128, 1, 1)


def test_the_epilogue_reuses_the_stages(rng):
    kernel = tilery.compile(matmul(64, 64, 128, stages_output=True), out_idx=[2])
    check(rng, kernel, 64, 64, 128)
    assert kernel.resources.shared_bytes < 3 * 8192 + 1024


def test_later_architectures_take_mma_sync():
    ptx = tilery.compile(matmul(64, 64, 128), target="cuda -arch=sm_120a").get_ptx()
    assert "mma.sync" in ptx and "wgmma" not in ptx


@pytest.mark.parametrize("stages", [2, 3])
def test_a_persistent_block_goes_on_round_the_stages(rng, stages):
    @tilery.jit
    def ragged(
        A: T.Tensor((5, 64, 128), T.float16), B: T.Tensor((128, 16), T.float16), Steps: T.Tensor(5, T.int32)
    ):
        C = T.empty((5, 64, 16), T.float32)
        with T.Kernel(2, threads=128) as block:
            a = T.alloc_shared((64, 32), T.float16)
            b = T.alloc_shared((32, 16), T.float16)
            acc = T.alloc_fragment((64, 16), T.float32)
            for (item,) in T.Persistent([5], 2, block):
                T.clear(acc)
                for k in T.Pipelined(Steps[item], num_stages=stages):
                    T.copy(A[item, 0, k * 32], a)
                    T.copy(B[k * 32, 0], b)
                    T.gemm(a, b, acc)
                T.copy(acc, C[item, :, :])
        return C

    a, b = small(rng, (5, 64, 128), "float16"), small(rng, (128, 16), "float16")
    steps = np.array([4, 1, 0, 4, 3], np.int32)
    expected = [
        a[n, :, : 32 * k].astype(np.float32) @ b[: 32 * k].astype(np.float32) for n, k in enumerate(steps)
    ]
    assert_same(ragged(a, b, steps), np.stack(expected))
    assert ragged.compile(a, b, steps).definition.tensor_maps


@pytest.mark.parametrize("counts_steps", [False, True])
def test_the_producer_follows_variables_unless_the_pipelined_loop_assigns_them(rng, counts_steps):
    @T.prim_func
    def chain(
        A: T.Tensor((5, 64, 32), T.float16), Next: T.Tensor(5, T.int32), C: T.Tensor((64, 64), T.float32)
    ):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((64, 16), T.float16), T.alloc_fragment((64, 64), T.float32)
            item, steps = T.alloc_var(T.int32, init=3), T.alloc_var(T.int32)
            T.clear(acc)
            while steps < 6:
                for k in T.Pipelined(2, num_stages=3):
                    T.copy(A[item, 0, k * 16], a)
                    T.gemm(a, a, acc, transpose_B=True)
                    if counts_steps:
                        steps += 1
                if not counts_steps:
                    steps += 2
                item = Next[item]
            T.copy(acc, C)

    kernel, a = tilery.compile(chain, out_idx=[2]), small(rng, (5, 64, 32), "float16")
    visited = a[[3, 0, 4]].astype(np.float32)
    assert_same(kernel(a, np.int32([4, 1, 1, 0, 2])), np.einsum("sik,sjk->ij", visited, visited))
    assert bool(kernel.definition.tensor_maps) != counts_steps


def test_an_axis_of_one_element_may_have_any_stride(rng):
    kernel = tilery.compile(matmul(1, 64, 64), out_idx=[2])
    a, b = small(rng, (64,), "float16")[None], small(rng, (64, 64), "float16")
    assert kernel.definition.tensor_maps and a.strides[0] == 0
    assert_same(kernel(a, b), a.astype(np.float32) @ b.astype(np.float32))


def test_checks_beside_wgmma_do_not_serialise_it_and_still_say_what_failed():
    @T.prim_func
    def main(A: T.Tensor((256, 64), T.float16), n: T.int32, C: T.Tensor((64, 2), T.float32)):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), T.float16)
            peaks = T.alloc_shared((64, 2), T.float32)
            acc, peak = T.alloc_fragment((64, 64), T.float32), T.alloc_fragment((64,), T.float32)
            assert n > 0, "no steps"
            T.clear(acc)
            for step in T.Pipelined(n, num_stages=2):
                T.copy(A[64 * step, 0], a)
                T.gemm(a, a, acc)
                T.reduce_max(acc, peak)
                T.copy(peak, peaks[:, step])
            T.copy(peaks, C)

    kernel, a = tilery.compile(main, out_idx=[2]), np.ones((256, 64), np.float16)
    assert not kernel.remarks and (kernel(a, 2) == [64, 128]).all()
    for n, message, line in [(0, "no steps", "assert n"), (3, "out of range for peaks", "T.copy(peak,")]:
        with pytest.raises(tilery.ptxsim.SimulationError, match=message) as caught:
            kernel(a, n)
        assert caught.value.source_text.startswith(line)
