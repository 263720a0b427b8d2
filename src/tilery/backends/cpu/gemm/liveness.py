"""What matters of a product at a ragged edge: the sums that are ever seen, and the terms that are not 0."""

from __future__ import annotations

from collections import defaultdict

from tilery.arith import simplify
from tilery.ir import (
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Copy,
    Expr,
    Gemm,
    Launch,
    Node,
    PrimFunc,
    Scope,
    Var,
    build,
)
from tilery.ir.effects import Access, accesses, memory_read, memory_written
from tilery.ir.traversal import defined_vars, free_vars, walk

# For rows and for columns: how many can reach global memory, or None for all.
Limits = tuple[Expr | None, Expr | None]
_ALL: Limits = (None, None)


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
        launch_bodies = (node.body for node in func.body if isinstance(node, Launch))
        self._inner = {var for body in launch_bodies for node in walk(body) for var in defined_vars(node)}

    def limits(self, tile: Buffer, seen: tuple[Buffer, ...] = ()) -> Limits:
        if len(tile.shape) != 2 or tile in seen:
            return _ALL
        reads = self._reads[tile.data]
        found = [self._limits_of(read, tile, (*seen, tile), reads) for read in reads]
        rows, columns = ({each[axis] for each in found if each} for axis in (0, 1))
        return (rows.pop() if len(rows) == 1 else None), (columns.pop() if len(columns) == 1 else None)

    def _limits_of(
        self, read: Access, tile: Buffer, seen: tuple[Buffer, ...], reads: list[Access]
    ) -> Limits | None:
        """None for a read that only updates the very elements that it reads."""
        node: Node = read.node
        whole = build.whole(tile)
        if read.buffer != tile:
            return _ALL
        if isinstance(node, Gemm) and read.writes and node.c == whole:
            return None
        if isinstance(node, Copy) and not read.writes and node.src == whole and len(whole.axes) == 2:
            dst = node.dst
            if dst.buffer.scope is not Scope.GLOBAL:
                return self.limits(dst.buffer, seen) if dst == build.whole(dst.buffer) else _ALL
            rows, columns = (self._room(dst.buffer, axis, dst.starts[axis]) for axis in dst.axes)
            return rows, columns
        stores = self._stores_of[id(node)]
        if isinstance(node, BufferLoad) and len(stores) == 1 == sum(each.node is node for each in reads):
            (store,) = stores
            if store.buffer.scope is not Scope.GLOBAL and store.indices == node.indices:
                return None if store.buffer == tile else self.limits(store.buffer, seen)
            if store.buffer.scope is Scope.GLOBAL and len(store.indices) >= 2:
                rows, columns = (
                    self._room(store.buffer, axis, build.call("sub", store.indices[axis], node.indices[axis]))
                    for axis in (-2, -1)
                )
                return rows, columns
        return _ALL

    def _room(self, buffer: Buffer, axis: int, start: Expr) -> Expr | None:
        """The elements from `start` to the end of an axis, if that is the same throughout a block."""
        room = simplify(build.call("sub", buffer.shape[axis], start))
        return room if self._inner.isdisjoint(free_vars(room)) and not memory_read(room) else None
