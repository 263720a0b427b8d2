"""Elementwise work that reads along one axis and writes along another. A tile turns each such operand."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import Allocate, Body, BufferLoad, Expr, build
from tilery.ir.effects import memory_written
from tilery.ir.traversal import free_vars, rewrite, substitute, walk
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Axes, Axis, Fused, uses
from tilery.schedules.rules.elementwise import elementwise, output_order
from tilery.schedules.tiling import (
    Choice,
    Space,
    Tiles,
    at_point,
    element,
    fastest_axis,
    launch,
    parallel,
    power_of_two,
    store,
    tile,
    when,
)

_CPU_EDGE = 64
_GPU_EDGE = 32
_SMALLEST_EDGE = 2
# A run this long is whole sectors of memory, or nearly, so it needs no tile.
_LONG_RUN_BYTES = 64


def transpose(work: Fused, machine: Machine) -> Choice | None:
    axes = output_order(work)
    if work.folds:
        return None
    if found := _turned(work, axes):
        return _through_tiles(work, axes, (), *found, machine)
    # The last axis may stay the last, as in (batch, heads, dim) to (heads, batch, dim).
    run = Space(axes[-1:])
    if not (found := _turned(work, axes[:-1])):
        return None
    if machine.is_gpu and run.estimate * min(load.dtype.bytes for load in found[1]) < _LONG_RUN_BYTES:
        return _through_tiles(work, axes[:-1], run.axes, *found, machine)
    choice = elementwise(work, machine)
    return choice and replace(choice, rule="transpose")


def _turned(work: Fused, axes: Axes) -> tuple[Axis, list[BufferLoad]] | None:
    """An axis other than the last along which some loads run, and those loads."""
    names, written = {step.var for step in work.steps}, memory_written(work.stores)
    along = {
        load: fastest_axis(load, axes)
        for load in walk(work)
        if isinstance(load, BufferLoad)
        and uses(load, axes[-1:])
        and names.isdisjoint(free_vars(load))
        and written.isdisjoint(free_vars(load))
    }
    down = next((axis for axis in along.values() if axis not in (None, axes[-1])), None)
    return None if down is None else (down, [load for load, axis in along.items() if axis == down])


def _through_tiles(
    work: Fused, axes: Axes, run: Axes, down: Axis, turned: list[BufferLoad], machine: Machine
) -> Choice | None:
    """Each place of a tile holds one element, or a whole `run` of them."""
    depth = {axis.var: Space((axis,)).estimate for axis in run}
    place_bytes = [load.dtype.bytes * Space(run).estimate for load in turned]
    if not all(place_bytes):
        return None
    edge = (_GPU_EDGE // 2 if Space(run).estimate > 2 else _GPU_EDGE) if machine.is_gpu else _CPU_EDGE
    height, width = (min(edge, power_of_two(axis.size or edge)) for axis in (down, axes[-1]))
    if machine.is_gpu:
        # Rows of an odd length put the elements of a column in different banks.
        while machine.shared_bytes < sum(width * (height + 1) * size + 16 for size in place_bytes):
            if max(height, width) <= _SMALLEST_EDGE:
                return None
            height, width = (height // 2, width) if height > width else (height, width // 2)
    rows, columns = Tiles.of([down], height, "by"), Tiles.of(axes[-1:], width, "bx")
    batch = Tiles.of((axis for axis in axes[:-1] if axis != down), 1, "bz")
    i, j = build.var("i"), build.var("j")
    point = batch.at(0) | rows.at(i) | columns.at(j)

    body: Body = ()
    staged: dict[Expr, Expr] = {}
    for load in turned:
        # The CPU turns whole vectors as it fills the tile, and a GPU's threads turn it as they read it.
        shape, place = ((width, height + 1), (j, i)) if machine.is_gpu else ((height, width), (i, j))
        buffer = tile(f"{load.buffer.name}_tile", (*shape, *depth.values()), load.dtype)
        staged[load] = cell = element(buffer, *place, *depth)
        body += (
            Allocate(buffer),
            *parallel({j: width, i: height} | depth, (store(cell, substitute(load, point)),)),
        )
    finish = at_point(_replaced(work, staged), point)
    body += parallel({i: height, j: width} | depth, when([rows.holds(i), columns.holds(j)], finish))
    values = {"block_rows": height, "block_columns": width, "threads": machine.threads}
    return Choice("transpose", values, (launch([columns, rows, batch], body, machine),))


def _replaced(work: Fused, staged: dict[Expr, Expr]) -> Fused:
    return rewrite(work, lambda node: staged.get(node, node) if isinstance(node, BufferLoad) else node)
