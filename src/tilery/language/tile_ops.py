"""The tile operations that move data and multiply: `T.copy`, `T.fill`, `T.gemm` and `T.im2col`."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from tilery import ir
from tilery.ir import Region, Scope, build
from tilery.ir.storage import is_per_thread
from tilery.language import loops, promotion
from tilery.language.buffers import Array, Slice
from tilery.language.diagnostics import builtin, describe, here, mistake, unsupported
from tilery.language.functions import if_then_else
from tilery.language.regions import elements, paired, point_of, region_of, shape_text
from tilery.language.scalars import Scalar, as_int, converted, integer, operand, static_flag, static_int
from tilery.language.tracer import Kind, Tracer, current


class GemmWarpPolicy(IntEnum):
    """How the warps of a GPU divide a `T.gemm`. A hint."""

    Square = 0
    FullRow = 1
    FullCol = 2


def warp_policy(policy: object) -> ir.WarpPolicy:
    known = {
        GemmWarpPolicy.FullRow: ir.WarpPolicy.FULL_ROW,
        GemmWarpPolicy.FullCol: ir.WarpPolicy.FULL_COLUMN,
    }
    return next((kept for given, kept in known.items() if as_int(policy) == given), ir.WarpPolicy.SQUARE)


def is_within_one_iteration(tracer: Tracer, *regions: Region) -> bool:
    """Whether an operation that the threads would share stands in a T.Parallel loop, where they cannot."""
    return bool(tracer.innermost(Kind.PARALLEL)) and not any(is_per_thread(each.buffer) for each in regions)


def check_shareable(tracer: Tracer, what: str, *regions: Region) -> None:
    if is_within_one_iteration(tracer, *regions):
        raise mistake(
            f"{what} is shared among the threads, so it cannot be inside T.Parallel",
            "move it out of the loop, or make the loop T.serial",
        )


def on_chip(value: object, role: str) -> Region:
    region = region_of(value, role)
    if region.buffer.scope is Scope.GLOBAL:
        raise mistake(
            f"{role} must be on chip, but {region.buffer.name} is a global tensor",
            "use a tile from T.alloc_shared or T.alloc_fragment, and T.copy to or from it",
        )
    return region


@builtin
def copy(
    src: object,
    dst: object,
    *,
    coalesced_width: object = None,
    disable_tma: object = False,
    eviction_policy: object = None,
    prefer_instruction: object = None,
    loop_layout: object = None,
    annotations: object = None,
) -> None:
    """Copy a tile. An element such as `A[r, c]` is the origin of a tile of the other side's extents."""
    tracer = current("T.copy")
    if isinstance(src, Scalar) and isinstance(dst, Scalar):
        point_of(dst, "the destination of T.copy").store(src)
        return
    source, target = paired(tracer, "T.copy", src, dst)
    if not is_within_one_iteration(tracer, source, target):
        tracer.emit(ir.Copy(source, target, span=here()))
        return
    if source.buffer.data is target.buffer.data:
        check_shareable(tracer, "a T.copy within one buffer", source)
    for from_point, to_point in elements(tracer, source, target, is_shared=False):
        to_point.store(from_point.load())


@builtin
def fill(buffer: object, value: object, *, annotations: object = None) -> None:
    tracer = current("T.fill")
    region = region_of(buffer, "what is filled")
    if isinstance(buffer, Scalar) or is_within_one_iteration(tracer, region):
        filler = Scalar(converted(value, region.buffer.dtype, "the value of T.fill"))
        for (point,) in elements(tracer, region, is_shared=False):
            point.store(filler)
    else:
        tracer.emit(
            ir.Fill(region, converted(value, region.buffer.dtype, "the value of T.fill"), span=here())
        )


@builtin
def clear(buffer: object, *, annotations: object = None) -> None:
    current("T.clear")
    fill(buffer, 0)


def _matrix(value: object, letter: str, is_transposed: bool = False) -> tuple[Region, int, int]:
    """The region, with its rows and columns as the product sees them."""
    role = f"operand {letter} of T.gemm"
    region = on_chip(value, role)
    extents = [build.as_int(extent) for extent in region.extents]
    if isinstance(value, Scalar) or len(extents) < 2 or any(extent != 1 for extent in extents[:-2]):
        raise mistake(
            f"{role} must be a matrix, but is {describe(value)}",
            "pass a buffer with two axes, or a slice whose leading extents are 1, such as S[k, :, :]",
        )
    rows, columns = extents[-2:]
    if rows is None or columns is None:
        raise mistake(
            f"{role} has the run-time extents {shape_text(region)}",
            "slice a constant number of rows and columns, as in S[r:r + 16, :]",
        )
    return (region, columns, rows) if is_transposed else (region, rows, columns)


