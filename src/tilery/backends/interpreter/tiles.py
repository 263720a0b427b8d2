"""Tile operations. Each is a load and a store over lanes that have further axes for the tile's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from tilery import dtypes
from tilery.backends.interpreter import access, operators
from tilery.backends.interpreter.expressions import bound, evaluate
from tilery.backends.interpreter.independence import PER_THREAD
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import (
    Lanes,
    Ramp,
    Shape,
    Taint,
    Value,
    Vector,
    both,
    collapse,
    extend,
    is_uniform,
    largest,
    mask_of,
    merge_taints,
    position,
)
from tilery.dtypes import DType, is_narrow_float
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Buffer, Copy, Expr, Fill, Gemm, Reduce, Region, Scan


class _Tile(NamedTuple):
    """The elements of an operand, for each lane that runs the operation."""

    buffer: Buffer
    indices: list[Value]
    lanes: Lanes
    extents: Shape


def _tiles(
    block: Block, lanes: Lanes, regions: Sequence[tuple[Region, Sequence[int]]], scalar: Value | None = None
) -> list[_Tile]:
    """Each region comes with the axes that the operation runs over, in the order in which it wants them."""
    is_shared = scalar is None or is_uniform(scalar)
    operands = []
    for region, axes in regions:
        starts = [bound(block, start, lanes) for start in region.starts]
        extents = [bound(block, region.extents[axis], lanes) for axis in axes]
        numbers = [each.base for each in starts + extents if isinstance(each, Ramp) and not each.steps]
        is_shared = (
            is_shared and len(numbers) == len(starts + extents) and region.buffer.scope not in PER_THREAD
        )
        operands.append((region.buffer, axes, starts, extents, numbers))
    if is_shared:
        return [
            _Tile(buffer, *_shared_box(tuple(axes), *numbers)) for buffer, axes, _, _, numbers in operands
        ]
    return [
        _Tile(buffer, *_box(axes, starts, extents, lanes)) for buffer, axes, starts, extents, _ in operands
    ]


@lru_cache(maxsize=1024)
def _shared_box(axes: Shape, *starts_and_extents: int) -> tuple[list[Value], Lanes, Shape]:
    bounds: list[Value] = [
        Ramp(min(n, int(dtypes.int64.max_value)), dtypes.int64) for n in starts_and_extents
    ]
    rank = len(bounds) - len(axes)
    return _box(axes, bounds[:rank], bounds[rank:], Lanes(()))


def _box(
    axes: Sequence[int], starts: list[Value], extents: list[Value], runners: Lanes
) -> tuple[list[Value], Lanes, Shape]:
    shape = tuple([largest(extent, runners) for extent in extents])
    lanes = runners.extended(shape)
    if 0 in shape:
        return [], lanes.only(False), shape
    indices = [extend(start, lanes.shape) for start in starts]
    for number, (axis, extent) in enumerate(zip(axes, extents, strict=True)):
        offset = position(len(runners.shape) + number, lanes.shape)
        start = operators.convert(indices[axis], dtypes.int64)
        indices[axis] = operators.apply("add", (start, offset), dtypes.int64, dtypes.int64)
        if not is_uniform(extent):
            lanes = lanes.only(both(lanes.mask, mask_of(offset.array < extend(extent, lanes.shape).array)))
    return indices, lanes, shape


def _fill_out(array: Array, tile: _Tile) -> Array:
    """`array` with every axis of the lanes, and with the tile's own at their full extents."""
    leading = len(tile.lanes.shape) - len(tile.extents)
    shape = (array.shape[:leading] if array.ndim else (1,) * leading) + tile.extents
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _load(block: Block, tile: _Tile, lanes: Lanes | None = None) -> Vector:
    lanes = lanes or tile.lanes
    if lanes.mask is False:
        return Vector(np.zeros(lanes.shape, tile.buffer.dtype.numpy))
    value = access.load(block, tile.buffer, tile.indices, lanes, block.span)
    # What inactive lanes read must not spread along the tile's axes.
    taint = None if value.taint is None else _fill_out(np.asarray(value.taint * lanes.mask), tile)
    return Vector(_fill_out(value.array, tile), taint)


def _store(block: Block, tile: _Tile, value: Value) -> None:
    if tile.lanes.mask is not False:
        access.store(
            block, tile.buffer, tile.indices, operators.convert(value, tile.buffer.dtype), tile.lanes
        )


def _scalar(block: Block, node: Expr, lanes: Lanes) -> Value:
    return collapse(evaluate(block, node, lanes), node.dtype, lanes)


def _accumulator_dtype(dtype: DType) -> DType:
    return dtypes.float32 if is_narrow_float(dtype) else dtype


def copy(block: Block, node: Copy, lanes: Lanes) -> None:
    src, dst = _tiles(block, lanes, [(node.src, node.src.axes), (node.dst, node.dst.axes)])
    if dst.lanes.mask is False:
        return
    value = operators.convert(_load(block, src), dst.buffer.dtype)
    if node.atomic is None:
        _store(block, dst, value)
    else:
        access.update(block, node.atomic, dst.buffer, dst.indices, value, dst.lanes)


