"""Memory, and which of it is defined.

A memory is measured in cells: the largest unit that divides every element and stride of its views.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilery.backends.interpreter.cells import DENSE_LIMIT, Cells, Dense, Shadow, Strided, shadow, spread
from tilery.backends.interpreter.values import Shape, Taint
from tilery.dtypes import DType
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Buffer

if TYPE_CHECKING:
    from tilery.backends.interpreter.concurrent.watch import Watch
    from tilery.backends.interpreter.races import BlockHistory

# A cell's state is 0 until it is stored to, and then `_DEFINED` plus the taint of its value.
_DEFINED = 1
_POISON_BYTE = 0xCD


class Definedness:
    """The state of each of `count` cells, which all start fresh."""

    def __init__(self, count: int, cell_bytes: int, dtype: type = np.int32) -> None:
        self.count = count
        self.cell_bytes = cell_bytes
        self.dtype = dtype
        # Without `states`, either all cells are defined or all are fresh.
        self.states: Shadow | None = None
        self.all_defined = False
        self.stores_until_recount = count

    def refine(self, cell_bytes: int) -> None:
        factor = self.cell_bytes // cell_bytes
        self.count, self.cell_bytes = self.count * factor, cell_bytes
        if self.states is not None and factor > 1:
            self.states = self.states.refined(factor)

    def get(self, cells: Cells, width: int) -> Array | None:
        """Each element's taint, which is negative if it is fresh; None if all are defined."""
        if self.all_defined:
            return None
        if self.states is None:
            return np.asarray(-1, np.int32)
        taint = self.states.get(spread(cells, width)).astype(np.int32, copy=False) - _DEFINED
        if not np.count_nonzero(taint):
            return None
        return np.asarray(taint if width == 1 else np.where(taint.min(axis=0) < 0, -1, taint.max(axis=0)))

    def set(self, cells: Cells, width: int, taint: Taint) -> None:
        """Note a store. If `cells` is strided, it must be injective."""
        if taint is None and self.all_defined:
            return
        stored = math.prod(cells.shape) * width
        if taint is None and isinstance(cells, Strided) and stored == self.count:
            self.all_defined, self.states = True, None
            return
        if self.states is None:
            self.states = shadow(self.count, self.dtype)
            if self.all_defined:
                self.states.set(Strided(0, (self.count,), (1,)), _DEFINED)
        self.all_defined = False
        self.states.set(spread(cells, width), _DEFINED if taint is None else taint + _DEFINED)
        # Looking at every cell once per `count` stores keeps the cost of a store constant.
        self.stores_until_recount -= stored
        if self.stores_until_recount <= 0 and isinstance(self.states, Dense):
            self.stores_until_recount = self.count
            if (self.states.flat == _DEFINED).all():
                self.all_defined, self.states = True, None


class Memory:
    """Which global memory is undefined, across the launches of one call."""

    def __init__(self) -> None:
        # Holding the array keeps its address from being reused.
        self._allocated: dict[int, tuple[Array, Definedness]] = {}

    def declare_undefined(self, array: Array) -> None:
        """Mark a fresh contiguous array as undefined, and poison it so that unwritten elements show."""
        assert array.flags.c_contiguous
        if array.size == 0:
            return
        definedness = Definedness(array.size, array.itemsize, np.uint8)
        self._allocated[byte_bounds(array)[0]] = array, definedness
        # Poison would commit every page of an array that a kernel may barely touch.
        if array.size <= DENSE_LIMIT:
            kind = DType(array.dtype).kind
            if kind in ("float", "bool"):
                array[...] = math.nan
            else:
                array.reshape(-1).view(np.uint8)[...] = _POISON_BYTE

    def storage(self, array: Array, cell_bytes: int) -> Storage:
        """The memory of an argument, in cells of at most `cell_bytes`."""
        if array.size == 0:
            return Storage(np.zeros(0, np.uint8), 0, cell_bytes, None)
        array, definedness = self._allocated.get(byte_bounds(array)[0], (array, None))
        used_strides = [stride for stride, n in zip(array.strides, array.shape, strict=True) if n > 1]
        cell_bytes = math.gcd(cell_bytes, *used_strides)
        if definedness is not None:
            cell_bytes = math.gcd(cell_bytes, definedness.cell_bytes)
            definedness.refine(cell_bytes)
        low, high = byte_bounds(array)
        corner = [slice(-1, None) if stride < 0 else slice(1) for stride in array.strides]
        first = array[(*corner, None)].reshape(1).view(np.uint8)
        raw = np.lib.stride_tricks.as_strided(first, (high - low,), (1,))
        return Storage(raw, (array.ctypes.data - low) // cell_bytes, cell_bytes, definedness)


@dataclass(slots=True)
class Storage:
    """The memory that one `data` variable points at, from its cell `origin`."""

    raw: Array
    origin: int
    cell_bytes: int
    definedness: Definedness | None
    # Per-thread memory has one row for each thread, or for each iteration if a `Parallel` allocated it.
    rows: int | None = None
    rows_are_iterations: bool = False
    history: BlockHistory | Watch | None = None

    @property
    def cell_count(self) -> int:
        return self.raw.nbytes // self.cell_bytes


class Origins(NamedTuple):
    """Where a view over a pointer begins in each thread: `offsets` cells into the slot at `starts`."""

    starts: Array
    offsets: Array
    slot_cells: int
    owner: str


class View:
    """A buffer at run time. Strides count cells. Per-thread memory has an extra first axis: the row."""

    __slots__ = ("buffer", "data", "origins", "shape", "storage", "strides", "width")

    def __init__(self, buffer: Buffer, storage: Storage, shape: Shape, strides: Shape) -> None:
        self.buffer = buffer
        self.storage = storage
        self.origins: Origins | None = None
        self.width = buffer.dtype.bytes // storage.cell_bytes
        self.data = Dense(storage.raw, buffer.dtype.numpy, storage.cell_bytes)
        self.shape, self.strides = shape, strides
        if storage.rows is not None:
            self.shape, self.strides = (storage.rows, *shape), (storage.cell_count // storage.rows, *strides)

    def _reach(self) -> tuple[int, int]:
        """The first cells of the lowest element and of the highest."""
        reaches = [stride * (extent - 1) for stride, extent in zip(self.strides, self.shape, strict=True)]
        origin = self.storage.origin
        return origin + sum(min(n, 0) for n in reaches), origin + sum(max(n, 0) for n in reaches)

    def fits(self) -> bool:
        low, high = self._reach()
        return 0 in self.shape or (low >= 0 and high + self.width <= self.storage.cell_count)

    def element_name(self, cell: int) -> str:
        """The element that holds `cell`, as the user would index it."""
        rest = cell - self._reach()[0]
        indices = [0] * len(self.shape)
        for axis in sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])):
            if self.shape[axis] > 1 and self.strides[axis]:
                index, rest = divmod(rest, abs(self.strides[axis]))
                indices[axis] = index if self.strides[axis] > 0 else self.shape[axis] - 1 - index
        return f"{self.buffer.name}{indices}" if indices else self.buffer.name
