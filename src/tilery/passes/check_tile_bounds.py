"""Refuse accesses that are certain to leave an on-chip buffer."""

from __future__ import annotations

from typing import Any

from tilery.arith import Analyzer
from tilery.errors import CompileError, Span
from tilery.ir import (
    Atomic,
    Break,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Const,
    Continue,
    Expr,
    If,
    Launch,
    Node,
    PrimFunc,
    Region,
    Scope,
    Select,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.traversal import walk
from tilery.passes.scoped import ScopedRewriter, counters_of


def check_tile_bounds(func: PrimFunc) -> PrimFunc:
    """Raise `CompileError` for an out-of-range tile access that every run would make.

    That is one under no run-time condition, whose index is linear in loops of constant extent. All
    others are checked when they run.
    """
    _Checker().run(func)
    return func


class _Checker(ScopedRewriter):
    def __init__(self) -> None:
        self._swept: set[Var] = set()  # counters that take every value within their bounds
        self._span: Span | None = None

    def visit(self, node: Node, known: Analyzer) -> Any:
        if isinstance(node, Stmt):
            self._span = node.span
        match node:
            case Launch(trusted=True):
                return node
            case If(condition) | While(condition) | Select(condition) | Call("and" | "or", (condition, _)):
                self.visit(condition, known)
                return node
            case BufferLoad() | BufferStore() | Atomic():
                self._check(node.buffer, node.indices, (1,) * len(node.indices), known)
            case Region(buffer, starts, extents) if all((build.as_int(each) or 0) > 0 for each in extents):
                self._check(buffer, starts, build.static_ints(extents), known)
        if counters := counters_of(node):
            for var, start, stop in counters:
                if isinstance(start, Const) and isinstance(stop, Const):
                    self._swept.add(var)
                if known.proves(build.call("le", stop, start)):
                    return node
            if not isinstance(node, Launch) and (
                any(var not in self._swept for var, _, _ in counters)
                or any(isinstance(inner, Break | Continue) for inner in walk(node))
            ):
                return node
        return self.descend(node, known)

    def _check(
        self, buffer: Buffer, starts: tuple[Expr, ...], extents: tuple[int, ...], known: Analyzer
    ) -> None:
        if buffer.scope is Scope.GLOBAL:
            return
        shape = build.static_ints(buffer.shape)
        for axis, (start, extent, size) in enumerate(zip(starts, extents, shape, strict=True)):
            form = known.linear(start)
            low, high = known.form_bounds(form)
            if self._swept.issuperset(form.terms) and (low < 0 or high + extent > size):
                raise CompileError(
                    f"index {low if low < 0 else high + extent - 1} is out of range for axis {axis} of "
                    f"{buffer.name}, whose shape is {shape}",
                    hint=f"allocate a larger {buffer.name}, or keep the index within 0 to {size - 1}",
                    span=self._span,
                )
