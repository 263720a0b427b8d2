"""Values across lanes: the threads of a block, the iterations of a `Parallel`, or a tile's elements.

An array here has either no axes, when all lanes agree, or one axis for each of the lanes' own, of that
extent or of 1. What an inactive lane holds is arbitrary.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilery import dtypes
from tilery.dtypes import DType
from tilery.ir.evaluate import Array

Shape = tuple[int, ...]

# True for all lanes and False for none; an array only for a true mixture.
Mask = bool | Array

# For each lane, 0 if the value is defined, else the number of the read that took it from fresh memory.
Taint = Array | None


class Vector:
    """Any value."""

    __slots__ = ("array", "taint")

    def __init__(self, array: Array, taint: Taint = None) -> None:
        self.array = array
        self.taint = taint


class Ramp:
    """The integers `base + sum(steps[axis] * position[axis])`, none of which has wrapped.

    Indices of this form select a strided view, and their bounds are known without looking at a lane.
    With no steps it is one integer, which is much cheaper than a NumPy scalar.
    """

    __slots__ = ("_array", "base", "dtype", "high", "low", "shape", "steps")
    taint = None

    def __init__(self, base: int, dtype: DType, steps: Shape = (), shape: Shape = ()) -> None:
        self.base = self.low = self.high = base
        self.dtype = dtype
        self.steps = steps
        self.shape = shape
        self._array: Array | None = None
        for axis, step in enumerate(steps):
            if step > 0:
                self.high += step * (shape[axis] - 1)
            else:
                self.low += step * (shape[axis] - 1)

    @property
    def array(self) -> Array:
        if self._array is None:
            if self.steps:
                self._array = grid(self.base, self.steps, self.shape).astype(self.dtype.numpy, copy=False)
            else:
                self._array = np.asarray(self.base, self.dtype.numpy)
        return self._array


Value = Vector | Ramp


def grid(base: int, steps: Shape, shape: Shape) -> Array:
    """`base + sum(steps[axis] * position[axis])` in int64, with an extent of 1 where a step is 0."""
    total = np.array(base, np.int64, ndmin=len(shape))
    for axis, step in enumerate(steps):
        if step:
            positions = np.arange(0, step * shape[axis], step)
            total = total + positions.reshape((-1,) + (1,) * (len(shape) - axis - 1))
    return total


def position(axis: int, shape: Shape, dtype: DType = dtypes.int64) -> Ramp:
    """Each lane's coordinate along `axis`."""
    return Ramp(0, dtype, tuple([int(other == axis) for other in range(len(shape))]), shape)


def row_major_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def numbering(shape: Shape) -> Ramp:
    """Each lane's number, in row-major order."""
    return Ramp(0, dtypes.int64, row_major_strides(shape), shape)


def value_of(array: Array, dtype: DType, taint: Taint = None) -> Value:
    if array.ndim == 0 and taint is None and dtype.is_integer:
        return Ramp(int(array), dtype)
    return Vector(array, taint)


def merge_taints(a: Taint, b: Taint) -> Taint:
    return b if a is None else a if b is None else np.asarray(np.maximum(a, b))


class Lanes(NamedTuple):
    shape: Shape
    mask: Mask = True
    # The thread that runs each lane; None where nothing needs to know.
    thread: Value | None = None
    # The row of per-thread memory that is allocated here, for each lane.
    row: Value | None = None
    # Inside a `Parallel`, the number of each lane's iteration.
    iteration: Value | None = None

    def only(self, mask: Mask) -> Lanes:
        return self if mask is self.mask else Lanes(self.shape, mask, self.thread, self.row, self.iteration)

    def extended(self, extents: Shape) -> Lanes:
        """These lanes, each split into a box of `extents`."""
        mask = self.mask if isinstance(self.mask, bool) else _with_axes(self.mask, len(extents))
        shape = self.shape + extents
        labels = [label and extend(label, shape) for label in (self.thread, self.row, self.iteration)]
        return Lanes(shape, mask, *labels)


def _with_axes(array: Array, count: int) -> Array:
    return array.reshape(array.shape + (1,) * count) if array.ndim else array


def extend(value: Value, shape: Shape) -> Value:
    """`value` for lanes of `shape`, which has further axes at the end."""
    if isinstance(value, Ramp):
        padding = (0,) * (len(shape) - len(value.steps))
        return Ramp(value.base, value.dtype, value.steps + padding, shape) if value.steps else value
    array, taint = value.array, value.taint
    return Vector(
        _with_axes(array, len(shape) - array.ndim),
        None if taint is None else _with_axes(taint, len(shape) - taint.ndim),
    )


def mask_of(flags: Array) -> Mask:
    if flags.ndim == 0:
        return bool(flags)
    count = int(np.count_nonzero(flags))
    return flags if 0 < count < flags.size else count > 0


def both(a: Mask, b: Mask) -> Mask:
    if isinstance(a, bool):
        return b if a else False
    if isinstance(b, bool):
        return a if b else False
    return mask_of(a & b)


def either(a: Mask, b: Mask) -> Mask:
    if isinstance(a, bool):
        return True if a else b
    if isinstance(b, bool):
        return True if b else a
    return mask_of(a | b)


def invert(mask: Mask) -> Mask:
    return not mask if isinstance(mask, bool) else ~mask


def pick(array: Array, mask: Mask, shape: Shape) -> Array:
    """The elements of the active lanes, in lane order, along one axis."""
    array = _stretch(array, shape)
    return array.reshape(-1) if mask is True else array[_stretch(np.asarray(mask), shape)]


def _stretch(array: Array, shape: Shape) -> Array:
    if array.shape == shape:
        return array
    # Several times quicker than np.broadcast_to, on the few lanes of a block.
    full = np.empty(shape, array.dtype)
    full[...] = array
    return full


def bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def is_uniform(value: Value) -> bool:
    if isinstance(value, Ramp):
        return not value.steps
    return value.array.ndim == 0 and (value.taint is None or value.taint.ndim == 0)


def collapse(value: Value, dtype: DType, lanes: Lanes) -> Value:
    """`value` without axes if all active lanes agree on it, and otherwise as it is."""
    if is_uniform(value):
        return value
    array = pick(value.array, lanes.mask, lanes.shape)
    taint = None if value.taint is None else pick(value.taint, lanes.mask, lanes.shape)
    if (bits(array) != bits(array)[0]).any() or (taint is not None and (taint != taint[0]).any()):
        return value
    return value_of(array[0, ...], dtype, taint[0, ...] if taint is not None and taint[0] else None)


def largest(extent: Value, lanes: Lanes) -> int:
    """The greatest `extent` among the active lanes. A negative one counts as 0."""
    if isinstance(extent, Ramp) and not extent.steps:
        return max(extent.base, 0)
    return max(int(pick(extent.array, lanes.mask, lanes.shape).max()), 0)
