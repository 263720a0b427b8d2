"""The code by which one thread runs its share of a loop, whose fragments are all where it needs them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilery.arith import Analyzer
from tilery.backends.gpu.tiles.code import MOST_UNROLLED, ceil_divide, only_if, unravel, unrolled
from tilery.backends.gpu.tiles.runs import (
    alignment_condition,
    natural_layout,
    preferred_order,
    transposes,
    widest,
)
from tilery.backends.gpu.tiles.uses import fit
from tilery.backends.gpu.tiles.vectors import Lanes
from tilery.backends.gpu.tiles.work import Fragments, Loop, Team
from tilery.dtypes import int64
from tilery.ir import (
    Atomic,
    Bind,
    Body,
    BufferLoad,
    BufferStore,
    Call,
    Evaluate,
    Expr,
    For,
    If,
    LoopKind,
    Node,
    Print,
    Scope,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import accesses, memory_read
from tilery.ir.intrinsics import INTRINSICS, has_effect
from tilery.ir.traversal import fresh_copy, rewrite, substitute, walk
from tilery.layout.threads import Digit, ThreadLayout
from tilery.passes.guard_accesses import unproved_bounds
from tilery.passes.scoped import throughout
from tilery.passes.simplify import simplify_body
from tilery.passes.tile_loops import serial_nest
from tilery.passes.version_loops import interior_condition

_ZERO = build.index(0)
# Steps to unroll where no register depends on it: enough to keep several loads in flight.
_UNROLLED_STEPS, _UNROLLED_COPY_STEPS, _BATCHED_STEPS = 8, 16, 4
_COSTLY_REGISTERS = 32


def emit_loop(loop: Loop, fragments: Fragments) -> Body:
    """With a version for interior tiles, and one for unaligned tensors, where those are worth their code."""
    known = loop.place.site.known
    is_global = any(access.buffer.scope is Scope.GLOBAL for access in accesses(loop.body))
    if not is_global or not loop.vars or _is_costly(loop):
        return _version(loop, fragments, known)
    aligned = _alignment_condition(loop, fragments)
    interior: Expr = build.TRUE
    if loop.size > 1:
        (nest,) = serial_nest(loop.vars, loop.extents, loop.body, None)
        assert isinstance(nest, For)
        interior = interior_condition(nest, known, loop.place.site.model.index_bits)
        if loop.uses and interior != build.TRUE and not _is_in_range(loop, interior):
            interior = build.TRUE

    def either(condition: Expr, fast: Callable[[Analyzer], Body], known: Analyzer, other: Loop) -> Body:
        if condition == build.TRUE:
            return fast(known)
        return (
            If(condition, fresh_copy(fast(known.assuming(condition))), _version(other, fragments, known)),
        )

    plain = partial(_version, loop, fragments)
    if aligned == build.TRUE:
        return either(interior, plain, known, loop)
    if loop.uses:  # Each version of it is unrolled in full, so edge tiles share that of unaligned tensors.
        return either(build.all_of([aligned, interior]), plain, known, _element_by_element(loop))
    return either(
        aligned, lambda known: either(interior, plain, known, loop), known, _element_by_element(loop)
    )


def _version(loop: Loop, fragments: Fragments, known: Analyzer) -> Body:
    return (_by_layout if loop.uses else _in_turn)(loop, fragments, known)


def _is_costly(loop: Loop) -> bool:
    """Whether a second copy of the body would add much code, and spare next to nothing."""
    is_long = loop.layout is not None and loop.layout.register_count > _COSTLY_REGISTERS
    return is_long and any(
        isinstance(node, Call) and INTRINSICS[node.op].kinds == ("float",) for node in walk(loop.body)
    )


def _is_in_range(loop: Loop, interior: Expr) -> bool:
    known = throughout(loop.body, loop.known.assuming(interior))
    return not any(
        unproved_bounds(buffer, indices, known)
        for _, buffer, indices, _, _ in accesses(loop.body)
        if buffer.scope is Scope.GLOBAL and indices
    )


def _alignment_condition(loop: Loop, fragments: Fragments) -> Expr:
    if loop.is_pinned:
        return build.TRUE
    if loop.uses:
        layout, width = _with_run_first(loop, fragments)
        axis = layout.registers[0].axis if width > 1 else None
    else:
        (axis, *_), width = preferred_order(loop, fragments.memory)
    return build.TRUE if axis is None else alignment_condition(loop, axis, width, fragments.memory)


def _element_by_element(loop: Loop) -> Loop:
    site = loop.place.site
    # A word can still be copied asynchronously.
    size_bytes = loop.copy.dst.buffer.dtype.bytes if loop.copy and loop.is_async else 0
    site = site._replace(model=replace(site.model, vector_bytes=size_bytes))
    return replace(loop, place=loop.place._replace(site=site))


def _is_effect(node: Node) -> bool:
    if isinstance(node, BufferStore):
        return node.buffer.scope in (Scope.GLOBAL, Scope.SHARED)
    return isinstance(node, Atomic | Print | Evaluate)


def can_replicate(body: Body) -> bool:
    """Whether several threads can run one iteration, if only one of them has its effects."""
    if any(
        (isinstance(node, Atomic) and node.previous) or (isinstance(node, Bind) and has_effect(node.value))
        for node in walk(body)
    ):
        return False
    written = {
        each.buffer.data
        for each in accesses(body)
        if each.writes and each.buffer.scope in (Scope.GLOBAL, Scope.SHARED)
    }
    return written.isdisjoint(memory_read(rewrite(body, lambda node: () if _is_effect(node) else node)))


def _by_layout(loop: Loop, fragments: Fragments, known: Analyzer) -> Body:
    site, threads = loop.place.site, loop.place.site.group.count
    layout, width = _with_run_first(loop, fragments)
    steps = layout.register_count // width
    step, lane = build.var("r"), build.var("v")
    known = known.in_loop(step, _ZERO, build.index(steps)).in_loop(lane, _ZERO, build.index(width))
    own = build.call("add", build.call("mul", step, width), lane)

    places = {}
    for fragment, uses in loop.uses.items():
        array, held = fragments.registers(fragment)
        for use in uses:
            choice = fit(use, layout, held, threads)
            assert choice is not None, fragment
            places[fragment, use.indices] = array, choice.register(own, use)
    choosing = {counter.var for uses in loop.uses.values() for use in uses for counter in use.counters}
    leads = layout.leads(site.thread, threads)
    keeps_replicas = any(use.writes for uses in loop.uses.values() for use in uses)

    def rule(node: Node) -> Any:
        if isinstance(node, BufferLoad | BufferStore) and node.buffer.scope is Scope.FRAGMENT:
            array, register = places[node.buffer, node.indices]
            return replace(node, buffer=array, indices=(register,))
        if isinstance(node, For) and node.var in choosing:
            trips = build.as_int(build.call("sub", node.stop, node.start)) or 0
            return (
                replace(node, kind=LoopKind.UNROLL)
                if trips * layout.register_count <= 4 * MOST_UNROLLED
                else node
            )
        return (
            only_if(leads, (node,))
            if keeps_replicas and isinstance(node, Stmt) and _is_effect(node)
            else node
        )

    index = layout.index(site.thread, own, threads)
    body = only_if(layout.holds(index), loop.at(index, rewrite(loop.body, rule)))
    code = unrolled(step, steps, _lanes(loop, lane, width, body, fragments, known), MOST_UNROLLED // width)
    return only_if([] if keeps_replicas else [known.simplify(each) for each in leads], code)


def _with_run_first(loop: Loop, fragments: Fragments) -> tuple[ThreadLayout, int]:
    """The loop's layout, reordered to begin with the longest run that memory can move at once."""
    layout = loop.layout
    assert layout is not None
    widths = {
        digit: math.gcd(digit.size, widest(loop, digit.axis, fragments.memory))
        for digit in layout.registers
        if digit.step == 1 and digit.axis is not None and not loop.is_pinned
    }
    if max(widths.values(), default=1) == 1:
        return layout, 1
    run = max(widths, key=widths.__getitem__)
    width = widths[run]
    rest = [
        Digit(run.size // width, run.axis, width) if digit == run else digit for digit in layout.registers
    ]
    reordered, threads = (
        replace(layout, registers=(Digit(width, run.axis, 1), *rest)),
        loop.place.site.group.count,
    )
    # An index such as `j // 2` may follow the digits of one order and not those of another.
    still_fits = all(
        fit(use, reordered, fragments.layouts[fragment], threads)
        for fragment, uses in loop.uses.items()
        for use in uses
    )
    return (reordered, width) if still_fits else (layout, 1)


def _in_turn(loop: Loop, fragments: Fragments, known: Analyzer) -> Body:
    """Threads take runs of iterations in turn, along the axis on which memory is contiguous."""
    site = loop.place.site
    rank, size = loop.team or Team(site.thread, build.index(site.group.count))
    if not loop.vars:
        return simplify_body(only_if([build.call("eq", rank, 0)], loop.body), known.fork())
    order, width = list(reversed(range(len(loop.vars)))), 1
    if not loop.is_pinned:
        order, width = preferred_order(loop, fragments.memory)
    if width > 1 and loop.size and not loop.team and transposes(loop, order[0]):
        return _by_layout(replace(loop, layout=natural_layout(loop, order, width)), fragments, known)
    extents = [build.call("max", build.cast(loop.extents[axis], int64), 0) for axis in reversed(order)]
    runs = [known.simplify(each) for each in (*extents[:-1], ceil_divide(extents[-1], width))]
    steps = known.simplify(ceil_divide(reduce(lambda a, b: build.call("mul", a, b), runs), size))
    step, lane = build.var("step"), build.var("v")
    known = known.in_loop(step, _ZERO, steps).in_loop(lane, _ZERO, build.index(width))

    *slower, run = unravel(build.call("add", build.call("mul", step, size), rank), runs)
    ordered = [*slower, build.call("add", build.call("mul", run, width), lane)]
    index = tuple(ordered[::-1][order.index(axis)] for axis in range(len(order)))
    inside = [build.call("lt", ordered[0], extents[0])]
    if width > 1:
        inside.append(build.call("lt", ordered[-1], extents[-1]))
    body = _lanes(loop, lane, width, only_if(inside, loop.at(index, loop.body)), fragments, known)
    if (count := build.as_int(steps)) is None:
        return (For(step, _ZERO, steps, body),)
    if loop.team and any(access.buffer.scope is Scope.LOCAL for access in accesses(loop.body)):
        return unrolled(step, count, body, MOST_UNROLLED // width)
    if count <= (_UNROLLED_COPY_STEPS if loop.copy else _UNROLLED_STEPS):
        return unrolled(step, count, body)
    # A compiler would unroll a constant count in full, at a high price in registers and time.
    batch, length = build.var("batch"), math.gcd(count, _BATCHED_STEPS)
    body = substitute(body, {step: build.call("add", build.call("mul", batch, length), step)})
    return (
        For(batch, _ZERO, build.index(count // length), unrolled(step, length, body), LoopKind.PIPELINED),
    )


def _lanes(loop: Loop, lane: Var, width: int, body: Body, fragments: Fragments, known: Analyzer) -> Body:
    body = simplify_body(body, known.fork())
    lanes = Lanes(lane, width, loop.place.site.model.vector_bytes, fragments.memory, loop.is_async)
    return ((width > 1 or loop.is_async) and lanes.together(body, known)) or lanes.one_by_one(body)
