"""Folds over each row, and whatever is computed from them: softmax and norms are one kernel."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import Allocate, BufferLoad, BufferStore, Scope, build
from tilery.ir.traversal import substitute
from tilery.schedules.contraction import contraction_of
from tilery.schedules.kernels.rows import row_by_row, rows_together
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Axis, Fold, Fused, Stage
from tilery.schedules.tiling import Choice, Space, ceildiv, fastest_axis, in_memory_order, main_access, scaled

# With so few rows, and so long ones, blocks share each row.
_FEW_ROWS = 32
_CHUNK_ELEMENTS = 1 << 15


def reduction(work: Fused, machine: Machine) -> Choice | None:
    products = [contraction_of(work, fold) for fold in work.folds]
    if not products or any(product and product.rows for product in products):
        return None  # A matrix product is better off as a kernel of its own.
    if split := _in_chunks(work):
        partial, first, second = split
        chunks, whole = _kernel(first, machine), _kernel(second, machine)
        return replace(chunks, body=(partial, *chunks.body, *whole.body))
    return _kernel(work, machine)


def _kernel(work: Fused, machine: Machine) -> Choice:
    fold = work.folds[0]
    work = replace(work, axes=in_memory_order(work.axes, main_access(fold.term, work.axes + fold.axes)))
    runs_across_rows = fastest_axis(fold.term, work.axes + fold.axes) in work.axes
    if machine.is_gpu or runs_across_rows:
        return rows_together(work, runs_across_rows, machine)
    return row_by_row(work, machine)


def _in_chunks(work: Fused) -> tuple[Allocate, Fused, Fused] | None:
    """One long fold as folds of its chunks, and a fold of those. The chunks depend on the shape alone."""
    fold, *others = work.folds
    rows, length = Space(work.axes).size, Space(fold.axes).size
    is_long = rows == 1 if length is None else rows is not None and length >= 4 * _CHUNK_ELEMENTS
    is_alone = not others and not any(store.axes for store in work.stores) and work.steps[0] is fold
    if not (is_long and is_alone) or (rows or 0) > _FEW_ROWS:
        return None
    first, *rest = in_memory_order(fold.axes, main_access(fold.term, fold.axes))
    size = max(_CHUNK_ELEMENTS // max(Space(tuple(rest)).estimate, 1), 1)
    chunk = Axis(build.var("chunk"), ceildiv(first.extent, size))
    part = Axis(build.var(first.var.name), build.index(size))
    position = scaled(chunk.var, size, part.var)
    inner = substitute(replace(fold, axes=tuple(rest)), {first.var: position})
    mask = build.all_of([build.call("lt", position, first.extent), inner.mask])
    axes = (*work.axes, chunk)
    partial = build.buffer("partial", [axis.extent for axis in axes], fold.var.dtype, Scope.GLOBAL)
    cell = BufferLoad(partial, tuple(axis.var for axis in axes))
    chunks = Fused(
        axes,
        (replace(inner, axes=(part, *rest), mask=mask),),
        (Stage((), build.TRUE, BufferStore(partial, cell.indices, fold.var)),),
    )
    whole = replace(work, steps=(Fold(fold.var, fold.op, (chunk,), cell), *work.steps[1:]))
    return Allocate(partial), chunks, whole
