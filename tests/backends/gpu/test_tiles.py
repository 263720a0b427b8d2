"""What `lower_tiles` makes of each kind of program: the right values, and by the way that it promises."""

from dataclasses import replace

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.gpu_lowering import MODEL, calls
from support.lowered_tiles import MODELS, interpreted, per_thread
from tilery.ir import Allocate, If, Scope
from tilery.ir.storage import static_bytes
from tilery.ir.traversal import walk
from tilery.passes.remarks import collect_remarks


def agrees(func, *shapes, model=MODEL):
    """Check the lowered function against the original, and give it with its remarks."""
    rng = np.random.default_rng(0)
    pairs = zip(func.params, shapes, strict=True)
    expected = [rng.integers(-4, 5, shape).astype(param.dtype.numpy) for param, shape in pairs]
    found = [array.copy() for array in expected]
    tilery.compile(func, target="interpreter")(*expected)
    interpreted(func, model)(*found)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    with collect_remarks() as remarks:
        return per_thread(func, model), remarks


def shared_tiles(func):
    tiles = (node.buffer for node in walk(func) if isinstance(node, Allocate))
    return {tile.name: static_bytes(tile) for tile in tiles if tile.scope is Scope.SHARED}


def move_sizes(func):
    return {call.args[2].value for call in calls(func, "move")}


def scaling(rows, columns, dtype="float16"):
    @T.prim_func
    def kernel(A: T.Tensor((rows, columns), dtype), B: T.Tensor((rows, columns), dtype)):
        with T.Kernel(T.ceildiv(rows, 16), T.ceildiv(columns, 64)) as (by, bx):
            for i, j in T.Parallel(16, 64):
                B[by * 16 + i, bx * 64 + j] = A[by * 16 + i, bx * 64 + j] * 2

    return kernel


@pytest.mark.parametrize("columns, sizes", [(128, {16}), (72, {16}), (100, {8}), (70, {4}), (67, set())])
def test_moves_are_as_wide_as_the_rows_are_aligned(columns, sizes):
    lowered, _ = agrees(scaling(20, columns), (20, columns), (20, columns))
    assert move_sizes(lowered) == sizes


def test_tiles_that_divide_the_tensor_need_no_guard():
    assert not any(isinstance(node, If) for node in walk(per_thread(scaling(32, 128))))


@pytest.mark.parametrize("columns", [72, 67])
def test_the_alignment_of_a_dynamic_shape_is_tested_at_run_time(columns):
    lowered, _ = agrees(scaling(*T.dynamic("m, n")), (20, columns), (20, columns))
    assert move_sizes(lowered) == {16}


def test_an_unaligned_argument_goes_element_by_element():
    lowered = per_thread(scaling(32, 128), replace(MODEL, unaligned=frozenset({0})))
    assert not calls(lowered, "move")


