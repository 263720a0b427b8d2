"""Turn the updates of a reducer into reductions, which need no atomics and add in a fixed order."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilery.ir import (
    Allocate,
    Atomic,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Fill,
    Node,
    Parallel,
    PrimFunc,
    Reduce,
    Region,
    Scope,
    Stmt,
    build,
)
from tilery.ir.effects import accesses
from tilery.ir.intrinsics import identity
from tilery.ir.traversal import fresh_copy, rewrite, walk
from tilery.passes.simplify import escaping_jumps

# A loop with more iterations keeps its atomics, since a tile of partial results would not fit on chip.
_MOST_PARTIALS = 1 << 14


def fold_updates(func: PrimFunc) -> PrimFunc:
    """Where the element of a fragment is picked by some of the loop's own indices, or by constants.

    Before:  for i, j in T.Parallel(m, n): T.atomic_add(R[i], A[i, j])
    After:   for i, j in T.Parallel(m, n): P[i, j] = A[i, j]
             T.reduce_sum(P, R, dim=1, clear=False)
    """
    if not any(map(_is_update, walk(func))):
        return func
    return rewrite(func, lambda node: _folded(node) if isinstance(node, Parallel) else node)


def _is_update(node: Node) -> bool:
    is_fold = isinstance(node, Atomic) and node.previous is None and node.op not in ("load", "exchange")
    return is_fold and isinstance(node, Atomic) and node.buffer.scope is Scope.FRAGMENT


def _folded(loop: Parallel) -> Body:
    sizes = [build.as_int(extent) or 0 for extent in loop.extents]
    if min(sizes) <= 0 or math.prod(sizes) > _MOST_PARTIALS:
        return (loop,)
    others = {use.buffer.data for use in accesses(loop) if not _is_update(use.node)}
    before: list[Stmt] = []
    after: list[Stmt] = []
    is_certain = not escaping_jumps(loop.body)
    outermost = set(map(id, loop.body))

    def rule(node: Any) -> Any:
        if not _is_update(node) or node.buffer.data in others or (target := _target(node, loop)) is None:
            return node
        partials = build.buffer(
            f"{node.buffer.name}_partials", loop.extents, node.buffer.dtype, Scope.FRAGMENT
        )
        before.append(Allocate(partials, span=node.span))
        after.extend(_reductions(node, loop, partials, target))
        if is_certain and id(node) in outermost:
            return BufferStore(partials, loop.vars, node.value, span=node.span)
        neutral = build.const(identity(node.op, partials.dtype), partials.dtype)
        before.append(Fill(build.whole(partials), neutral, span=node.span))
        total = build.call(node.op, BufferLoad(partials, loop.vars), node.value)
        return BufferStore(partials, loop.vars, total, span=node.span)

    body = rewrite(loop.body, rule)
    return (*before, replace(loop, body=body), *after)


def _target(update: Atomic, loop: Parallel) -> Region | None:
    """The elements that the loop updates, if they are a box whose axes are in the loop's order."""
    extents = dict(zip(loop.vars, loop.extents, strict=True))
    kept = [index for index in update.indices if build.as_int(index) is None]
    if kept != [var for var in loop.vars if var in kept]:
        return None
    starts = tuple(build.const(0, index.dtype) if index in kept else index for index in update.indices)
    sizes = tuple(extents.get(index, build.const(1, index.dtype)) for index in update.indices)  # type: ignore[call-overload]
    limits = zip(*map(build.static_ints, (starts, sizes, update.buffer.shape)), strict=True)
    is_inside = all(0 <= start <= limit - size for start, size, limit in limits)
    return Region(update.buffer, starts, sizes) if is_inside else None


def _reductions(update: Atomic, loop: Parallel, partials: Buffer, target: Region) -> Body:
    folded = [axis for axis, var in enumerate(loop.vars) if var not in update.indices]
    steps: list[Stmt] = []
    if not folded:
        at = update.indices
        total = build.call(update.op, BufferLoad(target.buffer, at), BufferLoad(partials, loop.vars))
        store = BufferStore(target.buffer, at, total, span=update.span)
        return (fresh_copy(replace(loop, body=(store,))),)
    for axis in reversed(folded[1:]):
        shape = partials.shape[:axis] + partials.shape[axis + 1 :]
        fewer = build.buffer(partials.name, shape, partials.dtype, Scope.FRAGMENT)
        reduction = Reduce(update.op, build.whole(partials), build.whole(fewer), axis, span=update.span)
        steps += Allocate(fewer, span=update.span), reduction
        partials = fewer
    return (*steps, Reduce(update.op, build.whole(partials), target, folded[0], False, span=update.span))
