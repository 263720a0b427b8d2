"""Which scratch memory still matters at each point, and which belongs to one iteration of a loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import replace
from typing import Any

from tilery.ir import Allocate, Body, Buffer, BufferStore, Expr, For, If, Scope, Stmt, Var, build
from tilery.ir.effects import accesses, memory_read, memory_written
from tilery.ir.traversal import free_vars, substitute, walk
from tilery.passes.simplify import escaping_jumps
from tilery.schedules.normalize.forms import ZERO


def in_scope(buffer: Buffer, scope: Scope) -> Buffer:
    """A buffer like `buffer`, over new memory."""
    return replace(build.buffer(buffer.name, buffer.shape, buffer.dtype, scope), span=buffer.span)


def moved(body: Body, buffers: Mapping[Buffer, Buffer]) -> Body:
    """`body` with other buffers, which their views follow."""
    replacements: dict[Any, Any] = {old.data: new.data for old, new in buffers.items()}
    return substitute(body, replacements | dict(buffers))


def needed_before(body: Body, needed_after: Set[Var]) -> set[Var]:
    """The memory whose contents before `body` can matter."""
    needed = set(needed_after)
    for node in reversed(body):
        needed = (needed | _needed_by(node)) - _filled_by(node)
        if escaping_jumps(node):
            needed |= needed_after
    return needed


def _needed_by(node: Stmt) -> set[Var]:
    match node:
        case For(_, start, stop, body):
            return memory_read((start, stop)) | needed_before(body, set())
        case If(condition, then_body, else_body):
            return memory_read(condition) | needed_before(then_body, set()) | needed_before(else_body, set())
    return memory_read(node)


def _filled_by(node: Stmt) -> set[Var]:
    """The memory of which `node` writes every element, each before it reads it."""
    if escaping_jumps(node):
        return set()
    if isinstance(node, If):
        arms = (node.then_body, node.else_body)
        written = memory_written(node) - memory_read(node.condition)
        return written - needed_before(arms[0], written) - needed_before(arms[1], written)
    filled, found = set(), accesses(node)
    for data in {access.buffer.data for access in found if access.writes}:
        first, *others = (access for access in found if access.buffer.data is data)
        extents = covering(first.buffer, first.indices or ())
        if extents is not None and all(each[1:3] == first[1:3] for each in others):
            if _writes_first((node,), data, extents):
                filled.add(data)
    return filled


def covering(buffer: Buffer, indices: tuple[Expr, ...]) -> dict[Expr, Expr] | None:
    """The extent that each counter in `indices` needs for them to name the whole buffer, if any do."""
    pairs = [pair for pair in zip(indices, buffer.shape, strict=False) if pair != (ZERO, build.index(1))]
    extents = dict(pairs)
    is_plain = len(indices) == len(buffer.shape) and all(isinstance(index, Var) for index in extents)
    return extents if is_plain and len(extents) == len(pairs) else None


def _writes_first(body: Body, data: Var, extents: dict[Expr, Expr]) -> bool:
    first = next((node for node in body if data in free_vars(node)), None)
    if isinstance(first, BufferStore):
        return not extents and data not in memory_read(first)
    return (
        isinstance(first, For)
        and (first.start, first.stop) == (ZERO, extents.get(first.var))
        and not escaping_jumps(first.body)
        and data not in memory_read(first.stop)
        and _writes_first(first.body, data, {var: n for var, n in extents.items() if var is not first.var})
    )


def privatize(
    node: Stmt, scratch: Collection[Buffer], needed_after: Set[Var], may_move: Callable[[Buffer], bool]
) -> Stmt:
    """Give each iteration a copy of the `scratch` that carries nothing into it or out of its loop.

    Before:  s = T.alloc_var(...); for i: s = 0; (for k: s += A[i, k]); B[i] = s
    After:   for i: s = T.alloc_var(..., 0); (for k: s += A[i, k]); B[i] = s
    """

    def each(body: Body, buffers: Collection[Buffer], after: Set[Var]) -> Body:
        buffers = [*buffers, *(part.buffer for part in body if isinstance(part, Allocate))]
        return tuple(
            privatize(part, buffers, needed_before(body[at + 1 :], after), may_move)
            if isinstance(part, For | If)
            else part
            for at, part in enumerate(body)
        )

    if isinstance(node, If):
        arms = (each(arm, scratch, needed_after) for arm in (node.then_body, node.else_body))
        return If(node.condition, *arms, span=node.span)
    if not isinstance(node, For):
        return node
    carried, written = needed_after | _needed_by(node), memory_written(node)
    views = {each.data for each in walk(node) if isinstance(each, Buffer) and each not in scratch}
    copies = {
        buffer: in_scope(buffer, Scope.LOCAL if buffer.shape else Scope.VAR)
        for buffer in scratch
        if buffer.data in written - carried - views and may_move(buffer)
    }
    body = (*(Allocate(copy, span=copy.span) for copy in copies.values()), *moved(node.body, copies))
    return replace(node, body=each(body, scratch, carried))
