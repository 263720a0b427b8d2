"""Checks on index arrays that come from outside. No flag of theirs is believed."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tilery.arrays.sparse.levels import (
    INT32,
    INT64,
    MAX_INT64,
    Array,
    Levels,
    Shape,
    level_groups,
    level_letters,
    level_sizes,
    narrowest_index_dtype,
    pack,
    rises,
    unpack,
)
from tilery.errors import ArgumentError, FormatError

VALUE_DTYPES = tuple(map(np.dtype, ("float32", "float64", "complex64", "complex128", "int32", "int64")))
# Entries checked at a time, so that each pass over them after the first finds them in the cache.
_CHUNK = 1 << 16


def value_dtype(dtype: Any) -> np.dtype[Any]:
    """The supported dtype that a name, a NumPy dtype or a PyTorch dtype stands for."""
    try:
        if type(dtype).__module__ == "torch":
            dtype = str(dtype).removeprefix("torch.")
        found: np.dtype[Any] = np.dtype(str(dtype) if isinstance(dtype, str) else dtype)
    except (TypeError, ValueError):
        name = str(dtype)
    else:
        if found in VALUE_DTYPES:
            return found
        if found.kind in "fci" and found.newbyteorder("=") in VALUE_DTYPES:
            return found.newbyteorder("=")
        name = found.name
    raise ArgumentError(
        f"values of type {name} are not supported",
        hint=f"convert them to one of {', '.join(map(str, VALUE_DTYPES))}",
    )


def converted(values: Array, dtype: Any) -> Array:
    """In `dtype`, or as they are if that is None. Values may be rounded, but never truncated or wrapped."""
    if dtype is None or values.dtype == (wanted := value_dtype(dtype)):
        return values
    if values.dtype.kind == "c" and wanted.kind != "c":
        raise ArgumentError(f"complex values cannot become {wanted}", hint="take their real part first")
    try:
        with np.errstate(invalid="ignore"):
            result = values.astype(wanted)
        if wanted.kind != "i" or np.array_equal(result, values):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ArgumentError(f"{wanted} cannot hold all of these {values.dtype} values")


def checked_shape(shape: Any) -> Shape:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise ArgumentError(f"a shape must be a sequence of integers, but is {shape!r}") from None
    if not all(0 <= extent <= MAX_INT64 for extent in extents):
        raise FormatError(f"each extent must be from 0 to {MAX_INT64}, but the shape is {extents}")
    return extents


def index_array(array: Any, what: str) -> Array:
    """A vector of int32 or int64."""
    if not isinstance(array, np.ndarray) or array.ndim != 1:
        came = f"has the shape {array.shape}" if isinstance(array, np.ndarray) else "is not an array"
        raise FormatError(f"the array of {what} must be a vector, but {came}")
    if array.dtype in (INT32, INT64):
        return array
    if array.dtype.kind not in "iu" and array.size:
        raise FormatError(f"the {what} must be integers, but are {array.dtype}")
    if array.size and int(array.max()) > MAX_INT64:
        raise FormatError(f"the {what} hold {array.max()}, which is out of range")
    return array.astype(INT64 if array.itemsize >= 4 else INT32)


def check_range(coords: Array, size: int, what: str) -> None:
    # Seen as unsigned, a negative coordinate is a huge one, so that one pass checks both ends.
    limit = min(size, 1 << (8 * coords.itemsize - 1))
    if coords.size and int(coords.view(f"u{coords.itemsize}").max()) >= limit:
        wrong = coords[(coords < 0) | (coords >= size)][0]
        raise FormatError(f"the coordinate {wrong} is out of range for {what}, whose extent is {size}")


def canonical(levels: Levels, *, own: bool) -> Levels:
    """Valid, sorted and without repeats, or a FormatError. The given arrays are never changed.

    With `own`, the index arrays are copied before they are checked, so that nobody else can change them.
    """
    levels = _uniform(levels, own)
    letters, sizes = level_letters(levels.format), level_sizes(levels.shape, levels.format)
    count, in_order = 1, True
    for group in level_groups(letters):
        if letters[group[0]] == "d":
            count *= sizes[group[0]]
            continue
        pos, coords = levels.pos[group[0]], [array for k in group if (array := levels.crd[k]) is not None]
        if pos is None or len(coords) != len(group):
            raise FormatError(f"an index array of level {group[0]} is missing")
        count = _check_offsets(pos, count, coords)
        names = [
            f"{'the blocks of ' * bool(levels.format.block)}axis {levels.format.order[k]}" for k in group
        ]
        in_order &= _check_coordinates(pos, coords, sizes[group.start : group.stop], names)
    if len(levels.values) != count:
        raise FormatError(f"the index arrays describe {count} values, but there are {len(levels.values)}")
    return levels if in_order else pack(unpack(levels), levels.format, index_dtype_of(levels))


def index_dtype_of(levels: Levels) -> np.dtype[Any]:
    for array in levels.crd:
        if array is not None:
            return array.dtype
    return narrowest_index_dtype(len(levels.values), *levels.shape)


def _uniform(levels: Levels, own: bool) -> Levels:
    """Contiguous, aligned arrays in this machine's byte order, with indices of one width."""
    shape, format, values = levels.shape, levels.format, levels.values
    pos = [None if array is None else index_array(array, "offsets") for array in levels.pos]
    crd = [None if array is None else index_array(array, "coordinates") for array in levels.crd]
    is_wide = any(array is not None and array.itemsize == 8 for array in pos + crd)
    dtype = INT64 if is_wide else narrowest_index_dtype(values.size, *shape)
    if values.ndim != 1:
        raise FormatError(f"the values must be a vector, but have the shape {values.shape}")
    return Levels(
        shape,
        format,
        tuple([None if array is None else _plain(array, dtype, own) for array in pos]),
        tuple([None if array is None else _plain(array, dtype, own) for array in crd]),
        _plain(values, value_dtype(values.dtype), False),
    )


def _plain(array: Array, dtype: np.dtype[Any], copy: bool) -> Array:
    return np.array(array, dtype, order="C", copy=True if copy or not array.flags.aligned else None)


def _check_offsets(pos: Array, parents: int, coords: Sequence[Array]) -> int:
    """Returns the number of children."""
    if len(pos) != parents + 1:
        raise FormatError(f"there must be {parents + 1} offsets, but there are {len(pos)}")
    if pos[0] != 0:
        raise FormatError(f"the offsets must start at 0, but start at {pos[0]}")
    falls = pos[1:] < pos[:-1]
    if np.count_nonzero(falls):
        at = int(falls.argmax())
        raise FormatError(f"the offsets must not decrease, but {pos[at + 1]} follows {pos[at]}")
    count = int(pos[-1])
    for array in coords:
        if len(array) != count:
            raise FormatError(f"there must be {count} coordinates for an axis, but there are {len(array)}")
    return count


def _check_coordinates(pos: Array, coords: Sequence[Array], sizes: Shape, names: Sequence[str]) -> bool:
    """Returns whether they rise strictly within each segment."""
    count = len(coords[0])
    is_fine = np.empty(count + 1, bool)
    for start in range(0, count, _CHUNK):
        chunks = [array[start : start + _CHUNK + 1] for array in coords]
        for chunk, size, name in zip(chunks, sizes, names, strict=True):
            check_range(chunk, size, name)
        is_fine[start + 1 : start + len(chunks[0])] = rises(chunks)
    is_fine[pos] = True
    return bool(np.count_nonzero(is_fine) == count + 1)
