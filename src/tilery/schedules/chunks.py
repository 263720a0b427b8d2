"""A long fold as two kernels: one folds chunks of it, and one folds their results.

The chunks depend on the shapes alone, so the bits do not depend on the number of threads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilery.ir import Allocate, BufferLoad, BufferStore, Scope, build
from tilery.ir.traversal import substitute
from tilery.schedules.normalize.forms import Axis, Fold, Fused, Stage
from tilery.schedules.tiling import Point, Tiles


class Chunks(NamedTuple):
    partial: Allocate
    first: Fused  # whose first axis counts the chunks
    second: Fused
    point: Point  # where `first` is along the axis that was cut


def in_chunks(work: Fused, axis: Axis, size: int, *, is_masked: bool) -> Chunks:
    """`work` has one fold, which uses no other step. The last chunk is masked, or else shorter."""
    (fold,) = work.folds
    tiles, offset = Tiles.of([axis], size, "chunk"), build.var(axis.var.name)
    chunk, point = Axis(tiles.counter, tiles.count), tiles.at(offset)
    part = Axis(offset, build.index(size) if is_masked else tiles.length)
    term, mask = substitute((fold.term, fold.mask), point)
    mask = build.all_of([tiles.holds(offset), mask]) if is_masked else mask
    inner = Fold(fold.var, fold.op, tuple(part if each == axis else each for each in fold.axes), term, mask)

    axes = (chunk, *work.axes)
    partial = build.buffer("partial", [each.extent for each in axes], fold.var.dtype, Scope.GLOBAL)
    cell = BufferLoad(partial, tuple(each.var for each in axes))
    first = Fused(axes, (inner,), (Stage((), build.TRUE, BufferStore(partial, cell.indices, fold.var)),))
    whole = Fold(fold.var, fold.op, (chunk,), cell)
    second = replace(work, steps=tuple(whole if step is fold else step for step in work.steps))
    return Chunks(Allocate(partial), first, second, point)
