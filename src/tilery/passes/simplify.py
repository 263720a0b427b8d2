"""Simplify index arithmetic and the control flow that it decides."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.arith.analyzer import reads_memory
from tilery.ir import (
    Allocate,
    Assert,
    Bind,
    Body,
    Break,
    Call,
    Cast,
    Const,
    Continue,
    DeclBuffer,
    Expr,
    For,
    If,
    Launch,
    Node,
    Parallel,
    PrimFunc,
    Section,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.intrinsics import has_effect
from tilery.ir.traversal import children, free_vars, rewrite, walk
from tilery.passes.scoped import ScopedRewriter, inside

# A larger expression keeps its name, so that a chain of names cannot grow exponentially.
_LARGEST_INLINED_NODES = 48


def simplify(func: PrimFunc) -> PrimFunc:
    """Write out names for index arithmetic, decide what is decided, and drop what is unused.

    Before:  row = bx * 4 + i; if i < 4: for j in T.serial(1): B[row + j - i] = 0
    After:   B[bx * 4] = 0
    """
    return remove_unused(_Simplifier().run(func))


def simplify_body(body: Body, known: Analyzer) -> Body:
    return _Simplifier().body(body, known)


def escaping_jumps(tree: Stmt | Body) -> list[Stmt]:
    """The `Break` and `Continue` statements that belong to a loop around `tree`."""
    if isinstance(tree, Break | Continue):
        return [tree]
    if not isinstance(tree, tuple | If | Section):
        return []
    return [jump for child in children(tree) if isinstance(child, Stmt) for jump in escaping_jumps(child)]


def is_index_arithmetic(value: Expr) -> bool:
    if isinstance(value, Const | Var):
        return True
    if has_effect(value):
        return False
    is_index = value.dtype in (dtypes.int64, dtypes.bool_) or (
        isinstance(value, Cast) and value.dtype.is_integer and value.value.dtype == dtypes.int64
    )
    nodes = list(walk(value))
    return (
        is_index
        and len(nodes) <= _LARGEST_INLINED_NODES
        and not any(isinstance(node, Expr) and node.dtype.is_float for node in nodes)
        and not reads_memory(value)
    )


class _Simplifier(ScopedRewriter):
    def __init__(self) -> None:
        self._values: dict[Var, Expr] = {}

    def _expr(self, node: Expr, known: Analyzer) -> Expr:
        return known.simplify(
            rewrite(node, lambda part: self._values.get(part, part) if type(part) is Var else part)
        )

    def visit(self, node: Node, known: Analyzer) -> Any:
        match node:
            case Expr():
                return self._expr(node, known)
            case Bind(var, value):
                value = self._expr(value, known)
                if is_index_arithmetic(value) and var.ty == value.ty:
                    self._values[var] = value
                    return ()
                if var.dtype.is_integer and var.dtype.lanes == 1:
                    known.set_range(var, known.bounds(value))
                return replace(node, value=value)
            case DeclBuffer(buffer):
                # Its shape may use names that are written out everywhere else.
                names = [var for var in free_vars(buffer) if var in self._values]
                return (*(Bind(var, self._values.pop(var), span=node.span) for var in names), node)
            case If(condition, then_body, else_body):
                condition = self._expr(condition, known)
                if isinstance(condition, Const):
                    return self.body(then_body if condition.value else else_body, known)
                then_body = self.body(then_body, known.assuming(condition))
                else_body = else_body and self.body(else_body, known.assuming(condition, False))
                return If(condition, then_body, else_body, span=node.span)
            case For(var, start, stop, body):
                start, stop = self._expr(start, known), self._expr(stop, known)
                if known.proves(build.call("le", stop, start)):
                    return ()
                runs_once = isinstance(start, Const) and stop == build.call("add", start, 1)
                if runs_once and not escaping_jumps(body):
                    self._values[var] = start
                    return self.body(body, known)
                return replace(
                    node, start=start, stop=stop, body=self.body(body, known.in_loop(var, start, stop))
                )
            case Parallel(_, extents, body):
                header = replace(node, extents=tuple(self._expr(extent, known) for extent in extents))
                return self._counted(header, known)
            case Launch():
                return self._counted(node, known)
            case Assert(condition) if self._expr(condition, known) == build.TRUE:
                return ()
        return self.descend(node, known)

    def _counted(self, node: Parallel | Launch, known: Analyzer) -> Stmt:
        return replace(node, body=self.body(node.body, inside(node, known)))


def remove_unused(func: PrimFunc) -> PrimFunc:
    """Drop names and memory that nothing uses, and the statements that this empties."""
    used: set[Var] = set()

    def prune(body: Body) -> Body:
        kept: list[Stmt] = []
        for node in reversed(body):
            match node:
                case Bind(var, value) if var not in used and not _can_fault(value) and not has_effect(value):
                    continue
                case Allocate(buffer) if buffer.data not in used:
                    continue
                case If():
                    node = replace(node, then_body=prune(node.then_body), else_body=prune(node.else_body))
                    if not node.then_body and not node.else_body:
                        continue
                    used.update(free_vars(node.condition))
                case For() | Parallel() | Section() | While() | Launch():
                    node = replace(node, body=prune(node.body))
                    if not node.body and not isinstance(node, While | Launch):
                        continue
                    used.update(free_vars(replace(node, body=())))
                case _:
                    used.update(free_vars(node))
            kept.append(node)
        return tuple(reversed(kept))

    return replace(func, body=prune(func.body))


def _can_fault(value: Expr) -> bool:
    return any(isinstance(node, Call) and node.op == "check_index" for node in walk(value))
