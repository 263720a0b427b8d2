"""WGSL's `select` evaluates both arms, and its `for` tests a bound again in each iteration."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Break,
    BufferLoad,
    BufferStore,
    Call,
    Const,
    Expr,
    For,
    If,
    Node,
    PrimFunc,
    Scope,
    Select,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.traversal import map_children, rewrite, walk


def order_evaluation(func: PrimFunc) -> PrimFunc:
    """Make a branch of each choice whose arms might load out of range, and name the bound of each loop.

    Before:  B[i] = A[i] if i < n else 0
    After:   chosen = T.alloc_var(); if i < n: chosen = A[i] else: chosen = 0
             B[i] = chosen
    """
    launch = launch_of(func)
    return with_launch(func, replace(launch, body=rewrite(launch.body, _statement)))


def _statement(node: Node) -> Any:
    if not isinstance(node, Stmt):
        return node
    before: list[Stmt] = []
    node = map_children(node, lambda part: _eager(part, before) if isinstance(part, Expr) else part)
    match node:
        case While(condition, body) if before:
            leave = If(build.call("not", condition), (Break(),))
            return While(build.TRUE, (*before, leave, *body), span=node.span)
        case For(var, _, stop) if not isinstance(stop, Const | Var):
            before.append(Bind(limit := build.var(f"{var.name}_stop", var.dtype), stop))
            node = replace(node, stop=limit)
    return (*(replace(step, span=node.span) for step in before), node) if before else node


def _may_be_outside(value: Expr) -> bool:
    return any(
        isinstance(node, BufferLoad)
        and (node.buffer.scope is Scope.GLOBAL or not all(isinstance(index, Const) for index in node.indices))
        for node in walk(value)
    )


def _eager(node: Node, before: list[Stmt]) -> Any:
    """An expression that can be evaluated whole, after the statements that this adds to `before`."""
    match node:
        case Select(condition, if_true, if_false) if _may_be_outside(if_true) or _may_be_outside(if_false):
            return _branch(condition, if_true, if_false, before)
        # Some versions of naga evaluate both sides.
        case Call("and", (a, b)) if _may_be_outside(b):
            return _branch(a, b, build.FALSE, before)
        case Call("or", (a, b)) if _may_be_outside(b):
            return _branch(a, build.TRUE, b, before)
    return map_children(node, lambda part: _eager(part, before))


def _branch(condition: Expr, if_true: Expr, if_false: Expr, before: list[Stmt]) -> Expr:
    chosen = build.buffer("chosen", (), if_true.dtype, Scope.VAR)

    def arm(value: Expr) -> Body:
        steps: list[Stmt] = []
        store = BufferStore(chosen, (), _eager(value, steps))
        return (*steps, store)

    condition = _eager(condition, before)
    before += Allocate(chosen), If(condition, arm(if_true), arm(if_false))
    return BufferLoad(chosen, ())
