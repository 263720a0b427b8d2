"""Fetch the next tiles of a loop into the cache, a few lines before each micro-kernel."""

from __future__ import annotations

import math

from tilery.backends.cpu import vectors
from tilery.ir import Body, Copy, Expr, For, Gemm, If, Region, Scope, build
from tilery.ir.effects import memory_read
from tilery.ir.traversal import defined_vars, free_vars, substitute
from tilery.passes.tile_loops import element_at


def upcoming_regions(loop: For) -> dict[int, list[Region]]:
    """For the position of each `Gemm` in the loop's body, what is copied between it and the next."""
    inner = {var for node in loop.body for var in defined_vars(node)}
    gemms = [position for position, node in enumerate(loop.body) if isinstance(node, Gemm)]
    upcoming: dict[int, list[Region]] = {position: [] for position in gemms}
    for position, node in enumerate(loop.body):
        if gemms and isinstance(node, Copy) and _is_predictable(node.src):
            used = free_vars(node.src)
            if loop.var in used and inner.isdisjoint(used):
                if earlier := [gemm for gemm in gemms if gemm < position]:
                    upcoming[earlier[-1]].append(node.src)
                else:
                    upcoming[gemms[-1]].append(
                        substitute(node.src, {loop.var: build.call("add", loop.var, 1)})
                    )
    return upcoming


def _is_predictable(region: Region) -> bool:
    strides = region.buffer.strides
    return (
        region.buffer.scope is Scope.GLOBAL
        and region.axes[-1:] == (len(region.extents) - 1,)
        and (strides is None or build.as_int(strides[-1]) == 1)
        and all((build.as_int(extent) or 0) > 0 for extent in region.extents)
        and not memory_read(region.starts)
    )


def prefetch_share(region: Region, step: Expr, steps: int) -> Body:
    """The part of `region` that falls to `step`, of `steps`: some whole rows, or a piece of one."""
    *outer, length = (extent for extent in build.static_ints(region.extents) if extent != 1)
    per_line = vectors.CACHE_LINE_BYTES // region.buffer.dtype.bytes
    # One line more than the row needs, since it may start anywhere in the first.
    lines_per_row, rows = -(-length // per_line) + 1, math.prod(outer)
    lines = -(-lines_per_row // max(steps // rows, 1))
    pieces, height = -(-lines_per_row // lines), -(-rows // steps)
    each, line = build.var("row"), build.var("line")
    number = build.call("add", build.call("mul", build.call("floordiv", step, pieces), height), each)
    place = build.call("add", build.call("mul", build.call("floormod", step, pieces), lines), line)
    offsets, row = [build.call("mul", place, per_line)], number
    for extent in reversed(outer[1:]):
        offsets.insert(0, build.call("floormod", row, extent))
        row = build.call("floordiv", row, extent)
    offsets[:0] = [row] * bool(outer)
    fetch = vectors.prefetch(region.buffer, element_at(region, region.axes, offsets))
    along = For(line, build.index(0), build.index(lines), (fetch,))
    return (For(each, build.index(0), build.index(height), (If(build.call("lt", number, rows), (along,)),)),)
