"""Fetch the next tiles of a loop into the cache, a few lines before each micro-kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilery.backends.cpu import vectors
from tilery.ir import Copy, DeclBuffer, Expr, For, Gemm, Region, Scope, Stmt, build
from tilery.ir.effects import memory_read
from tilery.ir.traversal import defined_vars, free_vars, substitute
from tilery.passes.tile_loops import element_at
from tilery.schedules.tiling import scaled

_ZERO = build.index(0)
# A tile for an outer loop is fetched in this many last turns of an inner one, lest it be pushed out again.
_LAST_TURNS = 32


class Upcoming(NamedTuple):
    region: Region
    is_due: Expr = build.TRUE


def upcoming_regions(loop: For, later: Sequence[Upcoming]) -> dict[int, list[Upcoming]]:
    """For the position of each `Gemm`, or loop around one, what is copied between it and the next.

    The last also takes this iteration's part of what is needed `later`, after the loop.
    """
    inner = {var for node in loop.body for var in defined_vars(node)}
    views = {node.buffer for node in loop.body if isinstance(node, DeclBuffer)}
    gemms = [position for position, node in enumerate(loop.body) if _multiplies(node)]
    upcoming: dict[int, list[Upcoming]] = {position: [] for position in gemms}
    # A bound that was read from memory may not be read again.
    stop = build.call("add", loop.var, 2) if memory_read((loop.start, loop.stop)) else loop.stop
    for position, node in enumerate(loop.body):
        if gemms and isinstance(node, Copy) and _is_predictable(node.src):
            used = free_vars(node.src)
            if loop.var in used and inner.isdisjoint(used) and node.src.buffer not in views:
                if earlier := [gemm for gemm in gemms if gemm < position]:
                    upcoming[earlier[-1]].append(Upcoming(node.src))
                else:
                    following = build.call("add", loop.var, 1)
                    region = substitute(node.src, {loop.var: following})
                    upcoming[gemms[-1]].append(Upcoming(region, build.call("lt", following, stop)))
    if gemms and stop is loop.stop:
        upcoming[gemms[-1]] += (_part_for_turn(each, loop) for each in later)
    return upcoming


def upcoming_results(destinations: Sequence[Region], sums: Region, around: Sequence[For]) -> list[Upcoming]:
    """Where `sums` will be stored, which is due in the last turn of the loops `around` that add to them."""
    adding = [loop for loop in around if loop.var not in free_vars(sums)]
    if memory_read(tuple(loop.stop for loop in adding)):
        return []
    is_last = build.all_of(build.call("eq", build.call("add", loop.var, 1), loop.stop) for loop in adding)
    return [Upcoming(region, is_last) for region in destinations if _is_predictable(region)]


def _multiplies(node: Stmt) -> bool:
    return any(isinstance(each, Gemm) for each in (node.body if isinstance(node, For) else (node,)))


def _part_for_turn(whole: Upcoming, loop: For) -> Upcoming:
    region, axis = whole.region, whole.region.axes[0]
    rows = build.static_ints(region.extents)[axis]
    height = max(-(-rows // min(build.as_int(loop.stop) or _LAST_TURNS, _LAST_TURNS)), 2)
    first_turn = build.call("max", build.call("sub", loop.stop, -(-rows // height)), loop.start)
    turn = build.call("sub", loop.var, first_turn)
    starts, extents = list(region.starts), list(region.extents)
    starts[axis] = build.call("add", starts[axis], build.call("mul", turn, height))
    extents[axis] = build.index(height)
    is_due = build.all_of((whole.is_due, build.call("ge", turn, 0)))
    return Upcoming(Region(region.buffer, tuple(starts), tuple(extents)), is_due)


def _is_predictable(region: Region) -> bool:
    strides = region.buffer.strides
    return (
        region.buffer.scope is Scope.GLOBAL
        and region.axes[-1:] == (len(region.extents) - 1,)
        and (strides is None or build.as_int(strides[-1]) == 1)
        and all((build.as_int(extent) or 0) > 0 for extent in region.extents)
        and not memory_read(region.starts)
    )


def line_count(region: Region) -> int:
    *outer, length = _sizes(region)
    return math.prod(outer) * _lines_in_a_row(length, region)


def prefetch_share(upcoming: Upcoming, step: Expr, steps: int) -> Stmt:
    """The part of a region that falls to `step`, of `steps`: some whole rows, or a piece of one."""
    region = upcoming.region
    *outer, length = _sizes(region)
    lines_per_row, rows = _lines_in_a_row(length, region), math.prod(outer)
    lines = -(-lines_per_row // max(steps // rows, 1))
    pieces, height = -(-lines_per_row // lines), -(-rows // steps)
    each, line = build.var("row"), build.var("line")
    number = scaled(build.call("floordiv", step, pieces), height, each)
    place = scaled(build.call("floormod", step, pieces), lines, line)
    offsets, row = [scaled(place, vectors.CACHE_LINE_BYTES // region.buffer.dtype.bytes)], number
    for extent in reversed(outer[1:]):
        offsets.insert(0, build.call("floormod", row, extent))
        row = build.call("floordiv", row, extent)
    offsets[:0] = [row] * bool(outer)
    fetch = vectors.prefetch(region.buffer, element_at(region, region.axes, offsets))
    # Not a branch, for which the loop around it would get a second version.
    is_wanted = build.all_of((upcoming.is_due, build.call("lt", number, rows)))
    along = For(line, _ZERO, build.select(is_wanted, build.index(lines), _ZERO), (fetch,))
    return For(each, _ZERO, build.index(height), (along,))


def _sizes(region: Region) -> list[int]:
    return [extent for extent in build.static_ints(region.extents) if extent != 1]


def _lines_in_a_row(length: int, region: Region) -> int:
    """One more than it needs, since it may start anywhere in the first."""
    return -(-length * region.buffer.dtype.bytes // vectors.CACHE_LINE_BYTES) + 1
