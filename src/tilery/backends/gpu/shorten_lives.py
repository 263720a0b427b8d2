"""Where shared memory is short, makes a tile begin anew each time that it is overwritten whole."""

from __future__ import annotations

from dataclasses import replace

from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.tiles.homes import scratch_budget
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Copy,
    Fill,
    For,
    Gemm,
    If,
    Node,
    Parallel,
    PrimFunc,
    Reduce,
    Scope,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.effects import accesses, memory_read
from tilery.ir.storage import static_bytes
from tilery.ir.traversal import Tree, children, rewrite, substitute, walk
from tilery.passes.simplify import escaping_jumps


def shorten_lives(func: PrimFunc, model: GpuModel) -> PrimFunc:
    """Tiles that no loop carries can then share memory within it, at the price of more barriers.

    Before:  S = T.alloc_shared(...)
             for k in T.serial(n): T.copy(A[k], S); use(S); ...
    After:   for k in T.serial(n): S = T.alloc_shared(...); T.copy(A[k], S); use(S); ...
    """
    launch = launch_of(func)
    tiles = [
        node for node in walk(launch) if isinstance(node, Allocate) and node.buffer.scope is Scope.SHARED
    ]
    if (
        sum(static_bytes(each.buffer) or 0 for each in tiles) + scratch_budget(model)
        <= model.max_shared_bytes
    ):
        return func
    body = launch.body
    for allocation in tiles:
        if _has_plain_uses(body, allocation.buffer):
            bare = rewrite(body, lambda node, gone=allocation: () if node == gone else node)  # type: ignore[misc]
            body = _with_allocations(bare, allocation) or body
    return with_launch(func, replace(launch, body=body))


def _has_plain_uses(body: Body, tile: Buffer) -> bool:
    """Whether each use is over when its statement ends, and there is no other way to the memory."""
    for node in walk(body):
        if isinstance(node, Buffer):
            if node.data is tile.data and node != tile:
                return False
        elif any(child is tile.data for child in children(node)):
            return False
    return all(_is_plain(each.node) for each in accesses(body) if each.buffer == tile)


def _is_plain(node: Node) -> bool:
    if isinstance(node, Copy):
        return node.is_plain
    if isinstance(node, Gemm):
        return not node.is_async
    return isinstance(node, BufferLoad | Stmt)


def _uses(tree: Tree, tile: Buffer) -> bool:
    return any(each.buffer == tile for each in accesses(tree))


def _overwrites(node: Stmt, tile: Buffer) -> bool:
    if tile.data in memory_read(node):
        return False
    if isinstance(node, Copy | Fill | Reduce):
        return node.dst == build.whole(tile)
    return (
        isinstance(node, Parallel)
        and node.extents == tile.shape
        and not escaping_jumps(node.body)
        and any(
            isinstance(each, BufferStore) and (each.buffer, each.indices) == (tile, node.vars)
            for each in node.body
        )
    )


def _with_allocations(body: Body, allocation: Allocate) -> Body | None:
    """None if `body` can read what the tile held before it."""
    tile = allocation.buffer
    done: list[Stmt] = []
    current: Buffer | None = None
    for node in body:
        if not _uses(node, tile):
            done.append(node)
            continue
        if _overwrites(node, tile):
            current = replace(tile, data=Var(tile.data.name, tile.data.type, span=tile.data.span))
            done.append(replace(allocation, buffer=current))
        inner = substitute(node, {tile: current}) if current else _with_own_allocations(node, allocation)
        if inner is None:
            return None
        done.append(inner)
    return tuple(done)


def _with_own_allocations(node: Stmt, allocation: Allocate) -> Stmt | None:
    """Of a branch, only one arm may use the tile: the two can be roles that run side by side."""
    for part in ("then_body", "else_body") if isinstance(node, If) else ("body",):
        if isinstance(node, If | For | While) and not _uses(replace(node, **{part: ()}), allocation.buffer):  # type: ignore[arg-type]
            body = _with_allocations(getattr(node, part), allocation)
            return None if body is None else replace(node, **{part: body})  # type: ignore[arg-type]
    return None