def fill(block: Block, node: Fill, lanes: Lanes) -> None:
    value = _scalar(block, node.value, lanes)
    (dst,) = _tiles(block, lanes, [(node.dst, node.dst.axes)], value)
    _store(block, dst, extend(value, dst.lanes.shape))


def gemm(block: Block, node: Gemm, lanes: Lanes) -> None:
    def matrix(region: Region, transpose: bool = False) -> tuple[Region, Sequence[int]]:
        last = len(region.starts) - 1
        return region, (last, last - 1) if transpose else (last - 1, last)

    clear = _scalar(block, node.clear, lanes)
    block.require_defined(clear.taint, lanes.mask, "clear_accum")
    regions = [matrix(node.a, node.transpose_a), matrix(node.b, node.transpose_b), matrix(node.c)]
    a_tile, b_tile, c_tile = _tiles(block, lanes, regions, clear)
    dtype = _accumulator_dtype(c_tile.buffer.dtype)
    a, b = (operators.convert(_load(block, tile), dtype) for tile in (a_tile, b_tile))
    taint = merge_taints(_fold_taint(a.taint, -1), _fold_taint(b.taint, -2))
    total: Value = Vector(_multiply(a.array, b.array, node.a.buffer.dtype, node.b.buffer.dtype), taint)
    adds = both(c_tile.lanes.mask, mask_of(np.asarray(~extend(clear, c_tile.lanes.shape).array)))
    if adds is not False:
        old = operators.convert(_load(block, c_tile, c_tile.lanes.only(adds)), dtype)
        added = operators.apply("add", (old, total), dtype, dtype)
        total = added if adds is True else Vector(np.where(adds, added.array, total.array), added.taint)
    _store(block, c_tile, total)


def _fold_taint(taint: Taint, axis: int) -> Taint:
    return None if taint is None else taint.max(axis=axis, keepdims=True, initial=0)


@cache
def _largest_product(a: DType, b: DType) -> float:
    if a.is_float or b.is_float:
        return math.inf
    return max(a.max_value, -a.min_value) * max(b.max_value, -b.min_value)


def _multiply(a: Array, b: Array, a_source: DType, b_source: DType) -> Array:
    # BLAS is exact for integers while every partial sum fits float64's mantissa.
    if a.dtype.kind in "iu" and a.shape[-1] * _largest_product(a_source, b_source) < 1 << 53:
        signed = f"i{a.itemsize}"
        product = a.astype(signed).astype(np.float64) @ b.astype(signed).astype(np.float64)
        return product.astype(np.int64).astype(a.dtype)
    return a @ b


def _fold_input(block: Block, op: str, src: _Tile, dst: Buffer, absolute: bool = False) -> Vector:
    value: Value = _load(block, src)
    if absolute and src.buffer.dtype.kind != "bool":
        # The most negative integer has no absolute value in its own type.
        wide = dst.dtype if dst.dtype.is_float else dtypes.int64
        signed = wide if src.buffer.dtype.kind == "int" else src.buffer.dtype
        value = operators.apply("abs", (operators.convert(value, signed),), signed, signed)
    dtype = _accumulator_dtype(dst.dtype)
    value = operators.convert(operators.convert(value, dst.dtype), dtype)
    if isinstance(src.lanes.mask, bool):
        return Vector(value.array, value.taint)
    return Vector(operators.neutralize(op, value.array, src.lanes.mask, dtype), value.taint)


def reduce(block: Block, node: Reduce, lanes: Lanes) -> None:
    kept = [axis for axis in node.src.axes if axis != node.axis]
    src, dst = _tiles(block, lanes, [(node.src, [*kept, node.axis]), (node.dst, node.dst.axes)])
    dtype = _accumulator_dtype(dst.buffer.dtype)
    value = _fold_input(block, node.op, src, dst.buffer, node.absolute)
    taint = None if value.taint is None else np.asarray(value.taint.max(axis=-1, initial=0))
    result: Value = Vector(operators.reduce(node.op, value.array, dtype), taint)
    if not node.clear:
        result = operators.apply(node.op, (operators.convert(_load(block, dst), dtype), result), dtype, dtype)
    _store(block, dst, result)


def scan(block: Block, node: Scan, lanes: Lanes) -> None:
    pairs = dict(zip(node.src.axes, node.dst.axes, strict=True))
    # The scanned axis goes last. If its extent is the constant 1, it is paired with none.
    order = sorted(pairs, key=lambda axis: axis == node.axis)
    src, dst = _tiles(block, lanes, [(node.src, order), (node.dst, [pairs[axis] for axis in order])])
    value = _fold_input(block, node.op, src, dst.buffer)
    along = slice(None, None, -1 if node.reverse else 1) if node.axis in pairs else None
    back = along or 0
    array = operators.scan(node.op, value.array[..., along], _accumulator_dtype(dst.buffer.dtype))
    taint = (
        None if value.taint is None else np.maximum.accumulate(value.taint[..., along], axis=-1)[..., back]
    )
    _store(block, dst, Vector(array[..., back], taint))
