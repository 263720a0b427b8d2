"""Pad the rows of a scratch tile so that the threads of a warp reach different banks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilery.backends.gpu.model import BANK_BYTES, BANKS
from tilery.backends.gpu.tiles.unit import Site
from tilery.dtypes import DType
from tilery.layout.threads import ThreadLayout


def padded_shape(
    shape: tuple[int, ...], dtype: DType, layouts: Sequence[ThreadLayout | None], site: Site
) -> tuple[int, ...]:
    """The least padding with which no access in `layouts` conflicts.

    If there is none, the tile stays as it is, which leaves a target free to swizzle it.
    """
    if math.prod(shape[:-1]) == 1 or shape[-1] == 1:
        return shape
    most = max(site.model.vector_bytes // dtype.bytes, 1)
    runs = {layout: math.gcd(_run(layout), most) for layout in layouts if layout}
    unit = max(runs.values())
    shortest = -(-shape[-1] // unit) * unit
    pitches = range(shortest, shortest + BANKS * BANK_BYTES // dtype.bytes // 2 + 1, unit)

    for pitch in pitches:
        if all(_turns(layout, run, (*shape[:-1], pitch), dtype, site) == 1 for layout, run in runs.items()):
            return (*shape[:-1], pitch)
    return shape


def _run(layout: ThreadLayout) -> int:
    last = len(layout.shape) - 1
    return next((digit.size for digit in layout.registers if (digit.axis, digit.step) == (last, 1)), 1)


def _turns(layout: ThreadLayout, run: int, shape: tuple[int, ...], dtype: DType, site: Site) -> int:
    # Wide accesses are served for as many threads at a time as fill the banks.
    words_each = max(run * dtype.bytes // BANK_BYTES, 1)
    offsets = np.zeros((), np.int64)
    for index, extent in zip(layout.table(site.group.count)[:, : BANKS // words_each, 0], shape, strict=True):
        offsets = offsets * extent + index
    words = np.unique(offsets[:, None] * dtype.bytes // BANK_BYTES + np.arange(words_each))
    return int(np.bincount(words % BANKS).max())
