"""Any nest, as it was written. Outer loops whose iterations provably never meet are shared out."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilery.arith import Analyzer, is_owned_by
from tilery.ir import Assert, Body, Break, Evaluate, For, Print, Stmt, Var, build
from tilery.ir.effects import Access, accesses, memory_read
from tilery.ir.traversal import defined_vars, free_vars, substitute, walk
from tilery.passes.scoped import throughout
from tilery.passes.simplify import escaping_jumps
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Axis
from tilery.schedules.tiling import (
    TYPICAL_EXTENT,
    Choice,
    Space,
    Tiles,
    launch,
    parallel,
    power_of_two,
    scaled,
    when,
)

_CPU_BLOCK_TRIPS = 1 << 14
# A block takes at least this much of a loop that lies in a serial one, since it likely runs along memory.
_SHORTEST_INNER_RUN = 64


def fallback(nest: Stmt, known: Analyzer, machine: Machine) -> Choice | None:
    """None if no loop can be shared out."""
    chain = _outer_loops(nest)
    shared = [loop for loop in chain if _is_independent(loop, nest, known)]
    if not shared:
        return None
    axes = {
        loop.var: Axis(
            loop.var, known.simplify(build.call("max", build.call("sub", loop.stop, loop.start), 0))
        )
        for loop in shared
    }
    body = chain[-1].body
    grid: list[Tiles] = []
    if machine.is_gpu:
        for loop in reversed(chain):
            if loop.var not in axes:
                body = (replace(loop, body=body),)
            elif escaping_jumps(body):  # `continue` still needs a loop.
                body = (
                    replace(
                        loop, var=build.var("once"), start=build.index(0), stop=build.index(1), body=body
                    ),
                )
        space, i = Space(tuple(axes.values())), build.var("i")
        grid = [Tiles(space, min(machine.threads, power_of_two(space.estimate)), build.var("bx"))]
        starts = {loop.var: loop.start for loop in shared}
        point = {var: build.call("add", starts[var], offset) for var, offset in grid[0].at(i).items()}
        body = parallel({i: grid[0].size}, when([grid[0].holds(i)], substitute(body, point)))
    else:
        work = max(trips(body), 1)
        for at, loop in reversed(list(enumerate(chain))):
            if loop.var in axes:
                is_inner = any(outer.var not in axes for outer in chain[:at])
                size = max(_CPU_BLOCK_TRIPS // work, _SHORTEST_INNER_RUN if is_inner and not grid else 1)
                size = max(min(size, axes[loop.var].size or size), 1)
                grid.append(Tiles.of([axes[loop.var]], size, f"b{loop.var.name}"))
                start = scaled(grid[-1].counter, size, loop.start)
                loop = replace(loop, start=start, stop=build.call("add", start, grid[-1].length))
            work *= grid[-1].size if loop.var in axes else max(trips((replace(loop, body=()),)), 1)
            body = (replace(loop, body=body),)
    values = {"parallel_loops": tuple(var.name for var in axes), "threads": machine.threads}
    return Choice("fallback", values, (launch(grid, body, machine),))


def in_one_thread(body: Body, machine: Machine) -> Choice:
    return Choice("fallback", {"parallel_loops": (), "threads": 1}, (launch([], body, machine, 1),))


def trips(body: Body) -> int:
    """An estimate of how many times the innermost statements run."""
    total = 0
    for node in body:
        if isinstance(node, For):
            extent = build.as_int(build.call("sub", node.stop, node.start))
            total += max(TYPICAL_EXTENT // 16 if extent is None else extent, 0) * max(trips(node.body), 1)
        else:
            total += trips(
                getattr(node, "body", ()) + getattr(node, "then_body", ()) + getattr(node, "else_body", ())
            )
    return total


def _outer_loops(nest: Stmt) -> list[For]:
    chain: list[For] = []
    body: Body = (nest,)
    while len(body) == 1 and isinstance(body[0], For):
        chain.append(body[0])
        body = body[0].body
    return chain


def _is_independent(loop: For, nest: Stmt, known: Analyzer) -> bool:
    """Whether each value of the counter has memory of its own throughout `nest`, so it can go outermost."""
    inner = {var for node in walk(nest) for var in defined_vars(node)}
    bounds = (loop.start, loop.stop)
    if (
        memory_read(bounds)
        or not inner.isdisjoint(free_vars(bounds))
        or any(isinstance(jump, Break) for jump in escaping_jumps(loop.body))
        or any(isinstance(node, Print | Assert | Evaluate) for node in walk(nest))
    ):
        return False
    by_memory: defaultdict[Var, list[Access]] = defaultdict(list)
    for access in accesses(nest):
        if access.buffer.data not in inner:
            by_memory[access.buffer.data].append(access)
    known = throughout((nest,), known)
    for outer in _outer_loops(nest):  # Every access lies inside these, so their bounds hold for all.
        if not memory_read(ends := (outer.start, outer.stop)) and inner.isdisjoint(free_vars(ends)):
            known = known.in_loop(outer.var, *ends)
    return all(
        len({access.buffer for access in group}) == 1
        and is_owned_by(loop.var, [access.indices or () for access in group], inner, known)
        for group in by_memory.values()
        if any(access.writes for access in group)
    )
