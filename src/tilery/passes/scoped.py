"""A rewriter that knows, at each node, what the loops and branches around it imply."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.arith import Analyzer
from tilery.ir import (
    Bind,
    Body,
    Buffer,
    Call,
    Expr,
    For,
    If,
    Launch,
    Node,
    Parallel,
    PrimFunc,
    Select,
    Var,
    build,
)
from tilery.ir.traversal import map_children, walk

# No array has more elements than a process has addresses.
_LARGEST_SIZE = 1 << 48
_ZERO = build.index(0)


def analyzer_for(func: PrimFunc) -> Analyzer:
    """What holds throughout `func`, whose indices have been widened."""
    known = Analyzer()
    for param in func.params:
        for size in param.shape if isinstance(param, Buffer) else ():
            if isinstance(size, Var):
                known.set_range(size, (0, _LARGEST_SIZE))
    return known


def is_trusted(func: PrimFunc) -> bool:
    """Of the function of one launch."""
    return any(isinstance(node, Launch) and node.trusted for node in func.body)


def counters_of(node: Node) -> list[tuple[Var, Expr, Expr]]:
    """Each variable that a loop or launch counts with, and its start and stop."""
    match node:
        case For(var, start, stop):
            return [(var, start, stop)]
        case Parallel(counters, extents):
            return [(var, _ZERO, extent) for var, extent in zip(counters, extents, strict=True)]
        case Launch(block_vars, grid, thread_vars, threads):
            extents = (*grid, *map(build.index, threads))
            return [
                (var, build.const(0, var.dtype), build.cast(extent, var.dtype))
                for var, extent in zip(block_vars + thread_vars, extents, strict=True)
            ]
    return []


def inside(node: Node, known: Analyzer) -> Analyzer:
    """What holds in the body of a loop or launch."""
    for var, start, stop in counters_of(node):
        known = known.in_loop(var, start, stop)
    return known


def throughout(body: Body, known: Analyzer) -> Analyzer:
    """`known`, with the bounds of every variable that `body` defines, but no fact that needs a place."""
    known = known.fork()
    for node in walk(body):
        for var, start, stop in counters_of(node):
            known.set_range(var, (known.bounds(start)[0], known.bounds(stop)[1] - 1))
        if isinstance(node, Bind) and node.var.dtype.is_integer:
            known.set_range(node.var, known.bounds(node.value))
    return known


class ScopedRewriter:
    """Subclasses override `visit`, and call `descend` to go on into a node's children."""

    def run(self, func: PrimFunc) -> PrimFunc:
        return replace(func, body=self.body(func.body, analyzer_for(func)))

    def visit(self, node: Node, known: Analyzer) -> Any:
        return self.descend(node, known)

    def body(self, body: Body, known: Analyzer) -> Body:
        return map_children(body, lambda statement: self.visit(statement, known))

    def descend(self, node: Node, known: Analyzer) -> Any:
        def visit(child: Node) -> Any:
            return self.visit(child, known)

        match node:
            case For() | Parallel() | Launch():
                header = map_children(replace(node, body=()), visit)
                return replace(header, body=self.body(node.body, inside(node, known)))
            case If(condition, then_body, else_body):
                then_body = self.body(then_body, known.assuming(condition))
                else_body = else_body and self.body(else_body, known.assuming(condition, False))
                return If(visit(condition), then_body, else_body, span=node.span)
            case Select(condition, if_true, if_false):
                if_true = self.visit(if_true, known.assuming(condition))
                if_false = self.visit(if_false, known.assuming(condition, False))
                return Select(visit(condition), if_true, if_false, span=node.span)
            case Call("and" | "or" as op, (a, b)):
                return replace(node, args=(visit(a), self.visit(b, known.assuming(a, op == "and"))))
            case Bind(var, value) if var.dtype.is_integer:
                known.set_range(var, known.bounds(value))
        return map_children(node, visit)
