"""Divide a block into fibers, and keep those that share a statement in lockstep there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from tilery.arith import Analyzer
from tilery.backends.cpu.fibers.instructions import may_wait
from tilery.backends.cpu.fibers.state import Reason, Table, wait_until
from tilery.backends.cpu.threads.conflicts import threads_interfere
from tilery.backends.cpu.threads.split import counts_threads
from tilery.backends.gpu.groups import Group, for_each_thread
from tilery.errors import CompileError
from tilery.ir import (
    AddressOf,
    Allocate,
    Atomic,
    Bind,
    Body,
    Break,
    BufferStore,
    Call,
    Evaluate,
    Expr,
    For,
    If,
    Launch,
    Node,
    Parallel,
    Print,
    Stmt,
    TileOp,
    Var,
    While,
    build,
)
from tilery.ir.clusters import linear_thread
from tilery.ir.effects import accesses, memory_written
from tilery.ir.evaluate import Array
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import Tree, defined_vars, free_vars, map_children, walk
from tilery.ir.warps import WARP_SIZE
from tilery.passes.simplify import escaping_jumps
from tilery.passes.variance import Variance


def _holds(condition: Expr, launch: Launch) -> Array | None:
    """In each thread, if it tells threads apart by their indices alone."""
    is_by_thread = not free_vars(condition).keys().isdisjoint(launch.thread_vars)
    return for_each_thread(condition, launch) if is_by_thread else None


def separate_conditions(node: Node, launch: Launch) -> Node:
    """`if tx < 128 and k > 0:` as two branches, of which one depends on the thread alone."""
    match node:
        case If(Call("and" | "bit_and", (a, b)) as both, body, ()) if _holds(both, launch) is None:
            if any(_holds(part, launch) is not None for part in walk(both) if isinstance(part, Expr)):
                inner = separate_conditions(If(b, body, span=node.span), launch)
                assert isinstance(inner, Stmt)
                return separate_conditions(If(a, (inner,), span=node.span), launch)
    return node


def fibers_of(launch: Launch) -> list[Group]:
    """Neighbouring warps are one fiber, unless a branch that waits may hold one and not the other."""
    count = math.prod(launch.threads)
    starts = np.arange(0, count, WARP_SIZE)
    is_first = starts == 0
    waits_within = any(
        isinstance(node, Call) and node.op in ("mbarrier_wait", "sync_named") for node in walk(launch)
    )

    def waiting_arms(body: Body, threads: Array) -> Iterator[Array]:
        for node in filter(may_wait, body):
            if isinstance(node, If) and (holds := _holds(node.condition, launch)) is not None:
                for arm, chosen in ((node.then_body, threads & holds), (node.else_body, threads & ~holds)):
                    yield from [chosen, *waiting_arms(arm, chosen)] * may_wait(arm)
            elif isinstance(node, If | For | While):
                inner = node.then_body + node.else_body if isinstance(node, If) else node.body
                yield from waiting_arms(inner, threads)

    for threads in waiting_arms(launch.body, np.ones(count, bool)):
        some, every = (fold.reduceat(threads, starts) for fold in (np.logical_or, np.logical_and))
        # A few threads that wait for another block hold up nobody who could free them.
        if waits_within or (some == every).all():
            is_first[1:] |= some[1:] != some[:-1]
    edges = [*starts[is_first].tolist(), count]
    return [Group(first, stop - first) for first, stop in pairwise(edges)]


def as_seen_by(threads: Array, body: Body, launch: Launch) -> Body:
    """`body` with whatever these threads agree on decided."""

    def rule(node: Any) -> Any:
        if isinstance(node, Expr) and not isinstance(node, AddressOf):
            values = _holds(node, launch)
            if values is not None and (values[threads] == values[threads][0]).all():
                return build.const(values[threads][0].item(), node.dtype)
        if isinstance(node, If) and (condition := rule(node.condition)) in (build.TRUE, build.FALSE):
            return map_children(node.then_body if condition == build.TRUE else node.else_body, rule)
        return map_children(node, rule)

    return map_children(body, rule)


class Gatherer:
    """Rewrites the program that all fibers copy. `fiber` stands for the number of the one that runs it.

    Before:  T.copy(S, B[r, 0])
    After:   meet; if fiber == 0: T.copy(S, B[r, 0]); meet
    """

    def __init__(self, launch: Launch, fibers: list[Group], table: Table, known: Analyzer) -> None:
        self.fiber = build.var("fiber")
        self._launch, self._fibers, self._table, self._known = launch, fibers, table, known
        self._written = memory_written(launch)
        self._variances: dict[bytes, Variance] = {}

    def body(self, body: Body, threads: Array) -> Body:
        if len(self._members(threads)) < 2:
            return body
        done: list[Stmt] = []
        meeting = self._meeting(threads, None)
        for node in as_seen_by(threads, body, self._launch):
            steps = self._statement(node, threads)
            has_just_met = tuple(done[-2:]) == steps[:2] == meeting
            done += steps[2 * has_just_met :]
        return tuple(done)

    def _members(self, threads: Array) -> list[int]:
        return [n for n, (first, count) in enumerate(self._fibers) if threads[first : first + count].any()]

    def _variance(self, threads: Array) -> Variance:
        if (key := threads.tobytes()) not in self._variances:
            seen = as_seen_by(threads, self._launch.body, self._launch)
            self._variances[key] = Variance(replace(self._launch, body=seen))
        return self._variances[key]

    def _meeting(self, threads: Array, like: Stmt | None) -> Body:
        table, members = self._table, self._members(threads)
        first = table.rows(tuple(members), len(self._fibers))
        own = build.call("add", self.fiber, first)
        all_here = build.all_of(
            build.call("ge", table.load(first + n, 0), table.load(own, 0)) for n in members
        )
        return table.increment(own, 0), wait_until(all_here, Reason.ROLES, like.span if like else None)

    def _between_meetings(self, body: Body, threads: Array, like: Stmt) -> Body:
        meeting = self._meeting(threads, like)
        return (*meeting, *body, *meeting)

    def _is_common(self, tree: Tree) -> bool:
        """Whether it touches memory through which threads can pass values."""
        return any(
            use.buffer.data in self._written
            and not (is_per_thread(use.buffer) or isinstance(use.node, AddressOf))
            for use in accesses(tree)
        )

    def _statement(self, node: Stmt, threads: Array) -> Body:
        variance, parts = self._variance(threads), list(walk(node))
        if isinstance(node, Evaluate) and node.call.op == "sync_threads":
            return self._meeting(threads, node)
        if isinstance(node, If) and (holds := _holds(node.condition, self._launch)) is not None:
            arms = self.body(node.then_body, threads & holds), self.body(node.else_body, threads & ~holds)
            return (If(node.condition, *arms, span=node.span),)
        is_divided = any(
            isinstance(part, Parallel) or self._is_shared_operation(part, variance) for part in parts
        )
        has_effects = any(isinstance(part, Evaluate) for part in parts) or may_wait(node)
        prints = any(isinstance(part, Print) for part in parts)
        has_barrier = any(isinstance(part, Call) and part.op == "sync_threads" for part in parts)
        if not (is_divided or prints or has_barrier or self._is_common(node)):
            return (node,)
        if not (has_effects or escaping_jumps(node)):
            if self._serves_all(node, variance):
                is_leader = build.call("eq", self.fiber, self._members(threads)[0])
                return self._between_meetings((If(is_leader, (node,), span=node.span),), threads, node)
            if not (is_divided or prints or self._interferes(node, variance)):
                return self._between_meetings((node,), threads, node)
        return self._taken_apart(node, threads, is_divided)

    def _is_shared_operation(self, node: Node, variance: Variance) -> bool:
        return (
            isinstance(node, TileOp)
            and not any(is_per_thread(use.buffer) and use.indices is None for use in accesses(node))
            and not variance.varies(node)
        )

    def _serves_all(self, node: Stmt, variance: Variance) -> bool:
        """Whether one fiber can run it for all of them."""
        own = {part.buffer.data for part in walk(node) if isinstance(part, Allocate)}
        keeps = (use for use in accesses(node) if use.writes and is_per_thread(use.buffer))
        if (defined_vars(node) and isinstance(node, Bind | Atomic)) or any(
            use.buffer.data not in own for use in keeps
        ):
            return False
        return not (variance.varies(node) or counts_threads(node))

    def _interferes(self, node: Stmt, variance: Variance) -> bool:
        indices = [
            var for var, size in zip(self._launch.thread_vars, self._launch.threads, strict=True) if size > 1
        ]
        private = {use.buffer.data for use in accesses(node) if is_per_thread(use.buffer)}
        return threads_interfere((node,), indices, variance, self._known, private)

    def _taken_apart(self, node: Stmt, threads: Array, is_divided: bool) -> Body:
        variance = self._variance(threads)
        if isinstance(node, While) and self._is_common(node.condition):
            test = If(build.call("not", node.condition), (Break(),), span=node.span)
            node = While(build.TRUE, (test, *node.body), span=node.span)
        if isinstance(node, Parallel):
            return self._between_meetings(self._dealt(node, threads), threads, node)
        parts_ways = variance.parts_ways(node)
        if parts_ways and (is_divided or self._interferes(node, variance)):
            raise CompileError(
                "on the CPU, threads of several roles cannot share memory under a condition that differs "
                "among them and depends on data",
                hint="choose roles by the thread index alone, as T.ws does, and put this inside one",
                span=node.span,
            )
        if parts_ways:
            stays = not may_wait(node) and not escaping_jumps(node)
            return self._between_meetings((node,), threads, node) if stays else (node,)
        reads, node = self._with_operands_read(node, threads)
        if isinstance(node, If):
            arms = self.body(node.then_body, threads), self.body(node.else_body, threads)
            return (*reads, If(node.condition, *arms, span=node.span))
        if isinstance(node, For | While):
            return (*reads, replace(node, body=self.body(node.body, threads)))
        return (
            (*reads, node)
            if isinstance(node, Evaluate)
            else (*reads, *self._between_meetings((node,), threads, node))
        )

    def _with_operands_read(self, node: Stmt, threads: Array) -> tuple[Body, Stmt]:
        binds: list[Stmt] = []

        def named(part: Any) -> Any:
            if not isinstance(part, Expr) or isinstance(part, AddressOf) or not self._is_common(part):
                return part
            binds.append(Bind(name := build.var("operand", part.dtype), part, span=node.span))
            for variance in self._variances.values():
                variance.varying.update([name] * variance.varies(part))
            return name

        if isinstance(node, If | For | BufferStore | Atomic | Evaluate):
            node = (
                replace(node, call=map_children(node.call, named))
                if isinstance(node, Evaluate)
                else map_children(node, named)
            )
        return (self._between_meetings(tuple(binds), threads, node) if binds else ()), node

    def _dealt(self, loop: Parallel, threads: Array) -> Body:
        """The loop as each thread's own iterations."""
        chosen = np.flatnonzero(threads)
        if chosen[-1] - chosen[0] + 1 != len(chosen):
            raise CompileError(
                "on the CPU, a T.Parallel loop with per-thread state cannot span roles that are apart",
                hint="put it inside one role",
                span=loop.span,
            )
        extents = [build.call("max", extent, 0) for extent in loop.extents]
        total, turn = reduce(lambda a, b: build.call("mul", a, b), extents), build.var("turn")
        number = build.call("add", linear_thread(self._launch), build.call("mul", turn, len(chosen)))
        number = build.call("sub", number, int(chosen[0]))
        indices = unravelled(number, list(zip(loop.vars, extents, strict=True))[::-1])
        body = (*(Bind(var, index) for var, index in indices.items()), *loop.body)
        turns = build.call("floordiv", build.call("add", total, len(chosen) - 1), len(chosen))
        iteration = If(build.call("lt", number, total), body, span=loop.span)
        return (For(turn, build.index(0), turns, (iteration,), span=loop.span),)


def unravelled(number: Expr, axes: Sequence[tuple[Var, Expr]]) -> dict[Var, Expr]:
    """`axes` has the fastest first."""
    indices = {}
    for var, extent in axes:
        indices[var], number = build.call("floormod", number, extent), build.call("floordiv", number, extent)
    return indices
