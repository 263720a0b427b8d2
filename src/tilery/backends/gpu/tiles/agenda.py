"""The work of one launch. Each piece leaves a slot in the code, to be filled once layouts are known."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilery.backends.gpu.tiles.census import Census
from tilery.backends.gpu.tiles.code import only_if, unravel
from tilery.backends.gpu.tiles.places import Place
from tilery.backends.gpu.tiles.serial import as_serial_loops
from tilery.backends.gpu.tiles.work import Fragments, Loop, Team, Work
from tilery.dtypes import DType, int64
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Copy,
    Expr,
    Node,
    Parallel,
    Region,
    Scope,
    Stmt,
    TileOp,
    Var,
    build,
)
from tilery.ir.intrinsics import has_effect
from tilery.ir.traversal import rewrite, walk
from tilery.passes.simplify import simplify_body

# A loop whose run-time extents are bounded by this many iterations takes the bounds, and a guard.
_LARGEST_BOUND = 1 << 16


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Slot(Stmt):
    number: int

    def fields(self) -> tuple[int]:
        return (self.number,)


class Agenda:
    def __init__(self, start: Place, fragments: Fragments) -> None:
        self.works: list[Work] = []
        self.fragments = fragments
        self.census = Census(start)
        self._allocated: dict[Var, Buffer] = {}

    def add(self, work: Work) -> Slot:
        self.works.append(work)
        return Slot(len(self.works) - 1)

    def declare(self, buffer: Buffer) -> None:
        self._allocated[buffer.data] = buffer
        self.fragments.memory.aligned.add(buffer.data)

    def new_tile(self, name: str, shape: Sequence[int], dtype: DType, scope: Scope) -> Allocate:
        buffer = build.buffer(name, shape, dtype, scope)
        self.declare(buffer)
        return Allocate(buffer)

    def whole_fragment(self, region: Region) -> Buffer | None:
        """The fragment that `region` is all of, if it is no view."""
        buffer = region.buffer
        if buffer.scope is not Scope.FRAGMENT or self._allocated[buffer.data] != buffer:
            return None
        ends = [build.as_int(end) for end in region.starts + region.extents]
        return buffer if ends == [0] * len(buffer.shape) + [*build.static_ints(buffer.shape)] else None

    def once(self, name: str, body: Body, place: Place, team: Team | None = None) -> Body:
        """`body` as a single iteration."""
        return self.share_out(name, Parallel((), (), body, span=body[-1].span), place, team)

    def share_out(
        self, name: str, node: Parallel, place: Place, team: Team | None = None, copy: Copy | None = None
    ) -> Body:
        if any(extent is not None and extent <= 0 for extent in map(build.as_int, node.extents)):
            return ()
        is_pinned = team is None and (place.variance.varies(node) or any(map(has_effect, walk(node))))
        counting: Body = ()
        if team is None and place.diverged:
            counting, team = self.census.take(place, node.span)
        body = rewrite(node.body, self._plainly)
        loop = Loop(name, node.vars, node.extents, body, place, node.span, team, is_pinned, copy)
        loop = _flattened(loop) if is_pinned else _bounded(loop)
        return (*counting, self.add(replace(loop, body=simplify_body(loop.body, loop.known.fork()))))

    def _plainly(self, node: Node) -> Any:
        """In the body of a loop: no tile operation, and no view of a fragment."""
        if isinstance(node, TileOp):
            return rewrite(as_serial_loops(node), self._plainly)
        if not isinstance(node, BufferLoad | BufferStore) or node.buffer.scope is not Scope.FRAGMENT:
            return node
        base = self._allocated[node.buffer.data]
        if node.buffer.shape == base.shape:
            return replace(node, buffer=base)
        number: Expr = build.index(0)
        for index, extent in zip(node.indices, build.static_ints(node.buffer.shape), strict=True):
            number = build.call("add", build.call("mul", number, extent), build.cast(index, int64))
        return replace(node, buffer=base, indices=unravel(number, build.static_ints(base.shape)))


def upper_bounds(extents: Sequence[Expr], place: Place) -> tuple[int, ...] | None:
    """A constant shape that holds `extents`, if there is one of a reasonable size."""
    shape = tuple(max(place.site.known.bounds(extent)[1], 1) for extent in extents)
    is_static = all(build.as_int(extent) is not None for extent in extents)
    return shape if is_static or math.prod(shape) <= _LARGEST_BOUND else None


def _bounded(loop: Loop) -> Loop:
    if loop.shape is not None or (shape := upper_bounds(loop.extents, loop.place)) is None:
        return loop
    inside = [
        build.call("lt", var, build.cast(extent, var.dtype))
        for var, extent in zip(loop.vars, loop.extents, strict=True)
    ]
    return replace(loop, extents=tuple(map(build.index, shape)), body=only_if(inside, loop.body))


def _flattened(loop: Loop) -> Loop:
    """With one variable, so that a layout can deal the iterations out in turn."""
    if loop.shape is None or len(loop.vars) == 1:
        return loop
    number = build.var("n")
    body = loop.at(unravel(number, loop.shape), loop.body)
    return replace(loop, vars=(number,), extents=(build.index(loop.size),), body=body)
