"""Takes barriers out of control flow in which threads part ways, so that every thread reaches them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from tilery import dtypes
from tilery.arith.analyzer import reads_memory
from tilery.ir import (
    Allocate,
    Atomic,
    Bind,
    Body,
    Break,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Continue,
    DeclBuffer,
    Evaluate,
    Expr,
    For,
    If,
    Scope,
    Section,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.intrinsics import has_effect
from tilery.ir.traversal import Tree, free_vars, walk
from tilery.passes.masking import masked_result
from tilery.passes.simplify import escaping_jumps
from tilery.passes.variance import Variance


class _Loop(NamedTuple):
    """The flags that stand for a thread's jumps."""

    running: Buffer  # until `break`
    live: Buffer  # until `break` or `continue`


def _variable(name: str, value: Expr) -> tuple[Buffer, Body]:
    cell = build.buffer(name, (), value.dtype, Scope.VAR)
    return cell, (Allocate(cell), BufferStore(cell, (), value))


def _masked(active: Expr, value: Expr) -> Expr:
    return build.select(active, value, build.const(0, value.dtype))


class Converger:
    """Threads that would have skipped a statement pass it by, and meet the others at each `barrier`.

    Before:  if tx < 48: S[tx] = tx; barrier; B[tx] = S[47 - tx]
    After:   if tx < 48: S[tx] = tx
             barrier
             if tx < 48: B[tx] = S[47 - tx]
    """

    def __init__(self, barrier: Evaluate, variance: Variance, vote_cell: Callable[[], Buffer]) -> None:
        self._barrier, self._variance, self._vote_cell = barrier, variance, vote_cell
        self._masked_vars: set[Var] = set()  # 0 in the threads that passed their definition by

    def holds_barrier(self, tree: Tree) -> bool:
        return any(type(node) is Evaluate and node == self._barrier for node in walk(tree))

    def converged(self, node: Stmt) -> Body:
        return self._statement(node, build.TRUE, None)

    def _body(self, body: Body, path: Expr, loop: _Loop | None) -> Body:
        active = build.all_of([path, BufferLoad(loop.live, ())]) if loop else path
        done: list[Stmt] = []
        for is_special, run in groupby(body, self._is_special):
            if is_special:
                done += [part for node in run for part in self._statement(node, active, loop, path)]
            else:
                done += _when(active, tuple(run))
        return tuple(done)

    def _is_special(self, node: Stmt) -> bool:
        defines = isinstance(node, Bind | Allocate | DeclBuffer) or (
            isinstance(node, Atomic) and node.previous
        )
        return bool(defines or escaping_jumps(node) or self.holds_barrier(node))

    def _statement(self, node: Stmt, active: Expr, loop: _Loop | None, path: Expr = build.TRUE) -> Body:
        match node:
            case Bind(var, value) if has_effect(value):
                self._masked_vars.add(var)
                return masked_result(node, active)
            case Atomic(previous=Var() as var):
                self._masked_vars.add(var)
                return masked_result(node, active)
            case Bind(var, value) if not self._is_harmless(value):
                self._masked_vars.add(var)
                return (replace(node, value=_masked(active, value)),)
            case Bind(var, value) if not self._masked_vars.isdisjoint(free_vars(value)):
                self._masked_vars.add(var)
            case Break() | Continue():
                assert loop is not None
                flags = loop if isinstance(node, Break) else (loop.live,)
                return _when(active, tuple(BufferStore(flag, (), build.FALSE) for flag in flags))
            case If():
                return self._branches(node, active, loop)
            case For() | While():
                return self._loop(node, active)
            case Section(_, body):
                return self._body(body, path, loop)
        return (node,)

    def _is_harmless(self, value: Expr) -> bool:
        return not reads_memory(value) and not any(
            isinstance(node, Call) and node.op == "check_index" for node in walk(value)
        )

    def _branches(self, node: If, active: Expr, loop: _Loop | None) -> Body:
        arms = [(node.condition, node.then_body), (build.call("not", node.condition), node.else_body)]
        names: list[Stmt] = []
        bodies: list[Stmt] = []
        for condition, body in arms:
            taken = build.all_of([active, condition])
            if body and not self._is_harmless(taken):
                names.append(Bind(name := build.var("taken", dtypes.bool_), taken, span=node.span))
                taken = name
            bodies += self._body(body, taken, loop)
        return (*names, *bodies)

    def _loop(self, node: For | While, active: Expr) -> Body:
        if not self._is_harmless(active):
            name = build.var("entered", dtypes.bool_)
            return (Bind(name, active, span=node.span), *self._loop(node, name))
        if (
            isinstance(node, For)
            and self._is_uniform((node.start, node.stop))
            and not escaping_jumps(node.body)
        ):
            return (replace(node, body=self._body(node.body, active, None)),)
        running, setup = _variable("running", active)
        live, is_running = build.buffer("live", (), dtypes.bool_, Scope.VAR), BufferLoad(running, ())
        step: Body = ()
        if isinstance(node, For):
            counter, declaration = _variable(f"next_{node.var.name}", _masked(active, node.start))
            stop = build.var(f"{node.var.name}_stop", node.var.dtype)
            setup += (*declaration, Bind(stop, _masked(active, node.stop)))
            condition = build.call("lt", BufferLoad(counter, ()), stop)
            step = (
                Bind(node.var, BufferLoad(counter, ())),
                *_when(is_running, (BufferStore(counter, (), build.call("add", node.var, 1)),)),
            )
            self._masked_vars.add(node.var)
        else:
            condition = node.condition
        body = (
            BufferStore(running, (), build.all_of([is_running, condition])),
            *self._leave_unless_any(is_running),
            Allocate(live),
            BufferStore(live, (), is_running),
            *step,
            *self._body(node.body, build.TRUE, _Loop(running, live)),
        )
        return (*setup, While(build.TRUE, body, span=node.span))

    def _is_uniform(self, values: tuple[Expr, ...]) -> bool:
        return (
            all(map(self._is_harmless, values))
            and not self._variance.varies(values)
            and self._masked_vars.isdisjoint(free_vars(values))
        )

    def _leave_unless_any(self, condition: Expr) -> Body:
        cell, first = self._vote_cell(), (build.index(0),)
        goes_on = build.var("goes_on", dtypes.bool_)
        return (
            BufferStore(cell, first, build.const(0, cell.dtype)),
            self._barrier,
            If(condition, (BufferStore(cell, first, build.const(1, cell.dtype)),)),
            self._barrier,
            Bind(goes_on, build.call("ne", BufferLoad(cell, first), 0)),
            self._barrier,
            If(build.call("not", goes_on), (Break(),)),
        )


def _when(active: Expr, body: Body) -> Body:
    return body if active == build.TRUE else (If(active, body, span=body[0].span),)
