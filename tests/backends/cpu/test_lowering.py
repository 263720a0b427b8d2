"""The shape of the generated C: what makes it fast, and what makes it readable."""

import re

import numpy as np
import pytest

import tilery
import tilery.language as T


def source_of(program):
    """For 32-byte vectors, which every processor's compiler can build."""
    return tilery.compile(program, target="cpu -vector_bytes=32").kernel_source


def functions(source):
    return dict(re.findall(r"^(?:static )?void (\w+)\(.*?\{\n(.*?)^\}", source, re.M | re.S))


def matmul(size, dtype="float32"):
    @T.prim_func
    def main(A: T.Tensor((size, size), dtype), B: T.Tensor((size, size), dtype), C: T.Tensor((size, size))):
        with T.Kernel(T.ceildiv(size, 48), T.ceildiv(size, 48)) as (bx, by):
            a, b = T.alloc_shared((48, 48), dtype), T.alloc_shared((48, 48), dtype)
            acc = T.alloc_fragment((48, 48), T.float32)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(size, 48)):
                T.copy(A[by * 48, k * 48], a)
                T.copy(B[k * 48, bx * 48], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[by * 48, bx * 48])

    return main


def test_gemm_is_a_packed_micro_kernel_that_prefetches():
    helpers = functions(source_of(matmul(96, "float16")))
    assert any(body.count("float32x8 c") >= 12 for name, body in helpers.items() if "micro_kernel" in name)
    assert "tl_to_float32_float16x8" in helpers["tl_pack_B"]
    assert "__builtin_prefetch(&A[" in helpers["tl_gemm_acc"]


def test_only_edge_tiles_are_guarded():
    assert "masked" not in source_of(matmul(96))
    interior, edge = functions(source_of(matmul(100)))["tl_copy_acc_to_C"].split("} else {", 1)
    assert "masked" not in interior
    assert "masked" in edge


def test_no_helper_is_defined_and_left_unused():
    source = source_of(matmul(100, "bfloat16"))
    for name in re.findall(r"^static .*?(tl_\w+)\(", source, re.M):
        assert len(re.findall(rf"\b{name}\(", source)) > 1, name


def test_loops_over_one_tile_fuse_and_the_tile_disappears():
    @T.prim_func
    def main(X: T.Tensor((8, 64)), Y: T.Tensor((8, 64))):
        with T.Kernel(1):
            tile = T.alloc_fragment((8, 64), T.float32)
            T.copy(X, tile)
            for i, j in T.Parallel(8, 64):
                tile[i, j] = T.exp(tile[i, j])
            T.copy(tile, Y)

    source = source_of(main)
    assert len(functions(source)) == 2
    assert "block->scratch" not in source
    assert "tl_exp_float32x8(" in source


def test_code_that_no_thread_index_reaches_runs_once():
    @T.prim_func
    def main(X: T.Tensor((4,), "int32"), Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256):
            Y[0] = X[1] * X[2]

    assert "for (" not in functions(source_of(main))["main_"]


def test_accumulating_into_one_cell_in_parallel_is_refused():
    @T.prim_func
    def main(X: T.Tensor((64,)), Y: T.Tensor((1,))):
        with T.Kernel(1):
            for i in T.Parallel(64):
                Y[0] += X[i]

    with pytest.raises(tilery.CompileError, match=r"(?s)which is a race.*Y\[0\] \+= X\[i\].*T.reduce_sum"):
        tilery.compile(main, target="cpu")


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8"])
@pytest.mark.parametrize("shape", [(32, 48), (8, 20)])
def test_transposes_in_registers(target, rng, dtype, shape):
    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor(shape[::-1], dtype)):
        with T.Kernel(1):
            for i, j in T.Parallel(*shape):
                Y[j, i] = X[i, j]

    x = rng.integers(-100, 100, shape).astype(dtype)
    kernel = tilery.compile(main, out_idx=[1])
    np.testing.assert_array_equal(kernel(x), x.T)
    assert target == "interpreter" or "tl_shuffle(" in kernel.kernel_source or dtype == "float64"


