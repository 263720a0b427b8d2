"""Work without any fold: each block takes a piece of the output that is contiguous, or has long rows."""

from __future__ import annotations

from tilery.ir import build
from tilery.ir.effects import own_accesses
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Axes, Fused
from tilery.schedules.tiling import (
    Choice,
    Space,
    Tiles,
    at_point,
    in_memory_order,
    launch,
    loop,
    parallel,
    power_of_two,
    when,
)

_CPU_BLOCK_ELEMENTS = 16384
_CPU_DYNAMIC_ROWS = 16
_ELEMENTS_PER_THREAD = 8


def output_order(work: Fused) -> Axes:
    return in_memory_order(work.axes, own_accesses(work.stores[-1].store)[0])


def elementwise(work: Fused, machine: Machine) -> Choice | None:
    if work.folds:
        return None
    axes = output_order(work)
    length = Space(axes[-1:]).size
    if machine.is_gpu:
        block = machine.threads * _ELEMENTS_PER_THREAD
        cut = len(axes) - 1 if axes and length is not None and length % machine.warp == 0 else 0
        width = min(block, power_of_two(Space(axes[cut:]).estimate))
        height = min(block // width, power_of_two(Space(axes[:cut]).estimate))
    else:
        cut, width = max(len(axes) - 1, 0), max(min(length or _CPU_BLOCK_ELEMENTS, _CPU_BLOCK_ELEMENTS), 1)
        height = _CPU_DYNAMIC_ROWS if length is None else _CPU_BLOCK_ELEMENTS // width
        height = max(min(height, Space(axes[:cut]).estimate), 1)
    rows, columns = Tiles.of(axes[:cut], height, "by"), Tiles.of(axes[cut:], width, "bx")
    i, j = build.var("i"), build.var("j")
    point = at_point(work, rows.at(i) | columns.at(j))
    if machine.is_gpu:
        body = parallel({i: height, j: width}, when([rows.holds(i), columns.holds(j)], point))
    else:
        body = loop(i, rows.length, loop(j, columns.length, point))
    values = {"block_rows": height, "block_columns": width, "threads": machine.threads}
    return Choice("elementwise", values, (launch([columns, rows], body, machine),))
