"""Fuse neighbouring loops over one tile, and shrink the tiles that then live for one iteration."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from tilery.arith import Analyzer, is_owned_by
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    DeclBuffer,
    For,
    If,
    Node,
    PrimFunc,
    Scope,
    Section,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import Access, accesses, commute
from tilery.ir.traversal import defined_vars, free_vars, rewrite, substitute, walk
from tilery.passes.scoped import ScopedRewriter, inside, throughout
from tilery.passes.strides import stride

# Beside rows at least this long, work on one value for each row need not be vectorised.
_LONG_ROW = 256
# Fusing stops here, so that the time to compile stays linear and the values fit in registers.
_MOST_STORES = 24


def fuse_loops(func: PrimFunc) -> PrimFunc:
    """Before:  for i: S[i] = A[i] * 2
             for i: B[i] = S[i] + 1
    After:   for i: s = A[i] * 2; B[i] = s + 1
    """
    return _Fuser().run(func)


class _Fuser(ScopedRewriter):
    def visit(self, node: Node, known: Analyzer) -> Any:
        return self.descend(node, known) if isinstance(node, Stmt) else node

    def body(self, body: Body, known: Analyzer) -> Body:
        return _contract(_fuse_neighbours(super().body(body, known), known))


def _loop_of(node: Stmt) -> For | None:
    if isinstance(node, Section) and len(node.body) == 1:
        node = node.body[0]
    return node if isinstance(node, For) else None


def _with_loop(node: Stmt, loop: For) -> Stmt:
    return replace(node, body=(loop,)) if isinstance(node, Section) else loop


def _fuse_neighbours(body: Body, known: Analyzer) -> Body:
    done: list[Stmt] = []
    last = None  # the position of the loop that the next may join
    for node in body:
        loop = _loop_of(node)
        if loop is None:
            if last is not None and not (
                isinstance(node, Allocate | Bind | BufferStore) and commute(node, done[last])
            ):
                last = None
            done.append(node)
            continue
        earlier = None if last is None else _loop_of(done[last])
        if last is not None and earlier and (fused := _fused(earlier, loop, known)):
            first = done.pop(last)
            if isinstance(first, Section):
                node = replace(first, name=f"{first.name.removesuffix('_and_more')}_and_more")
            node = _with_loop(node, fused)
        last = len(done)
        done.append(node)
    return tuple(done)


def _fused(first: For, second: For, known: Analyzer) -> For | None:
    if (first.start, first.stop) != (second.start, second.stop) or accesses((first.start, first.stop)):
        return None
    second = replace(second, var=first.var, body=substitute(second.body, {second.var: first.var}))
    loop = replace(first, body=first.body + second.body)
    ranges = throughout((loop,), known)
    if not (_pays(first, second, ranges) and _keeps_order(first, second, ranges)):
        return None
    return replace(loop, body=_fuse_neighbours(loop.body, inside(loop, known)))


def _keeps_order(first: For, second: For, known: Analyzer) -> bool:
    groups: defaultdict[Var, tuple[list[Access], list[Access]]] = defaultdict(lambda: ([], []))
    for side, loop in enumerate((first, second)):
        for access in accesses(loop.body):
            groups[access.buffer.data][side].append(access)
    changing = {var for node in walk(first.body + second.body) for var in defined_vars(node)}
    shared = [before + after for before, after in groups.values() if before and after]
    return bool(shared) and all(
        len({access.buffer for access in group}) == 1
        and is_owned_by(first.var, [access.indices or () for access in group], changing, known)
        for group in shared
        if any(access.writes for access in group)
    )


def _pays(first: For, second: For, known: Analyzer) -> bool:
    """Whether the fused loop can be vectorised as well as its parts."""
    statements = [node for node in walk((first, second)) if isinstance(node, Stmt)]
    if sum(isinstance(node, BufferStore) for node in statements) > _MOST_STORES:
        return False
    if not all(isinstance(node, For | If | Bind | Allocate | BufferStore) for node in statements):
        return False
    lengths = [_row_length(loop, known) for loop in (first, second)]
    if first.var not in free_vars(first.body) or None in lengths:
        return False
    shortest, longest = sorted(length or 0 for length in lengths)
    return shortest > 1 or longest == 1 or longest >= _LONG_ROW or known.bounds(first.var)[1] < 3


def _row_length(loop: For, known: Analyzer) -> int | None:
    """The elements in one iteration, if each innermost loop runs along memory and carries only sums."""
    inner = [node for node in loop.body if isinstance(node, For)]
    if not inner:
        steps = [(stride(access, loop.var, known), access) for access in accesses(loop.body)]
        is_plain = all(
            step == 1 or not (step or (access.writes and access.indices)) for step, access in steps
        )
        return 1 if is_plain and not any(isinstance(node, For) for node in walk(loop.body)) else None
    lengths = [(_row_length(each, known) or 0) * (build.as_int(each.stop) or _LONG_ROW) for each in inner]
    return max(lengths) if all(lengths) else None


def _contract(body: Body) -> Body:
    """Move a tile into the one loop that uses it, without the axis that this loop walks."""
    tiles = [node for node in body if isinstance(node, Allocate) and node.buffer.shape]
    if not tiles:
        return body
    statements = list(body)
    uses = [{} if isinstance(node, Allocate) else free_vars(node) for node in body]
    for allocation in tiles:
        tile = allocation.buffer
        users = [position for position, used in enumerate(uses) if tile.data in used]
        loop = _loop_of(statements[users[0]]) if len(users) == 1 else None
        if loop and (smaller := _contracted(tile, loop)):
            statements[users[0]] = _with_loop(statements[users[0]], smaller)
    return tuple(statements)


def _contracted(tile: Buffer, loop: For) -> For | None:
    found = [access for access in accesses(loop) if access.buffer.data is tile.data]
    is_row_by_row = (
        loop.start == build.index(0)
        and loop.stop == tile.shape[0]
        and all(
            access.buffer == tile
            and isinstance(access.node, BufferLoad | BufferStore)
            and access.node.indices[0] is loop.var
            for access in found
        )
    )
    if not is_row_by_row or any(isinstance(node, DeclBuffer) for node in walk(loop)):
        return None
    row = build.buffer(tile.name, tile.shape[1:], tile.dtype, tile.scope if tile.shape[1:] else Scope.VAR)

    def rule(node: Node) -> Node:
        if isinstance(node, BufferLoad | BufferStore) and node.buffer == tile:
            return replace(node, buffer=row, indices=node.indices[1:])
        return node

    return replace(loop, body=_contract((Allocate(row, span=loop.span), *rewrite(loop.body, rule))))
