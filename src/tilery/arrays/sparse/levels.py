"""From lists of coordinates to level arrays and back, in time and memory that follow the entries.

`tilery.formats` defines the layout. A blocked format is handled as the four levels "dsdd".
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.errors import FormatError
from tilery.formats import Format

Array = NDArray[Any]
Shape = tuple[int, ...]

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
MAX_INT32, MAX_INT64 = 2**31 - 1, 2**63 - 1
# Past this many elements no machine has the memory, and NumPy's own arithmetic on sizes overflows.
_MAX_LENGTH = 2**48


class Levels(NamedTuple):
    """The arrays of a tensor. Unlike a `Tensor`, they may be unchecked or out of order."""

    shape: Shape
    format: Format
    pos: tuple[Array | None, ...]
    crd: tuple[Array | None, ...]
    values: Array


class Entries(NamedTuple):
    """One array of coordinates for each mode, all in range, and the values. They may repeat."""

    shape: Shape
    coords: Sequence[Array]
    values: Array


def level_letters(format: Format) -> str:
    return "dsdd" if format.block else format.levels


def level_sizes(shape: Shape, format: Format) -> Shape:
    if format.block is None:
        return tuple(shape[mode] for mode in format.order)
    rows, columns = format.block
    if shape[0] % rows or shape[1] % columns:
        raise FormatError(
            f"blocks of {rows}x{columns} do not divide the shape {shape}",
            hint="choose a block size that divides both extents",
        )
    return shape[0] // rows, shape[1] // columns, rows, columns


def level_groups(letters: str) -> Iterator[range]:
    """Runs of levels that share their positions: each level with the singletons below it."""
    starts = [level for level, letter in enumerate(letters) if letter not in "cq"]
    return map(range, starts, [*starts[1:], len(letters)])


def narrowest_index_dtype(*counts: int) -> np.dtype[Any]:
    return INT32 if max(counts, default=0) <= MAX_INT32 else INT64


def pack(entries: Entries, format: Format, index_dtype: np.dtype[Any] = INT32) -> Levels:
    """Sort the entries and sum their repeats. The arrays are new, and wider than asked for if need be."""
    sizes, letters = level_sizes(entries.shape, format), level_letters(format)
    if format.block:
        blocks, within = zip(*map(np.divmod, entries.coords, np.array(format.block)), strict=True)
        coords = [*blocks, *within]
    else:
        coords = [entries.coords[mode] for mode in format.order]
    coords, values = _sorted_and_summed(coords, sizes, entries.values)

    pos: list[Array | None] = [None] * format.rank
    crd: list[Array | None] = [None] * format.rank
    position, count, longest = np.zeros(len(values), INT64), 1, 0  # of each entry, in the level so far
    for group in level_groups(letters):
        top = group[0]
        if letters[top] == "d":
            count *= sizes[top]
            if count > _MAX_LENGTH:
                raise FormatError(
                    f"the format {format} would have {count} dense positions for the shape {entries.shape}",
                    hint='use a format without dense levels, such as "csf" or "coo"',
                )
            position = position * sizes[top] + coords[top]
            continue
        is_last = group.stop == len(letters)
        is_first = slice(None) if is_last else _run_starts([position, *(coords[level] for level in group)])
        parents = position[is_first]
        pos[top] = _offsets(parents, count)
        for level in group:
            crd[level] = coords[level][is_first]
        count = len(parents)
        longest = max(longest, count)
        if not isinstance(is_first, slice):
            position = np.cumsum(is_first) - 1
    if not letters or letters[-1] == "d":
        stored, values = values, np.zeros(count, values.dtype)
        values[position] = stored

    wide = np.promote_types(index_dtype, narrowest_index_dtype(longest, count, *entries.shape))
    pos = [None if array is None else array.astype(wide, copy=False) for array in pos]
    crd = [None if array is None else array.astype(wide) for array in crd]
    return Levels(entries.shape, format, tuple(pos), tuple(crd), values)


def _offsets(parents: Array, count: int) -> Array:
    """Where the children of each of `count` parents start, given the sorted parent of every child."""
    starts = np.flatnonzero(_run_starts([parents]))
    bounds = np.append(starts, len(parents)).astype(narrowest_index_dtype(len(parents)))
    return np.repeat(bounds, np.diff(parents[starts], prepend=-1, append=count))


def _run_starts(keys: Sequence[Array]) -> Array:
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def rises(coords: Sequence[Array]) -> Array:
    """Whether each entry but the first comes strictly after the one before it."""
    *outer, inner = coords
    later: Array = inner[1:] > inner[:-1]
    for key in reversed(outer):
        later &= key[1:] >= key[:-1]
        later |= key[1:] > key[:-1]
    return later


def _sorted_and_summed(coords: list[Array], sizes: Shape, values: Array) -> tuple[list[Array], Array]:
    if len(values) < 2 or (coords and rises(coords).all()):
        return coords, values.copy()
    order = _stable_order(coords, sizes, len(values))
    coords, values = [key[order] for key in coords], values[order]
    starts = np.flatnonzero(_run_starts(coords or [np.zeros(len(values))]))
    if len(starts) == len(values):
        return coords, values
    with np.errstate(all="ignore"):
        return [key[starts] for key in coords], np.add.reduceat(values, starts, dtype=values.dtype)


def _stable_order(coords: list[Array], sizes: Shape, count: int) -> Array:
    cells, bits = math.prod(sizes), count.bit_length()
    if cells > MAX_INT64:
        return np.lexsort(coords[::-1])
    flat = np.zeros(count, INT64)
    for key, size in zip(coords, sizes, strict=True):
        flat *= size
        flat += key
    if cells << bits > MAX_INT64:
        return np.argsort(flat, kind="stable")
    # NumPy sorts plain integers with SIMD, several times faster than it finds a stable order.
    flat <<= bits
    flat |= np.arange(count)
    flat.sort()
    flat &= (1 << bits) - 1
    return flat


def unpack(levels: Levels) -> Entries:
    """Every stored entry, zeros too, in the order of storage. The result may share the arrays."""
    format = levels.format
    sizes, letters = level_sizes(levels.shape, format), level_letters(format)
    if len(levels.values) == 0:
        return Entries(levels.shape, [np.empty(0, INT32) for _ in levels.shape], levels.values)
    coords: list[Array] = []
    count = 1
    for level, (letter, size) in enumerate(zip(letters, sizes, strict=True)):
        if letter == "d":
            coords = [np.repeat(key, size) for key in coords]
            coords.append(np.tile(np.arange(size, dtype=narrowest_index_dtype(size)), count))
        else:
            pos, crd = levels.pos[level], levels.crd[level]
            assert crd is not None
            if pos is not None:
                coords = [np.repeat(key, np.diff(pos)) for key in coords]
            coords.append(crd)
        count = len(coords[-1])
    if format.block:
        scales = np.array(format.block, narrowest_index_dtype(*levels.shape))
        coords = [coords[mode] * scales[mode] + coords[mode + 2] for mode in (0, 1)]
    else:
        coords = [coords[format.order.index(mode)] for mode in range(len(coords))]
    return Entries(levels.shape, coords, levels.values)


def pack_dense(array: Array, format: Format) -> Levels:
    """A sparse format gets the elements that are not zero. A dense one shares the memory if it can."""
    if not format.is_dense:
        coords = np.nonzero(array)
        return pack(Entries(array.shape, coords, array[coords]), format)
    nothing = (None,) * array.ndim
    values = np.require(array.transpose(format.order), requirements=["C", "A"]).reshape(-1)
    return Levels(array.shape, format, nothing, nothing, values)
