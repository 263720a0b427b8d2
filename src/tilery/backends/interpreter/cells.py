"""Flat arrays of cells, and selections from them. They hold data, and what is known about the data."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tilery.backends.interpreter.values import Shape, grid
from tilery.ir.evaluate import Array

# A shadow of more cells than this is paged, and so costs only as much as is touched.
DENSE_LIMIT = 1 << 26
_PAGE_CELLS = 1 << 10


class Strided(NamedTuple):
    """The cells `offset + sum(strides[axis] * position[axis])`. An axis of stride 0 has extent 1."""

    offset: int
    shape: Shape
    strides: Shape

    def is_injective(self) -> bool:
        """True only if no cell is selected twice."""
        reach = 0
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride <= reach:
                return False
            reach += stride * (extent - 1)
        return True


# An array lists the cells one by one. Of several stores to one cell, the last stays.
Cells = Strided | Array


def addresses(cells: Cells) -> Array:
    return grid(cells.offset, cells.strides, cells.shape) if isinstance(cells, Strided) else cells


def spread(cells: Cells, width: int) -> Cells:
    """All cells of elements that are `width` cells wide, along a new first axis unless that is 1."""
    if width == 1:
        return cells
    if isinstance(cells, Strided):
        return Strided(cells.offset, (width, *cells.shape), (1, *cells.strides))
    return np.asarray(np.add.outer(np.arange(width), cells))


class Dense:
    """Elements of `dtype` that start every `step_bytes` in `raw`, and so may overlap."""

    __slots__ = ("dtype", "flat", "raw", "step_bytes")

    def __init__(self, raw: Array, dtype: np.dtype[Any], step_bytes: int) -> None:
        self.raw = raw
        self.dtype = dtype
        self.step_bytes = step_bytes
        count = max((raw.nbytes - dtype.itemsize) // step_bytes + 1, 0)
        self.flat: Array = np.ndarray((count,), dtype, raw, 0, (step_bytes,))

    def _view(self, cells: Strided) -> Array:
        step = self.step_bytes
        strides = [stride * step for stride in cells.strides]
        return np.ndarray(cells.shape, self.dtype, self.raw, cells.offset * step, strides)

    def get(self, cells: Cells) -> Array:
        """A copy, which later stores leave alone."""
        return self._view(cells).copy() if isinstance(cells, Strided) else np.asarray(self.flat[cells])

    def set(self, cells: Cells, values: Array | int) -> None:
        if isinstance(cells, Strided):
            self._view(cells)[...] = values
        else:
            self.flat[cells] = values

    def refined(self, factor: int) -> Dense:
        """This shadow with each cell split into `factor` cells."""
        return Dense(np.repeat(self.flat, factor), self.dtype, self.step_bytes)


class Paged:
    """Zeros, of which only the pages that were set take memory."""

    def __init__(self, count: int, dtype: DTypeLike) -> None:
        # Row 0 of `pages` stays zero, and stands for every page that has no row yet.
        self.rows = np.zeros(-(-count // _PAGE_CELLS), np.int32)
        self.pages = np.zeros((1, _PAGE_CELLS), dtype)
        self.used = 1

    def get(self, cells: Cells) -> Array:
        page, column = np.divmod(addresses(cells), self.pages.shape[1])
        return np.asarray(self.pages[self.rows[page], column])

    def set(self, cells: Cells, values: Array | int) -> None:
        page, column = np.divmod(addresses(cells), self.pages.shape[1])
        new = np.unique(np.asarray(page)[self.rows[page] == 0])
        self.rows[new] = np.arange(self.used, self.used + len(new))
        self.used += len(new)
        if self.used > len(self.pages):
            self.pages = np.pad(self.pages, ((0, self.used), (0, 0)))
        self.pages[self.rows[page], column] = values

    def refined(self, factor: int) -> Paged:
        self.pages = np.repeat(self.pages, factor, axis=1)
        return self


Shadow = Dense | Paged


def shadow(count: int, dtype: DTypeLike) -> Shadow:
    """`count` zeros."""
    if count > DENSE_LIMIT:
        return Paged(count, dtype)
    zeros = np.zeros(count, dtype)
    return Dense(zeros, zeros.dtype, zeros.itemsize)
