"""Turns the operands of a tile operation (buffers, slices and points) into regions that pair up."""

from __future__ import annotations

from collections.abc import Iterator

from tilery import ir
from tilery.ir import Expr, Region, Scope, build
from tilery.language import loops, promotion
from tilery.language.buffers import Array, Point, Slice
from tilery.language.diagnostics import describe, here, mistake
from tilery.language.scalars import Scalar, plain
from tilery.language.tracer import Tracer

_ONE = promotion.typed(1)
_LOCALITY = {Scope.GLOBAL: 0, Scope.SHARED: 1, Scope.FRAGMENT: 2, Scope.LOCAL: 2, Scope.VAR: 2}


def region_of(value: object, role: str) -> Region:
    """A buffer or a slice, or one element as a region of its own."""
    if isinstance(value, Array):
        return build.whole(value.buffer)
    if isinstance(value, Slice):
        return value.region()
    point = point_of(value, role)
    return Region(point.buffer, point.index_exprs(), (_ONE,) * len(point.indices), span=here())


def point_of(value: object, role: str) -> Point:
    if isinstance(value, Scalar) and value.origin is not None:
        return value.origin
    raise mistake(
        f"{role} must be a buffer, a slice of one or an element, but is {describe(value)}",
        "pass an array as a parameter annotated with T.Tensor"
        if hasattr(value, "__dlpack__")
        else "pass a buffer `A`, a slice `A[r:r + 64, :]`, or the tile's first element `A[r, c]`",
    )


def shape_text(region: Region) -> str:
    return str(tuple(map(plain, region.extents)))


def paired(tracer: Tracer, what: str, src: object, dst: object) -> tuple[Region, Region]:
    """The source and the destination of a copy, with equal extents. At most one is a point."""
    source, target = region_of(src, f"the source of {what}"), region_of(dst, f"the destination of {what}")
    if isinstance(src, Scalar):
        source = _tile_at(what, source, target)
    elif isinstance(dst, Scalar):
        target = _tile_at(what, target, source)
    mismatch = (
        f"{what} cannot pair {source.buffer.name} {shape_text(source)} "
        f"with {target.buffer.name} {shape_text(target)}"
    )
    if isinstance(src, Array) and isinstance(dst, Array):
        shapes = source.extents, target.extents
        if len(shapes[0]) != len(shapes[1]) or not all(map(tracer.facts.are_equal, *shapes)):
            raise mistake(
                f"{mismatch}: two whole buffers must have equal shapes",
                "slice the larger one, or give the tile's first element, as in A[r, c]",
            )
    if len(source.axes) != len(target.axes):
        raise mistake(
            f"{mismatch}: apart from axes of extent 1, they must have as many axes",
            "a copy neither broadcasts nor reshapes: use a T.Parallel loop, or T.reshape",
        )
    source_extents, target_extents = list(source.extents), list(target.extents)
    for from_axis, to_axis in zip(source.axes, target.axes, strict=True):
        offered, wanted = source.extents[from_axis], target.extents[to_axis]
        extent = _common_extent(tracer, source, offered, target, wanted, mismatch)
        # Only what the user sliced may leave an on-chip buffer, and a later pass reports that.
        for value, region, axis in ((src, source, from_axis), (dst, target, to_axis)):
            is_implied = isinstance(value, Scalar) or not tracer.facts.is_at_most(
                extent, region.extents[axis]
            )
            if is_implied and region.buffer.scope is not Scope.GLOBAL:
                extent = _clipped(tracer, extent, region, axis, isinstance(value, Scalar))
        source_extents[from_axis] = target_extents[to_axis] = extent
    return (
        Region(source.buffer, source.starts, tuple(source_extents), span=here()),
        Region(target.buffer, target.starts, tuple(target_extents), span=here()),
    )


def _tile_at(what: str, origin: Region, other: Region) -> Region:
    rank, extents = len(origin.starts), other.extents
    if any(axis < len(extents) - rank for axis in other.axes):
        raise mistake(
            f"{what} cannot place a tile of shape {shape_text(other)} at an element of {origin.buffer.name}, "
            f"which has only {rank} {'axis' if rank == 1 else 'axes'}",
            "slice both sides, so that their extents pair up",
        )
    padded = (_ONE,) * rank + extents
    return Region(origin.buffer, origin.starts, padded[len(padded) - rank :])


def _common_extent(
    tracer: Tracer, source: Region, offered: Expr, target: Region, wanted: Expr, mismatch: str
) -> Expr:
    if tracer.facts.are_equal(offered, wanted):
        return wanted if isinstance(wanted, ir.Const) and not isinstance(offered, ir.Const) else offered
    if target.buffer.scope is Scope.GLOBAL:
        return _smaller(tracer, offered, wanted)
    if _LOCALITY[source.buffer.scope] >= _LOCALITY[target.buffer.scope]:
        return offered
    if tracer.facts.difference(offered, wanted)[0] > 0:
        raise mistake(
            f"{mismatch}: the source does not fit in the destination",
            "make the extents equal, in the same order: a copy does not transpose",
        )
    return wanted


def _smaller(tracer: Tracer, a: Expr, b: Expr) -> Expr:
    if tracer.facts.is_at_most(a, b):
        return a
    return b if tracer.facts.is_at_most(b, a) else promotion.operate("min", a, b)


def _clipped(tracer: Tracer, extent: Expr, region: Region, axis: int, is_point: bool) -> Expr:
    start, size = region.starts[axis], region.buffer.shape[axis]
    room = size if build.as_int(start) == 0 else promotion.signed_difference(size, start)
    if is_point and tracer.facts.bounds(room)[1] <= 0:
        return extent  # The origin itself is outside, which is a fault and not an empty copy.
    return _smaller(tracer, extent, room)


def elements(tracer: Tracer, *regions: Region, is_shared: bool) -> Iterator[list[Point]]:
    """Trace a loop over paired regions, which the threads share or else each run in full."""
    first = regions[0]
    starts = [list(map(Scalar, region.starts)) for region in regions]
    extents = [loops.index_bound(Scalar(first.extents[axis]), "an extent") for axis in first.axes]
    if is_shared:
        extents = extents or [Scalar(_ONE)]  # One thread handles a single element.
    loop = (loops.ParallelLoop if is_shared else loops.Grid)("a tile operation", extents)
    for offsets in loop.trace(tracer, [f"i{axis}" for axis in range(len(extents))]):
        points = []
        for region, indices in zip(regions, starts, strict=True):
            for axis, offset in zip(region.axes, offsets, strict=False):
                indices[axis] = offset if indices[axis].constant == 0 else indices[axis] + offset
            points.append(Point(region.buffer, tuple(indices)))
        yield points
