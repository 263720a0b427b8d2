"""The pass that takes a launch whose parts wait for one another to serial code."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tilery import dtypes
from tilery.backends.cpu.fibers import state
from tilery.backends.cpu.fibers.instructions import Signals
from tilery.backends.cpu.fibers.resumable import Resumable
from tilery.backends.cpu.fibers.roles import Gatherer, as_seen_by, fibers_of, separate_conditions, unravelled
from tilery.backends.cpu.fibers.state import Table, effect
from tilery.backends.cpu.threads import split_threads
from tilery.backends.cpu.threads.storage import privatize
from tilery.backends.cpu.unwritten import clear_unwritten_tiles
from tilery.backends.gpu.groups import Group, launch_of, with_launch
from tilery.ir import (
    Allocate,
    Body,
    Break,
    BufferLoad,
    BufferStore,
    If,
    Launch,
    Node,
    PrimFunc,
    Scope,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.traversal import fresh_copy, rewrite, substitute, walk
from tilery.ir.waits import is_polling
from tilery.passes.scoped import analyzer_for, inside, throughout
from tilery.passes.simplify import simplify

# A polling loop may take this many turns to act on a change, and only then is it stuck.
_IDLE_ROUNDS_OF_POLLS = 4


def run_as_fibers(func: PrimFunc) -> PrimFunc:
    """In place of `split_threads`.

    Before:  with T.ws(0): consume(); with T.ws(1): produce()
    After:   while either moves: (consume, from where it stopped); (produce, from where it stopped)
    """
    # Another role or block may be the first to write a shared tile, so only fragments are cleared.
    shared, func = _without_allocations(func, Scope.SHARED)
    fragments, func = _without_allocations(clear_unwritten_tiles(func), Scope.FRAGMENT)
    launch = launch_of(func)
    launch = replace(launch, body=privatize(rewrite(launch.body, lambda n: separate_conditions(n, launch))))
    fibers = fibers_of(launch)
    table = Table(len(fibers))
    gatherer = Gatherer(launch, fibers, table, throughout(launch.body, inside(launch, analyzer_for(func))))
    common = gatherer.body(launch.body, np.ones(math.prod(launch.threads), bool))

    moved = build.buffer("moved", (), dtypes.bool_, Scope.VAR)
    resumable = Resumable(table, moved)
    turns: Body = ()
    for number, group in enumerate(fibers):
        own = _of_fiber(replace(launch, body=common), group, {gatherer.fiber: build.index(number)})
        own = replace(own, body=rewrite(own.body, Signals(launch, table, number).rule))
        serial = launch_of(split_threads(simplify(with_launch(func, own))))
        turns += resumable.fiber(
            substitute(serial.body, dict.fromkeys(own.thread_vars, build.index(0))), number, group
        )

    idle = build.buffer("idle_rounds", (), dtypes.int32, Scope.VAR)
    limit = _IDLE_ROUNDS_OF_POLLS if any(map(is_polling, walk(launch))) else 1
    restart = BufferStore(idle, (), build.const(0, idle.dtype))
    count = BufferStore(idle, (), build.call("add", BufferLoad(idle, ()), 1))
    tally = If(BufferLoad(moved, ()), (restart, table.store(0, state.MOVED, 1)), (count,))
    leave = If(build.call("ge", BufferLoad(idle, ()), limit), (Break(),))
    rounds = While(build.TRUE, (Allocate(moved), BufferStore(moved, (), build.FALSE), *turns, tally, leave))
    start = Allocate(table.buffer), effect("fiber_start", len(fibers), span=launch.span)
    body = (*start, *shared, *fragments, *resumable.kept, Allocate(idle), restart, rounds)
    return with_launch(func, replace(launch, body=substitute(body, {table.buffer: table.final()})))


def _without_allocations(func: PrimFunc, scope: Scope) -> tuple[Body, PrimFunc]:
    taken: list[Stmt] = []

    def rule(node: Node) -> Any:
        if isinstance(node, Allocate) and node.buffer.scope is scope:
            taken.append(node)
            return ()
        return node

    rest = rewrite(func, rule)
    return tuple(taken), rest


def _of_fiber(launch: Launch, group: Group, values: dict[Var, Any]) -> Launch:
    """The launch that has just these threads, with names and per-thread memory of its own."""
    count = math.prod(launch.threads)
    if group.count == count:
        return replace(launch, body=substitute(launch.body, values))
    place = np.arange(count)
    body = as_seen_by((place >= group.first) & (place < sum(group)), launch.body, launch)
    threads = tuple(build.var(var.name) for var in launch.thread_vars)
    axes = list(zip(launch.thread_vars, map(build.index, launch.threads), strict=True))
    values = values | unravelled(build.call("add", threads[0], group.first), axes)
    body = fresh_copy(substitute(body, values))
    return replace(launch, thread_vars=threads, threads=(group.count, 1, 1), body=body)
