"""Give each element access its meaning out of range, wherever it cannot be proved in range."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.arith import Analyzer
from tilery.ir import (
    Atomic,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Expr,
    If,
    Node,
    PrimFunc,
    Scope,
    Select,
    build,
)
from tilery.passes.masking import masked_result
from tilery.passes.scoped import ScopedRewriter


def unproved_bounds(buffer: Buffer, indices: tuple[Expr, ...], known: Analyzer) -> list[Expr]:
    """What must hold for an element to lie in `buffer`, beyond what is `known`."""
    return [
        condition
        for index, size in zip(indices, buffer.shape, strict=True)
        for condition in _unproved(index, size, known)
    ]


def _unproved(index: Expr, size: Expr, known: Analyzer) -> list[Expr]:
    conditions = build.call("ge", index, 0), build.call("lt", index, size)
    return [condition for condition in conditions if not known.proves(condition)]


def guard_accesses(func: PrimFunc) -> PrimFunc:
    """Make a global load outside give 0, drop a store outside, and check on-chip indices.

    Before:  B[i] = S[P[i]]
    After:   if i < n: B[i] = S[check_index(P[i] if i < m else 0, 64)]
    """
    return _Guard().run(func)


def guard_body(body: Body, known: Analyzer) -> Body:
    return _Guard().body(body, known)


class _Guard(ScopedRewriter):
    def visit(self, node: Node, known: Analyzer) -> Any:
        if not isinstance(node, BufferLoad | BufferStore | Atomic):
            return self.descend(node, known)
        indices = tuple(self.visit(index, known) for index in node.indices)
        if node.buffer.scope is Scope.GLOBAL:
            inside = build.all_of(unproved_bounds(node.buffer, indices, known))
        else:
            inside = build.TRUE
            indices = tuple(
                Call("check_index", (index, size), index.dtype) if _unproved(index, size, known) else index
                for index, size in zip(indices, node.buffer.shape, strict=True)
            )
        if isinstance(node, BufferLoad):
            load = replace(node, indices=indices)
            return load if inside == build.TRUE else Select(inside, load, build.const(0, node.dtype))
        if inside == build.TRUE:
            return replace(node, indices=indices, value=self.visit(node.value, known))
        write = replace(node, indices=indices, value=self.visit(node.value, known.assuming(inside)))
        if isinstance(write, Atomic) and write.previous is not None:
            return masked_result(write, inside)
        return If(inside, (write,), span=node.span)
