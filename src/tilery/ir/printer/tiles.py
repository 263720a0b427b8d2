"""Regions and tile operations as Python text."""

from __future__ import annotations

from collections.abc import Sequence

from tilery import dtypes
from tilery.ir import build
from tilery.ir.nodes import (
    Const,
    Copy,
    CopyMode,
    Expr,
    Fill,
    Gemm,
    Reduce,
    Region,
    Scan,
    Scope,
    TileOp,
    WarpPolicy,
)
from tilery.ir.printer.expressions import ExpressionPrinter
from tilery.ir.printer.writer import call_text, quoted
from tilery.ir.storage import is_per_thread

# The operators of `T.atomic_*`.
ATOMICS = ("add", "max", "min")

_ZERO, _ONE = Const(0, dtypes.int32), Const(1, dtypes.int32)
_REDUCTIONS = {
    ("add", False): "sum",
    ("add", True): "abssum",
    ("max", False): "max",
    ("max", True): "absmax",
    ("min", False): "min",
    ("bit_and", False): "bitand",
    ("bit_or", False): "bitor",
    ("bit_xor", False): "bitxor",
}
_POLICIES = {
    WarpPolicy.FULL_ROW: "T.GemmWarpPolicy.FullRow",
    WarpPolicy.FULL_COLUMN: "T.GemmWarpPolicy.FullCol",
}
_SCANS = {"add": "T.cumsum", "max": "T.cummax"}


def tile_operation(printer: ExpressionPrinter, node: TileOp) -> str:
    match node:
        case Copy():
            return _copy(printer, node)
        case Fill(dst, value) if value.dtype != dst.buffer.dtype:
            return call_text("T.ir.fill", _region(printer, dst), printer.expr(value))
        case Fill(dst, value) if value == build.const(0, value.dtype):
            return call_text("T.clear", _region(printer, dst))
        case Fill(dst, value):
            return call_text("T.fill", _region(printer, dst), printer.converted(value))
        case Gemm():
            return _gemm(printer, node)
        case Reduce():
            return _reduce(printer, node)
        case Scan():
            return _scan(printer, node)


def _is_whole(region: Region) -> bool:
    return region == build.whole(region.buffer)


def _region(printer: ExpressionPrinter, region: Region, may_be_whole: bool = True) -> str:
    name = printer.names[region.buffer]
    if may_be_whole and _is_whole(region):
        return name
    axes = list(zip(region.starts, region.extents, region.buffer.shape, strict=True))
    if not axes or not all(_is_sliceable(start, extent) for start, extent, _ in axes):
        return call_text("T.ir.region", name, printer.sizes(region.starts), printer.sizes(region.extents))
    # Plain indices alone would name an element.
    forced = len(axes) - 1 if all(extent == _ONE for extent in region.extents) else None
    entries = [
        printer.index(start) if extent == _ONE and axis != forced else _slice(printer, start, extent, size)
        for axis, (start, extent, size) in enumerate(axes)
    ]
    return f"{name}[{', '.join(entries)}]"


def _is_sliceable(start: Expr, extent: Expr) -> bool:
    """Whether the front end would find `extent` again as the distance to the slice's stop."""
    first, count = build.as_int(start), build.as_int(extent)
    if first == 0:
        return True
    if (
        count is None
        or count < 0
        or extent.dtype != dtypes.int32
        or start.dtype not in (dtypes.int32, dtypes.int64)
    ):
        return False
    return first is None or 0 <= first <= dtypes.int32.max_value - count


def _slice(printer: ExpressionPrinter, start: Expr, extent: Expr, size: Expr) -> str:
    first = build.as_int(start)
    if first == 0:
        return ":" if start == _ZERO and extent == size else f"{printer.index(start)}:{printer.index(extent)}"
    (count,) = build.static_ints([extent])
    if first is not None:
        return f"{printer.index(start)}:{first + count}"
    return f"{printer.index(start)} : {printer.sum(start, count)}"


