"""Shared tiles with a leading axis of stages."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.backends.cuda.tiles.lookahead import Lookahead
from tilery.ir import (
    AddressOf,
    Allocate,
    Atomic,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    DeclBuffer,
    Expr,
    Node,
    Reduce,
    Region,
    Scan,
    Var,
    build,
)
from tilery.ir.effects import accesses
from tilery.ir.traversal import rewrite


class StagedTiles:
    """New memory for the tiles of a `Lookahead`, and for the views of them that its loop uses."""

    def __init__(self, found: Lookahead) -> None:
        self._memory = {tile.data: Var(tile.data.name, tile.data.type) for tile in found.tiles}
        views = (each.buffer for each in accesses(found.loop) if each.buffer.data in self._memory)
        self.buffers: dict[Buffer, Buffer] = {
            view: replace(view, data=self._memory[view.data], shape=(build.index(found.stages), *view.shape))
            for view in (*found.tiles, *views)
        }
        self.declarations: Body = tuple(
            (Allocate if view in found.tiles else DeclBuffer)(staged, span=found.loop.span)
            for view, staged in self.buffers.items()
        )

    def at(self, body: Body, stage: Expr) -> Body:
        """`body`, on that stage of each tile."""
        buffers = self.buffers
        staged = set(buffers.values())

        def rule(node: Node) -> Any:
            match node:
                case Allocate(buffer) | DeclBuffer(buffer) if buffer.data in self._memory:
                    return ()
                case Region(buffer, starts, extents) if buffer in buffers:
                    return Region(
                        buffers[buffer], (stage, *starts), (build.index(1), *extents), span=node.span
                    )
                case BufferLoad() | BufferStore() | Atomic() | AddressOf() if node.buffer in buffers:
                    return replace(node, buffer=buffers[node.buffer], indices=(stage, *node.indices))
                case Reduce() | Scan() if node.src.buffer in staged:
                    return replace(node, axis=node.axis + 1)
            return node

        return rewrite(body, rule)