@pytest.mark.parametrize("step", [2, 4, 8])
def test_strided_and_repeated_elements(target, rng, step):
    @T.prim_func
    def main(X: T.Tensor((64 * step,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                Y[i] = (
                    X[i * step + step - 1] * 1000 + X[i // step] * 100 + X[63 - i] * 10 + X[i * step + step]
                )

    x, i = rng.integers(0, 10, 64 * step, np.int32), np.arange(64)
    expected = (
        x[i * step + step - 1] * 1000 + x[i // step] * 100 + x[63 - i] * 10 + np.append(x, 0)[i * step + step]
    )
    np.testing.assert_array_equal(tilery.compile(main, out_idx=[1])(x), expected)


@pytest.mark.parametrize("use", ["copy", "through a tile", "epilogue", "also elsewhere"])
def test_products_past_a_ragged_edge_are_skipped_only_if_unseen(target, rng, use):
    @T.prim_func
    def main(A: T.Tensor((96, 8)), B: T.Tensor((8, 192)), C: T.Tensor((50, 99)), D: T.Tensor((96, 192))):
        with T.Kernel(2, 2) as (bx, by):
            a, b = T.alloc_shared((48, 8), T.float32), T.alloc_shared((8, 96), T.float32)
            acc, staged = T.alloc_fragment((48, 96), T.float32), T.alloc_shared((48, 96), T.float32)
            T.copy(A[by * 48, 0], a)
            T.copy(B[0, bx * 96], b)
            T.gemm(a, b, acc, clear_accum=True)
            if use == "through a tile":
                T.copy(acc, staged)
                T.copy(staged, C[by * 48, bx * 96])
            elif use == "epilogue":
                for i, j in T.Parallel(48, 96):
                    C[by * 48 + i, bx * 96 + j] = T.min(acc[i, j], 1000)
            else:
                T.copy(acc, C[by * 48, bx * 96])
            if use == "also elsewhere":
                T.copy(acc, D[by * 48, bx * 96])

    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((96, 8), (8, 192)))
    kernel = tilery.compile(main, out_idx=[2, 3])
    c, d = kernel(a, b)
    np.testing.assert_array_equal(c, (a @ b)[:50, :99])
    if use == "also elsewhere":
        np.testing.assert_array_equal(d, a @ b)
    elif target != "interpreter":
        assert "tile_stop" in kernel.kernel_source


@pytest.mark.parametrize("depths", [(20, 20), (20, 27), (27, 20)])
@pytest.mark.parametrize("overwrites", [False, True])
def test_terms_past_a_ragged_depth_are_skipped_only_if_both_operands_are_padding(target, depths, overwrites):
    @T.prim_func
    def main(A: T.Tensor((16, depths[0])), B: T.Tensor((16, depths[1])), C: T.Tensor((16, 16))):
        with T.Kernel(1):
            a, b = T.alloc_shared((16, 16), T.float32), T.alloc_shared((16, 16), T.float32)
            acc = T.alloc_fragment((16, 16), T.float32)
            T.clear(acc)
            for k in T.Pipelined(2):
                T.copy(A[0, k * 16], a)
                T.copy(B[0, k * 16], b)
                if overwrites:
                    a[1, 15] = 2
                    b[1, 15] = 3
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C)

    a, b = (np.ones((16, depth), np.float32) for depth in depths)
    a[0, -1] = b[0, -1] = np.inf  # which makes NaN of the other's padding
    padded = [np.pad(each, ((0, 0), (0, 32 - each.shape[1]))) for each in (a, b)]
    if overwrites:
        padded[0][1, 15::16], padded[1][1, 15::16] = 2, 3
    with np.errstate(invalid="ignore"):
        expected = (padded[0][:, None] * padded[1]).sum(-1)
    np.testing.assert_array_equal(tilery.compile(main, out_idx=[2])(a, b), expected)


def test_short_vector_loops_share_their_inner_loops_and_a_chosen_maximum_is_one_instruction(rng):
    @T.prim_func
    def main(X: T.Tensor((50, 32)), Y: T.Tensor((32,))):
        with T.Kernel(1, threads=1):
            for j in T.Parallel(32):
                top = T.alloc_var(T.float32, -1)
                for i in range(50):
                    top = T.if_then_else(X[i, j] > top, X[i, j], top)
                Y[j] = top

    kernel = tilery.compile(main, out_idx=[1], target="cpu -vector_bytes=32")
    assert len(re.findall(r"top\w* = tl_max_ordered_float32x8\(", kernel.kernel_source)) == 4
    x = rng.standard_normal((50, 32), np.float32)
    x[::7, ::3], x[:, 5] = np.nan, np.nan
    np.testing.assert_array_equal(kernel(x), np.fmax.reduce(x, initial=-1), strict=True)


def test_a_choice_between_the_compared_values_keeps_nan_and_the_sign_of_zero():
    @T.prim_func
    def main(A: T.Tensor((32,)), B: T.Tensor((32,)), Y: T.Tensor((4, 32))):
        with T.Kernel(1, threads=1):
            for j in T.Parallel(32):
                for row, is_first in enumerate([A[j] < B[j], A[j] > B[j], B[j] < A[j], B[j] > A[j]]):
                    Y[row, j] = T.if_then_else(is_first, A[j], B[j])

    a, b = (np.resize(each, 32) for each in np.meshgrid(*[np.float32([np.nan, -1, -0.0, 0, 2])] * 2))
    expected = np.where([a < b, a > b, b < a, b > a], a, b)
    y = tilery.compile(main, out_idx=[2], target="cpu")(a, b)
    np.testing.assert_array_equal(y.view(np.int32), expected.view(np.int32))