def test_a_store_that_depends_on_data_keeps_neighbours_on_neighbouring_threads():
    @T.prim_func
    def kernel(A: T.Tensor((1024,), T.float32), B: T.Tensor((1024,), T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                if A[i] > 0:
                    B[i] = A[i]

    assert not calls(agrees(kernel, 1024, 1024)[0], "move")


def test_only_memory_that_nothing_writes_is_loaded_ahead_of_its_condition():
    @T.prim_func
    def kernel(
        A: T.Tensor((1024,), T.float32), B: T.Tensor((1024,), T.float32), C: T.Tensor((1024,), T.float32)
    ):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                C[i] = T.if_then_else(i % 3 == 0, A[i], B[i])
            B[0] = 1

    moves = calls(agrees(kernel, 1024, 1024, 1024)[0], "move")
    assert [call.args[1].buffer.name for call in moves] == ["A", "C_part"]


def test_packed_pairs_and_vectorized_loops_move_at_once():
    @T.prim_func
    def kernel(P: T.Tensor((512,), T.uint8), A: T.Tensor((1024,), T.float16), B: T.Tensor((512,), T.int32)):
        with T.Kernel(1):
            for j in T.Parallel(1024):
                A[j] = (P[j // 2] >> (j % 2 * 4)) & 15
            for k in T.vectorized(4):
                B[T.get_thread_binding() * 4 + k] = k

    lowered, _ = agrees(kernel, 512, 1024, 512)
    assert [call.args[2].value for call in calls(lowered, "move")] == [4, 16, 16]


def softmax_like(rows, columns, threads):
    @T.prim_func
    def kernel(A: T.Tensor((rows, columns), T.float32), Bias: T.Tensor((columns,), T.float32)):
        with T.Kernel(1, threads=threads):
            x = T.alloc_fragment((rows, columns), T.float32)
            bias = T.alloc_fragment((columns,), T.float32)
            peak = T.alloc_fragment((rows,), T.float32)
            T.copy(Bias, bias)
            T.copy(A, x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(rows, columns):
                x[i, j] += bias[j] - peak[i]
            T.cumsum(x, dim=1, reverse=True)
            T.copy(x, A)

    return kernel


@pytest.mark.parametrize("shape, threads", [((8, 256), 128), ((48, 80), 96), ((5, 37), (8, 4, 2))])
def test_broadcasts_and_folds_along_rows_stay_in_registers(shape, threads):
    lowered, remarks = agrees(softmax_like(*shape, threads), shape, shape[1])
    assert not shared_tiles(lowered) and not remarks and calls(lowered, "shfl_xor")


@pytest.mark.parametrize("model", MODELS)
def test_a_row_may_span_the_block(model):
    lowered, remarks = agrees(softmax_like(1, 1000, 256), (1, 1000), 1000, model=MODELS[model])
    assert shared_tiles(lowered) and not remarks


def test_row_statistics_stay_in_registers_between_two_products():
    @T.prim_func
    def kernel(A: T.Tensor((32, 48), T.float32)):
        with T.Kernel(1):
            a = T.alloc_shared((32, 48), T.float32)
            scores = T.alloc_fragment((32, 32), T.float32)
            out = T.alloc_fragment((32, 48), T.float32)
            peak = T.alloc_fragment((32,), T.float32)
            T.copy(A, a)
            T.gemm(a, a, scores, transpose_B=True, clear_accum=True)
            T.reduce_max(scores, peak, dim=1)
            for i, j in T.Parallel(32, 48):
                out[i, j] = peak[i]
            T.gemm(scores, a, out)
            T.copy(out, A)

    lowered, remarks = agrees(kernel, (32, 48))
    assert set(shared_tiles(lowered)) == {"a", "scores_shared"} and not remarks


def test_a_large_tile_changes_its_layout_in_pieces():
    @T.prim_func
    def kernel(A: T.Tensor((128, 128), T.float32)):
        with T.Kernel(1, threads=256):
            x = T.alloc_fragment((128, 128), T.float32)
            y = T.alloc_fragment((128, 128), T.float32)
            T.copy(A, x)
            T.copy(x, y)
            for i, j in T.Parallel(128, 128):
                y[i, j] += x[j, i]
            x[3, 5] = y[100, 7]
            T.copy(y, A)
            T.copy(x[3, :], A[0, :])

    lowered, remarks = agrees(kernel, (128, 128))
    assert max(shared_tiles(lowered).values()) < 14 * 1024
    assert "x passes through shared memory" in remarks[0]


@pytest.mark.parametrize("transpose", [False, True])
def test_large_fragments_are_multiplied_in_pieces(transpose):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            x = T.alloc_fragment((64, 64), T.float32)
            T.copy(A, x)
            T.gemm(x, x, x, transpose, transpose)
            T.copy(x, A)

    lowered, _ = agrees(kernel, (64, 64), model=replace(MODEL, max_shared_bytes=16384))
    assert max(shared_tiles(lowered).values()) < 6 * 1024


def test_replicas_have_an_effect_once(capsys):
    @T.prim_func
    def kernel(A: T.Tensor((4, 64), T.int32), B: T.Tensor((3, 4), T.int32)):
        with T.Kernel(1):
            x = T.alloc_fragment((4, 64), T.int32)
            total = T.alloc_fragment((4,), T.int32)
            T.copy(A, x)
            T.reduce_sum(x, total, dim=1)
            for i in T.Parallel(4):
                B[0, i] += total[i]
                total[i] += 1
                T.atomic_add(B[1, i], total[i])
                T.print(total[i])
            for i in T.Parallel(4):
                total[i] = T.atomic_add(B[2, i], total[i], return_prev=True)
            for i, j in T.Parallel(4, 64):
                A[i, j] = x[i, j] + total[i]

    agrees(kernel, (4, 64), (3, 4))
    lines = [line.rpartition("[")[2] for line in capsys.readouterr().out.splitlines()]
    assert len(lines) == 8 and sorted(lines[:4]) == sorted(lines[4:])


def test_a_fragment_of_one_role_is_in_that_roles_registers():
    @T.prim_func
    def kernel(A: T.Tensor((8, 64), T.float32), B: T.Tensor((8,), T.float32)):
        with T.Kernel(1, threads=192):
            x = T.alloc_fragment((8, 64), T.float32)
            total = T.alloc_fragment((8,), T.float32)
            T.fill(total, 1)
            if T.get_thread_binding() >= 64:
                steps = T.alloc_var(T.int32, init=2)
                while steps > 0:
                    T.copy(A, x)
                    T.reduce_sum(x, total, dim=1, clear=False)
                    steps -= 1
            T.copy(total, B)

    lowered, _ = agrees(kernel, (8, 64), 8)
    assert not shared_tiles(lowered)


def test_threads_that_data_selects_share_the_work():
    @T.prim_func
    def kernel(A: T.Tensor((48,), T.int32), B: T.Tensor((2, 100), T.int32)):
        with T.Kernel(1, threads=48):
            x = T.alloc_fragment((100,), T.int32)
            T.fill(x, 3)
            if A[T.get_thread_binding()] > 0:
                T.atomic_add(B[0, :], x)
                for i in T.Parallel(100):
                    B[1, i] = T.get_thread_binding()

    _, remarks = agrees(kernel, 48, (2, 100))
    assert "x is kept in shared memory" in remarks[0] and "count themselves" in remarks[1]
