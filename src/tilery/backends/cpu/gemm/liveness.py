"""What matters of a product at a ragged edge: the sums that are ever seen, and the terms that are not 0."""

from __future__ import annotations

from collections import defaultdict
from itertools import dropwhile
from typing import NamedTuple

from tilery.arith import simplify
from tilery.ir import (
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Copy,
    DeclBuffer,
    Expr,
    Gemm,
    Node,
    PrimFunc,
    Region,
    Scope,
    Var,
    build,
)
from tilery.ir.effects import Access, accesses, memory_read, memory_written
from tilery.ir.traversal import defined_vars, free_vars, walk

# For rows and for columns: how many can reach global memory, or None for all.
Limits = tuple[Expr | None, Expr | None]


def nonzero_depth(op: Gemm, earlier: Body) -> Expr | None:
    """How far along K either operand can be nonzero, if copies among the `earlier` statements show it."""
    rooms = []
    for operand, axis in ((op.a, 0 if op.transpose_a else 1), (op.b, 1 if op.transpose_b else 0)):
        writers = (node for node in reversed(earlier) if operand.buffer.data in memory_written(node))
        match next(writers, None):
            case Copy(src, dst, None) if (
                dst == operand
                and dst.axes == (0, 1) == tuple(range(len(dst.starts)))
                and src.buffer.scope is Scope.GLOBAL
                and not memory_read(src.starts)
            ):
                along = src.axes[axis]
                rooms.append(build.call("sub", src.buffer.shape[along], src.starts[along]))
            case _:
                return None
    return build.call("max", *rooms)


class _Sink(NamedTuple):
    """A global buffer that a tile is stored to, along two `axes`, with its first element at `origin`."""

    buffer: Buffer
    axes: tuple[int, ...]
    origin: tuple[Expr | None, ...]  # None where it is not known

    def moved(self, op: str, offsets: tuple[Expr, ...]) -> _Sink:
        by_axis = dict(zip(self.axes, offsets, strict=True))
        origin = (
            start and simplify(build.call(op, start, by_axis.get(axis, 0)))
            for axis, start in enumerate(self.origin)
        )
        return self._replace(origin=tuple(origin))

    def room(self, side: int) -> Expr | None:
        """How many of the tile's rows, or columns, come before the buffer's end."""
        axis = self.axes[side]
        return (start := self.origin[axis]) and simplify(build.call("sub", self.buffer.shape[axis], start))


class Liveness:
    def __init__(self, func: PrimFunc) -> None:
        self._reads: defaultdict[Var, list[Access]] = defaultdict(list)
        for access in accesses(func):
            if access.reads:
                self._reads[access.buffer.data].append(access)
        stores = [node for node in walk(func) if isinstance(node, BufferStore)]
        self._stores_of: defaultdict[int, list[BufferStore]] = defaultdict(list)
        for store in stores:
            # An element that feeds an index could fault, even on its way to a dropped store.
            steering = {
                id(part)
                for load in walk(store.value)
                if isinstance(load, BufferLoad)
                for part in walk(load.indices)
            }
            for load in walk(store.value):
                if isinstance(load, BufferLoad) and id(load) not in steering:
                    self._stores_of[id(load)].append(store)
        self._order = {var: place for place, node in enumerate(walk(func)) for var in defined_vars(node)}
        from_first_product = dropwhile(lambda node: not isinstance(node, Gemm), walk(func))
        self._late_views = {node.buffer for node in from_first_product if isinstance(node, DeclBuffer)}

    def limits(self, region: Region) -> Limits:
        sinks = self._sinks_of(region)
        rows, columns = ({sink.room(axis) for sink in sinks or ()} for axis in (0, 1))
        return (rows.pop() if len(rows) == 1 else None), (columns.pop() if len(columns) == 1 else None)

    def destinations(self, region: Region) -> list[Region]:
        """The boxes of global memory that `region` ends up in, if it goes nowhere else."""
        found = []
        for buffer, axes, origin in dict.fromkeys(self._sinks_of(region) or ()):
            starts = tuple(start for start in origin if start is not None)
            if len(starts) == len(origin):
                sizes = dict(zip(axes, region.extents, strict=True))
                extents = tuple(sizes.get(axis, build.index(1)) for axis in range(len(starts)))
                found.append(Region(buffer, starts, extents))
        return found

    def _sinks_of(self, region: Region) -> list[_Sink] | None:
        sinks = self._sinks(region.buffer, ())
        return sinks and [sink.moved("add", region.starts) for sink in sinks]

    def _sinks(self, tile: Buffer, seen: tuple[Buffer, ...]) -> list[_Sink] | None:
        """None if an element may be seen in some other way."""
        if len(tile.shape) != 2 or tile in seen or tile.data not in self._order:
            return None
        reads, sinks = self._reads[tile.data], []
        for read in reads:
            if (found := self._sinks_through(read, tile, (*seen, tile), reads)) is None:
                return None
            sinks += found

        def is_settled(start: Expr | None) -> bool:
            """Whether it is the same for as long as `tile` lives."""
            if start is None or memory_read(start):
                return False
            return all(self._order.get(var, -1) < self._order[tile.data] for var in free_vars(start))

        def settled(sink: _Sink) -> _Sink:
            # A view may not be made yet, or have another address or size at each store.
            exists = sink.buffer not in self._late_views and all(map(is_settled, free_vars(sink.buffer)))
            return sink._replace(
                origin=tuple(at if exists and is_settled(at) else None for at in sink.origin)
            )

        return list(map(settled, sinks))

    def _sinks_through(
        self, read: Access, tile: Buffer, seen: tuple[Buffer, ...], reads: list[Access]
    ) -> list[_Sink] | None:
        """Empty for a read that only updates the very elements that it reads."""
        node: Node = read.node
        if read.buffer != tile:
            return None
        if isinstance(node, Gemm) and read.writes:
            return []
        if isinstance(node, Copy) and not read.writes and len(node.src.axes) == 2:
            dst = node.dst
            if dst.buffer.scope is Scope.GLOBAL:
                return [_Sink(dst.buffer, dst.axes, dst.starts).moved("sub", node.src.starts)]
            sinks = self._sinks(dst.buffer, seen) if dst == build.whole(dst.buffer) else None
            return sinks and [sink.moved("sub", node.src.starts) for sink in sinks]
        stores = self._stores_of[id(node)]
        if isinstance(node, BufferLoad) and len(stores) == 1 == sum(each.node is node for each in reads):
            (store,) = stores
            if store.buffer.scope is not Scope.GLOBAL and store.indices == node.indices:
                return [] if store.buffer == tile else self._sinks(store.buffer, seen)
            if store.buffer.scope is Scope.GLOBAL and (rank := len(store.indices)) >= 2:
                return [_Sink(store.buffer, (rank - 2, rank - 1), store.indices).moved("sub", node.indices)]
        return None