@builtin
def gemm(
    A: object,
    B: object,
    C: object,
    transpose_A: object = False,
    transpose_B: object = False,
    policy: object = GemmWarpPolicy.Square,
    clear_accum: object = False,
    k_pack: object = 1,
    mbar: object = None,
    *,
    wg_wait: object = 0,
    annotations: object = None,
) -> None:
    """`C += A @ B`, or `C = A @ B` when `clear_accum`."""
    if mbar is not None:
        raise unsupported("T.gemm with a barrier", "leave out mbar")
    _multiply(A, B, C, transpose_A, transpose_B, policy, clear_accum, is_async=False)


@builtin
def wgmma_gemm(
    A: object,
    B: object,
    C: object,
    transpose_A: object = False,
    transpose_B: object = False,
    policy: object = GemmWarpPolicy.Square,
    clear_accum: object = False,
    *,
    annotations: object = None,
) -> None:
    """Begin a `gemm`, whose result is there after `T.wait_wgmma`."""
    _multiply(A, B, C, transpose_A, transpose_B, policy, clear_accum, is_async=True)


def _multiply(
    A: object,
    B: object,
    C: object,
    transpose_A: object,
    transpose_B: object,
    policy: object,
    clear_accum: object,
    is_async: bool,
) -> None:
    tracer = current("T.gemm")
    flip_a, flip_b = static_flag(transpose_A, "transpose_A"), static_flag(transpose_B, "transpose_B")
    (a, m, a_depth), (b, b_depth, n), (c, *shape) = (
        _matrix(A, "A", flip_a),
        _matrix(B, "B", flip_b),
        _matrix(C, "C"),
    )
    names = [region.buffer.name for region in (a, b, c)]
    if a_depth != b_depth:
        raise mistake(
            f"T.gemm sums over K, but {names[0]} has K={a_depth} and {names[1]} has K={b_depth}",
            "allocate both tiles with the same K, or check transpose_A and transpose_B",
        )
    if shape != [m, n]:
        raise mistake(
            f"the product of {names[0]} and {names[1]} has shape {(m, n)}, but {names[2]} has {tuple(shape)}",
            f"allocate {names[2]} with shape {(m, n)}, or check transpose_A and transpose_B",
        )
    if c.buffer.dtype.kind == "bool" or c.buffer.dtype.is_float < (
        a.buffer.dtype.is_float or b.buffer.dtype.is_float
    ):
        raise mistake(
            f"T.gemm cannot accumulate {a.buffer.dtype} times {b.buffer.dtype} in {c.buffer.dtype}",
            f"allocate {names[2]} as float32 for float operands, or as int32 for integers",
        )
    check_shareable(tracer, "T.gemm", a, b, c)
    clears = promotion.truth(operand(False if clear_accum is None else clear_accum, "clear_accum"))
    tracer.emit(ir.Gemm(a, b, c, flip_a, flip_b, clears, warp_policy(policy), is_async, span=here()))


@builtin
def im2col(
    img: object,
    col: object,
    nhw_step: object,
    c_step: object,
    kernel: object,
    stride: object,
    dilation: object,
    pad: object,
    eviction_policy: object = None,
    annotations: object = None,
) -> None:
    """Fill the tile `col` with part of the patch matrix of the NHWC image `img`."""
    tracer = current("T.im2col")
    if not isinstance(img, Array) or len(img.shape) != 4 or img.buffer.scope is not Scope.GLOBAL:
        raise mistake(f"T.im2col needs an NHWC tensor, but got {describe(img)}", "pass a tensor with 4 axes")
    if not isinstance(col, Array | Slice) or len(col.shape) != 2:
        raise mistake(f"T.im2col fills a matrix, but got {describe(col)}", "pass a tile with 2 axes")
    size, step, spacing, padding = (
        static_int(value, name)
        for name, value in {"kernel": kernel, "stride": stride, "dilation": dilation, "pad": pad}.items()
    )
    if min(size, step, spacing) < 1:
        raise mistake("the kernel, stride and dilation of T.im2col must be positive", "pass 1 or more")
    sizes: list[Any] = list(img.shape)
    out_height, out_width = ((n + 2 * padding - spacing * (size - 1) - 1) // step + 1 for n in sizes[1:3])
    channels = sizes[3]
    first_row = Scalar(integer(nhw_step, "nhw_step")) * col.shape[0]
    first_column = Scalar(integer(c_step, "c_step")) * col.shape[1]
    for i, j in loops.Parallel(*col.shape).trace(tracer, ["i", "j"]):
        row = Scalar(tracer.bind("row", (first_row + i).expr))
        column = Scalar(tracer.bind("column", (first_column + j).expr))
        h = row // out_width % out_height * step + column // (size * channels) * spacing - padding
        w = row % out_width * step + column // channels % size * spacing - padding
        value = img[row // (out_height * out_width), h, w, column % channels]
        # A column past the last tap would otherwise find a real pixel.
        if not tracer.facts.is_at_most((column + 1).expr, integer(size * size * channels, "a size")):
            value = if_then_else(column < size * size * channels, value, img.dtype(0))
        col[i, j] = value
