"""Loads, stores and atomics for all lanes at once, with every check that they need."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilery import dtypes
from tilery.backends.interpreter import operators
from tilery.backends.interpreter.cells import Cells, Strided, addresses
from tilery.backends.interpreter.independence import PER_THREAD
from tilery.backends.interpreter.memory import Definedness, Origins, Storage, View
from tilery.backends.interpreter.races import BlockHistory, Use
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import (
    Lanes,
    Mask,
    Ramp,
    Shape,
    Taint,
    Value,
    Vector,
    both,
    invert,
    mask_of,
    pick,
    row_major_strides,
    value_of,
)
from tilery.errors import KernelError, Span
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Buffer, Scope


def allocate(block: Block, buffer: Buffer, shape: Shape, lanes: Lanes) -> None:
    rows = math.prod(lanes.shape) if buffer.scope in PER_THREAD else None
    try:
        raw = np.zeros((rows or 1) * math.prod(shape) * buffer.dtype.bytes, np.uint8)
    except (MemoryError, ValueError):
        message = f"there is not enough memory for {buffer.name}, of shape {shape}"
        raise KernelError(message, kind="out_of_memory", hint="allocate a smaller tile") from None
    cell_bytes = block.run.cell_bytes[buffer.data]
    definedness = Definedness(raw.nbytes // cell_bytes, cell_bytes)
    block.storages[buffer.data] = Storage(raw, 0, cell_bytes, definedness, rows, lanes.iteration is not None)
    declare(block, buffer, shape, row_major_strides(shape))


def declare(block: Block, buffer: Buffer, shape: Shape, element_strides: Shape) -> None:
    storage = block.storages[buffer.data]
    width = buffer.dtype.bytes // storage.cell_bytes
    view = block.views[buffer] = View(buffer, storage, shape, tuple([n * width for n in element_strides]))
    if not view.fits():
        raise KernelError(
            f"the view {buffer.name}, of shape {shape}, reaches outside the memory that it views",
            kind="out_of_bounds",
            hint="make the view no larger than the buffer that it views",
        )


def _locate(block: Block, view: View, indices: Sequence[Value], lanes: Lanes) -> tuple[Cells, Mask]:
    """A valid cell for every lane, and the lanes whose indices are inside the buffer."""
    storage = view.storage
    if view.origins is not None:
        return _locate_from_pointer(block, view, view.origins, indices, lanes), True
    if storage.rows is not None:
        row = lanes.row if storage.rows_are_iterations else lanes.thread
        assert row is not None
        indices = [row, *indices]
    offset = storage.origin
    strides: list[int] = []
    for index, extent, stride in zip(indices, view.shape, view.strides, strict=True):
        if not isinstance(index, Ramp) or index.low < 0 or index.high >= extent:
            return _locate_each(block, view, indices, lanes)
        offset += index.base * stride
        if index.steps:
            strides = strides or [0] * len(index.steps)
            for axis, step in enumerate(index.steps):
                strides[axis] += step * stride
    shape = [lanes.shape[axis] if stride else 1 for axis, stride in enumerate(strides)]
    return Strided(offset, tuple(shape), tuple(strides)), True


def _locate_each(block: Block, view: View, indices: Sequence[Value], lanes: Lanes) -> tuple[Cells, Mask]:
    cells = np.asarray(view.storage.origin, np.int64)
    inside: Mask = True
    for index, extent, stride in zip(indices, view.shape, view.strides, strict=True):
        if index.taint is not None:
            block.require_defined(index.taint, lanes.mask, f"an index of {view.buffer.name}")
        positions = index.array.astype(np.int64, copy=False)
        within = mask_of(np.asarray(positions.view(np.uint64) < extent))
        if within is not True:
            positions, inside = positions * within, both(inside, within)
        cells = cells + positions * stride
    if inside is not True and (view.buffer.scope is not Scope.GLOBAL or block.run.is_thread_level):
        if (outside := both(lanes.mask, invert(inside))) is not False:
            first = int(view.storage.rows is not None)
            element = [int(pick(index.array, outside, lanes.shape)[0]) for index in indices[first:]]
            name = view.buffer.name
            raise KernelError(
                f"{name}{element} is out of range: {name} has shape {view.shape[first:]}",
                kind="out_of_bounds",
                hint="guard the access with an `if`: in a thread-level kernel, none is guarded for you"
                if block.run.is_thread_level
                else "guard the access with an `if`, or allocate a larger tile; "
                "only accesses to global tensors are guarded for you",
            )
    return np.asarray(cells), inside


def _locate_from_pointer(
    block: Block, view: View, origins: Origins, indices: Sequence[Value], lanes: Lanes
) -> Cells:
    assert lanes.thread is not None
    thread = lanes.thread.array
    cells = addresses(_locate_each(block, view, indices, lanes)[0]) + origins.offsets[thread]
    within = (cells >= 0) & (cells + view.width <= origins.slot_cells)
    if (outside := both(lanes.mask, mask_of(~within))) is not False:
        element = [int(pick(index.array, outside, lanes.shape)[0]) for index in indices]
        raise KernelError(
            f"{view.buffer.name}{element} is outside {origins.owner}, which its pointer points into",
            kind="out_of_bounds",
            hint="check the pointer's offset and the view's shape",
        )
    return np.asarray(origins.starts[thread] + cells * within)


def _note(
    block: Block, use: Use, view: View, cells: Cells, lanes: Lanes, stored: Array | None, span: Span | None
) -> None:
    """Show an access by the active lanes to the race detectors that watch its memory."""
    log = block.logs.get(view.buffer.data) if block.logs else None
    history = view.storage.history
    if history is not None and not isinstance(history, BlockHistory):
        history.observe(block, use, view, cells, lanes, stored)
        history = history.between_clusters
    if log is not None or (history is not None and not _is_direct(cells, lanes.mask, stored)):
        cells = pick(addresses(cells), lanes.mask, lanes.shape)
        stored = None if stored is None else pick(stored, lanes.mask, lanes.shape)
        if log is not None:
            assert lanes.iteration is not None
            log.note(use, view, cells, pick(lanes.iteration.array, lanes.mask, lanes.shape), stored, span)
    if history is not None:
        history.note(use, view, cells, stored, span)


def _is_direct(cells: Cells, mask: Mask, values: Array | None) -> bool:
    """Whether `values` can be assigned to `cells` as they are: every lane that differs has its own cell."""
    if mask is not True or not isinstance(cells, Strided):
        return False
    if values is not None and values.ndim and values.shape != cells.shape:
        if not cells.shape or any(n > extent for n, extent in zip(values.shape, cells.shape, strict=True)):
            return False
    return len(cells.shape) < 2 or cells.is_injective()


def _read(block: Block, view: View, cells: Cells, span: Span | None) -> tuple[Array, Taint]:
    definedness = view.storage.definedness
    taint = None if definedness is None else definedness.get(cells, view.width)
    if taint is not None:
        taint = np.where(taint < 0, np.int32(block.run.taint_for(span, view.buffer)), taint)
    return view.data.get(cells), taint


def _write(view: View, cells: Cells, array: Array, taint: Taint) -> None:
    view.data.set(cells, array)
    if view.storage.definedness is not None:
        view.storage.definedness.set(cells, view.width, taint)


def load(block: Block, buffer: Buffer, indices: Sequence[Value], lanes: Lanes, span: Span | None) -> Value:
    view = block.views[buffer]
    cells, inside = _locate(block, view, indices, lanes)
    active = both(lanes.mask, inside)
    if active is False:
        return value_of(np.zeros((), buffer.dtype.numpy), buffer.dtype)
    if block.logs or view.storage.history is not None:
        _note(block, Use.READ, view, cells, lanes.only(active), None, span)
    array, taint = _read(block, view, cells, span)
    if inside is not True:
        array = np.where(inside, array, np.zeros((), array.dtype))
        taint = None if taint is None else taint * inside
    return value_of(array, buffer.dtype, taint)


def _taint_to_keep(block: Block, buffer: Buffer, taint: Taint, active: Mask) -> Taint:
    if taint is not None and buffer.scope is Scope.GLOBAL:
        block.require_defined(taint, active, f"the value stored to {buffer.name}")
        return None
    return taint


def store(block: Block, buffer: Buffer, indices: Sequence[Value], value: Value, lanes: Lanes) -> None:
    """Where several lanes store to one element, the last of them wins."""
    view = block.views[buffer]
    cells, inside = _locate(block, view, indices, lanes)
    active = both(lanes.mask, inside)
    if active is False:
        return
    array, taint = value.array, _taint_to_keep(block, buffer, value.taint, active)
    if block.logs or view.storage.history is not None:
        _note(block, Use.STORE, view, cells, lanes.only(active), array, block.span)
    if not _is_direct(cells, active, array) or (taint is not None and not _is_direct(cells, active, taint)):
        cells, array = pick(addresses(cells), active, lanes.shape), pick(array, active, lanes.shape)
        taint = None if taint is None else pick(taint, active, lanes.shape)
    _write(view, cells, array, taint)


def update(
    block: Block, op: str, buffer: Buffer, indices: Sequence[Value], value: Value, lanes: Lanes
) -> Value:
    """Apply an atomic once for each lane, in lane order, and give each what its element held before."""
    view, dtype = block.views[buffer], buffer.dtype
    cells, inside = _locate(block, view, indices, lanes)
    active = both(lanes.mask, inside)
    previous = np.zeros(lanes.shape, dtype.numpy)
    if active is False:
        return Vector(previous)
    _note(block, Use.ATOMIC, view, cells, lanes.only(active), None, block.span)
    if _is_direct(cells, active, previous) and cells.shape == lanes.shape:
        old = Vector(*_read(block, view, cells, block.span))
        new = operators.updated(op, old, value, dtype)
        _write(view, cells, new.array, _taint_to_keep(block, buffer, new.taint, True))
        return old

    cells = pick(addresses(cells), active, lanes.shape)
    chosen = np.broadcast_to(active, lanes.shape)
    starts, start_taint = _read(block, view, cells, block.span)
    operands = pick(value.array, active, lanes.shape)
    previous[chosen], after = operators.fold_in_order(op, cells, starts, operands, dtype)
    previous_taint = after_taint = None
    if start_taint is not None or value.taint is not None:
        clean = np.zeros((), np.int32)
        previous_taint = np.zeros(lanes.shape, np.int32)
        previous_taint[chosen], after_taint = operators.fold_in_order(
            op if op in ("load", "exchange") else "max",
            cells,
            np.broadcast_to(clean if start_taint is None else start_taint, cells.shape),
            pick(clean if value.taint is None else value.taint, active, lanes.shape),
            dtypes.int32,
        )
    _write(view, cells, after, _taint_to_keep(block, buffer, after_taint, True))
    return Vector(previous, previous_taint)
