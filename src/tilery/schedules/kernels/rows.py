"""Kernels that take each row through several folds and then store it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tilery.arith import Analyzer
from tilery.dtypes import int32
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    Call,
    Evaluate,
    Expr,
    Fill,
    Node,
    Reduce,
    Scope,
    Var,
    build,
)
from tilery.ir.effects import accesses, memory_read, memory_written
from tilery.ir.traversal import children, map_children, substitute, walk
from tilery.passes.guard_accesses import unproved_bounds
from tilery.schedules.machine import WIDEST_LOAD_BYTES, Machine
from tilery.schedules.normalize.forms import Axes, Fold, Fused, Stage, is_costly, uses, within
from tilery.schedules.tiling import (
    Choice,
    Point,
    Space,
    Tiles,
    element,
    fastest_axis,
    in_memory_order,
    launch,
    loop,
    loops,
    main_access,
    parallel,
    power_of_two,
    round_up,
    store,
    stores_of,
    tile,
    update,
    variable,
    when,
)

_CPU_BLOCK_ELEMENTS = 1 << 15
_CPU_STRIP_BYTES = 8192
_LEAST_PER_THREAD = 4
_MOST_KEPT_PER_THREAD = 32

Kept = dict[Var, list[Bind]]  # for the result of each fold, the values of its elements that are used again


def rows_kernel(work: Fused, machine: Machine) -> Choice:
    fold = work.folds[0]
    work = replace(work, axes=in_memory_order(work.axes, main_access(fold.term, work.axes + fold.axes)))
    runs_across_rows = fastest_axis(fold.term, work.axes + fold.axes) in work.axes
    if machine.is_gpu or runs_across_rows:
        return _rows_together(work, runs_across_rows, machine)
    return _row_by_row(work, machine)


def _row_by_row(work: Fused, machine: Machine) -> Choice:
    """On a CPU, where rows run along memory. A row stays in the cache from one pass over it to the next."""
    length = max(Space(fold.axes).estimate for fold in work.folds)
    height = max(min(_CPU_BLOCK_ELEMENTS // max(length, 1), Space(work.axes).estimate), 1)
    rows, i = Tiles.of(work.axes, height, "bx"), build.var("i")
    places: dict[Var, BufferLoad] = {}
    tiles: list[Buffer] = []

    def has_place(name: Var, axes: Axes) -> bool:
        size = Space(axes).size
        if size is not None and size * name.dtype.bytes <= machine.cache_bytes // 2:
            axes = _ordered(axes, work)
            tiles.append(build.buffer(name.name, [axis.extent for axis in axes], name.dtype, Scope.SHARED))
            places[name] = element(tiles[-1], *(axis.var for axis in axes))
        elif unused := [each for each in _outputs(work, axes, name) if each not in places.values()]:
            places[name] = unused[0]
        return name in places

    rewritten, kept = _keep_values(work, is_costly, has_place)
    body: Body = ()
    for step in rewritten.steps:
        if isinstance(step, Bind):
            body += (step,)
            continue
        total, declaration = variable(f"{step.var.name}_so_far", step.neutral)
        keeps = tuple(store(places[bind.var], bind.value) for bind in kept[step.var])
        terms = substitute((*keeps, update(total, step.op, step.masked_term)), places)
        body += (*declaration, *loops(_ordered(step.axes, work), terms), Bind(step.var, total))
    for axes, stages in _by_space(rewritten):
        body += loops(_ordered(axes, work), substitute(stores_of(stages), places))
    body = loop(i, rows.length, substitute(body, rows.at(i)))
    values = {"block_rows": height, "keeps_row": bool(places)}
    return Choice("reduction", values, (launch([rows], (*map(Allocate, tiles), *body), machine),))


def _outputs(work: Fused, axes: Axes, name: Var) -> Iterator[BufferLoad]:
    """The elements of outputs that can hold `name` until their own values replace it."""
    known = within(work.axes + axes, Analyzer())
    for stage in work.stores:
        cell = BufferLoad(stage.store.buffer, stage.store.indices)
        is_whole = (stage.axes, stage.guard, cell.dtype) == (axes, build.TRUE, name.dtype)
        if is_whole and cell.buffer.data not in memory_read(work):
            if not unproved_bounds(cell.buffer, cell.indices, known):
                yield cell


def _rows_together(work: Fused, runs_across_rows: bool, machine: Machine) -> Choice:
    """A block takes a tile of several rows at each step, and keeps partial results for its elements."""
    height, width, threads = _tile_sizes(work, runs_across_rows, machine)
    rows, i, j = Tiles.of(work.axes, height, "bx"), build.var("i"), build.var("j")
    order = {j: width, i: height} if runs_across_rows else {i: height, j: width}
    tiles: list[Buffer] = []

    def new_tile(name: str, var: Var, *, per_row: bool) -> BufferLoad:
        extents = {i: height} if per_row else order
        tiles.append(
            tile(name, list(extents.values()), var.dtype, Scope.SHARED if per_row else Scope.FRAGMENT)
        )
        return element(tiles[-1], *extents)

    def over(axes: Axes, make: Callable[[Point], Body]) -> Body:
        axes = _ordered(axes, work)
        if not machine.is_gpu:
            return loops(axes, loop(i, rows.length, make(rows.at(i))))
        if width == 1:
            return loops(axes, parallel({i: height}, when([rows.holds(i)], make(rows.at(i)))))
        steps = Tiles.of(axes, width, "ko")
        body = when([rows.holds(i), steps.holds(j)], make(rows.at(i) | steps.at(j)))
        return loops((replace(axes[0], var=steps.counter, extent=steps.count),), parallel(order, body))

    def has_place(name: Var, axes: Axes) -> bool:
        return width > 1 and (Space(axes).size or math.inf) <= width

    work_left, kept = _keep_values(work, lambda value: bool(accesses(value)), has_place)
    names: dict[Var, Expr] = {
        step.var: new_tile(step.var.name, step.var, per_row=True) for step in work_left.steps
    }
    names |= {
        bind.var: new_tile(bind.var.name, bind.var, per_row=False) for each in kept.values() for bind in each
    }

    def placed(body: Body) -> Callable[[Point], Body]:
        return lambda point: substitute(body, names | point)

    def per_row(body: Body) -> Body:
        return parallel({i: height}, when([rows.holds(i)], placed(body)(rows.at(i))))

    body: Body = ()
    for step in work_left.steps:
        cell = names[step.var]
        assert isinstance(cell, BufferLoad)
        if isinstance(step, Bind):
            body += per_row((store(cell, step.value),))
            continue
        partial = cell if width == 1 else new_tile(f"{step.var.name}_partial", step.var, per_row=False)
        keeps = tuple(store(names[bind.var], bind.value) for bind in kept[step.var])  # type: ignore[arg-type]
        body += (
            Fill(build.whole(partial.buffer), step.neutral),
            *over(step.axes, placed((*keeps, update(partial, step.op, step.masked_term)))),
        )
        if width > 1:
            body += (
                Reduce(step.op, build.whole(partial.buffer), build.whole(cell.buffer), list(order).index(j)),
            )
    if machine.is_gpu and not memory_written(work.stores).isdisjoint(memory_read(work.steps)):
        # Another thread may have read what this one overwrites, and nothing else orders global memory.
        body += (Evaluate(Call("sync_threads", (), int32)),)
    for axes, stages in _by_space(work_left):
        body += over(axes, placed(stores_of(stages))) if axes else per_row(stores_of(stages))
    values = {
        "block_rows": height,
        "block_columns": width,
        "keeps_row": any(kept.values()),
        "threads": threads,
    }
    return Choice("reduction", values, (launch([rows], (*map(Allocate, tiles), *body), machine, threads),))


def _tile_sizes(work: Fused, runs_across_rows: bool, machine: Machine) -> tuple[int, int, int]:
    """The rows and columns of a tile, and the threads of a block."""
    rows = Space(work.axes).estimate
    widest = max((step.var.dtype for step in work.steps), key=lambda dtype: dtype.bytes)
    if not machine.is_gpu:
        return max(min(_CPU_STRIP_BYTES // widest.bytes, rows), 1), 1, 1
    longest = max((Space(fold.axes) for fold in work.folds), key=lambda space: space.estimate)
    # With less than a whole load for each thread, some would have none.
    largest = max((access.buffer.dtype.bytes for access in accesses(tuple(work.folds))), default=widest.bytes)
    threads, each = machine.threads, max(WIDEST_LOAD_BYTES // largest, _LEAST_PER_THREAD)
    while True:
        if runs_across_rows:
            height = min(machine.warp, threads, power_of_two(rows))
            width = min(threads // height, power_of_two(longest.estimate))
        elif longest.size is not None and longest.size <= threads * _MOST_KEPT_PER_THREAD:
            width = min(power_of_two(longest.size), round_up(longest.size, threads))
            height = min(max(threads * each // width, 1), threads, power_of_two(rows))
        else:
            height, width = 1, threads * each
        per_row = sum(round_up(height * step.var.dtype.bytes, 16) for step in work.steps)
        # Some targets cannot reuse the memory of one dtype for another.
        dtypes = {fold.var.dtype for fold in work.folds}
        exchanged = sum(machine.reduction_bytes(threads, dtype) for dtype in dtypes)
        if threads == 1 or per_row + exchanged <= machine.shared_bytes:
            return height, width, threads
        threads //= 2


def _ordered(axes: Axes, work: Fused) -> Axes:
    return in_memory_order(axes, main_access(work, axes))


def _by_space(work: Fused) -> list[tuple[Axes, list[Stage]]]:
    spaces = dict.fromkeys(stage.axes for stage in work.stores)
    return [(axes, [stage for stage in work.stores if stage.axes == axes]) for axes in spaces]


def _keep_values(
    work: Fused, is_worth_keeping: Callable[[Expr], bool], has_place: Callable[[Var, Axes], bool]
) -> tuple[Fused, Kept]:
    """Name the largest parts of each fold's term that a later pass over the row would compute again."""
    parts: list[Any] = [*work.steps, *work.stores]
    kept: Kept = {}
    for at in range(len(work.steps)):
        fold = parts[at]
        if not isinstance(fold, Fold):
            continue
        kept[fold.var] = []
        pending: list[Node] = [fold.term]
        while pending:
            value = pending.pop()
            later = [each for each in parts[at + 1 :] if getattr(each, "axes", None) == fold.axes]
            if not (isinstance(value, Expr) and uses(value, fold.axes) and is_worth_keeping(value)):
                continue
            name = build.var("row", value.dtype)
            if any(node == value for node in walk(tuple(later))) and has_place(name, fold.axes):
                kept[fold.var].append(Bind(name, value))
                parts = [
                    _named(each, value, name) if each is parts[at] or each in later else each
                    for each in parts
                ]
            elif not isinstance(value, BufferLoad):
                pending += children(value)
    count = len(work.steps)
    return Fused(work.axes, tuple(parts[:count]), tuple(parts[count:])), kept


def _named(node: Node, value: Expr, name: Var) -> Node:
    return name if node == value else map_children(node, lambda part: _named(part, value, name))