def _pairs_exactly(src: Region, axes: Sequence[int], dst: Region) -> bool:
    return [src.extents[axis] for axis in axes] == [dst.extents[axis] for axis in dst.axes]


def _copy(printer: ExpressionPrinter, node: Copy) -> str:
    src = _region(printer, node.src)
    if not node.is_plain:
        return call_text(
            "T.ir.copy",
            src,
            _region(printer, node.dst),
            atomic=node.atomic and quoted(node.atomic),
            mode=None if node.mode is CopyMode.SYNC else quoted(node.mode),
            barrier=node.barrier and printer.expr(node.barrier),
            multicast=bin(node.multicast) if node.multicast else None,
            dst_block=node.dst_block and printer.expr(node.dst_block),
        )
    if not _pairs_exactly(node.src, node.src.axes, node.dst) or node.atomic not in (None, *ATOMICS):
        return call_text(
            "T.ir.copy", src, _region(printer, node.dst), atomic=node.atomic and quoted(node.atomic)
        )
    # Two whole buffers must have equal shapes.
    dst = _region(printer, node.dst, not _is_whole(node.src) or node.src.extents == node.dst.extents)
    return (
        call_text("T.copy", src, dst)
        if node.atomic is None
        else call_text(f"T.atomic_{node.atomic}", dst, src)
    )


def _gemm(printer: ExpressionPrinter, node: Gemm) -> str:
    a, b, c = regions = node.a, node.b, node.c
    narrows = (a.buffer.dtype.is_float or b.buffer.dtype.is_float) and not c.buffer.dtype.is_float
    is_explicit = narrows or node.allows_tf32 or any(each.buffer.scope is Scope.GLOBAL for each in regions)
    return call_text(
        "T.ir.gemm" if is_explicit else "T.wgmma_gemm" if node.is_async else "T.gemm",
        *[_region(printer, each) for each in regions],
        transpose_A=node.transpose_a or None,
        transpose_B=node.transpose_b or None,
        policy=_POLICIES.get(node.policy),
        clear_accum=None if node.clear == build.FALSE else printer.expr(node.clear),
        is_async=(is_explicit and node.is_async) or None,
        allows_tf32=node.allows_tf32 or None,
    )


def _is_ordinary_fold(node: Reduce | Scan, axes: Sequence[int]) -> bool:
    src, dst = node.src.buffer, node.dst.buffer
    return (
        Scope.GLOBAL not in (src.scope, dst.scope)
        and is_per_thread(src) == is_per_thread(dst)
        and not (node.op.startswith("bit_") and src.dtype.is_float)
        and _pairs_exactly(node.src, axes, node.dst)
    )


def _reduce(printer: ExpressionPrinter, node: Reduce) -> str:
    regions = _region(printer, node.src), _region(printer, node.dst)
    options = {"dim": node.axis, "clear": None if node.clear else False}
    propagates = node.op.endswith("_nan")
    kind = _REDUCTIONS.get((node.op.removesuffix("_nan"), node.absolute))
    if (
        kind is not None
        and (node.clear or kind != "abssum")
        and (node.dst.buffer.dtype.is_float or not propagates)
        and _is_ordinary_fold(node, [axis for axis in node.src.axes if axis != node.axis])
    ):
        return call_text(f"T.reduce_{kind}", *regions, **options, nan_propagate=propagates or None)
    return call_text("T.ir.reduce", quoted(node.op), *regions, **options, absolute=node.absolute or None)


def _scan(printer: ExpressionPrinter, node: Scan) -> str:
    regions = _region(printer, node.src), _region(printer, node.dst)
    options = {"dim": node.axis, "reverse": node.reverse or None}
    if node.op in _SCANS and _is_ordinary_fold(node, node.src.axes):
        return call_text(_SCANS[node.op], *regions[: 1 if node.src == node.dst else 2], **options)
    return call_text("T.ir.scan", quoted(node.op), *regions, **options)
