"""Making tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilery.arrays.sparse import Tensor, as_storage, is_sparse, trusted
from tilery.arrays.sparse.levels import INT32, Entries, pack
from tilery.arrays.sparse.operands import dense_array, foreign_levels
from tilery.arrays.sparse.validation import (
    canonical,
    check_range,
    checked_shape,
    converted,
    index_array,
    value_dtype,
)
from tilery.errors import ArgumentError, FormatError
from tilery.formats import Format, FormatLike


def asarray(
    x: Any, format: FormatLike | None = None, *, dtype: Any = None, index_dtype: Any = None
) -> Tensor:
    """A `Tensor` from a SciPy or PyTorch sparse array, or from a dense array of any library.

    It keeps the format of `x` unless given another, and then shares the values if they are in order.
    """
    if isinstance(x, Tensor):
        tensor = x if dtype is None else x.astype(dtype)
    elif is_sparse(x):
        levels = foreign_levels(x)
        tensor = trusted(*canonical(levels._replace(values=converted(levels.values, dtype)), own=True))
    else:
        tensor = as_storage(converted(dense_array(x), dtype), format)
    return _with_indices(as_storage(tensor, format), index_dtype)


def from_coords(
    coords: Any,
    values: Any,
    shape: Any = None,
    format: FormatLike | None = "coo",
    *,
    dtype: Any = None,
    index_dtype: Any = None,
) -> Tensor:
    """A `Tensor` from coordinates (rank by nnz, from 0) and values, in any order. Repeats are summed.

    Without a `shape`, each extent is just large enough.
    """
    try:
        rows = [
            index_array(dense_array(row), f"coordinates of axis {axis}") for axis, row in enumerate(coords)
        ]
    except (ArgumentError, TypeError):
        raise FormatError("coords must hold one row of integers for each axis") from None
    if shape is None:
        shape = [int(row.max(initial=-1)) + 1 for row in rows]
    extents, stored = checked_shape(shape), converted(dense_array(values), dtype)
    if stored.ndim == 0:
        stored = np.full(len(rows[0]) if rows else 1, stored)
    if stored.ndim != 1:
        raise FormatError(f"the values must be a vector, but have the shape {stored.shape}")
    if len(rows) != len(extents):
        raise FormatError(
            f"the shape {extents} needs {len(extents)} rows of coordinates, but there are {len(rows)}",
            hint="coords is rank by nnz: transpose it if it has a row for each entry",
        )
    for axis, row in enumerate(rows):
        if row.shape != stored.shape:
            raise FormatError(
                f"axis {axis} has {len(row)} coordinates, but values has the shape {stored.shape}"
            )
        check_range(row, extents[axis], f"axis {axis}")
    entries = Entries(extents, rows, stored.astype(value_dtype(stored.dtype), copy=False))
    chosen = Format.parse("coo" if format is None else format, len(extents))
    return _with_indices(trusted(*pack(entries, chosen, INT32)), index_dtype)


def zeros(shape: Any, format: FormatLike = "dense", dtype: Any = "float64") -> Tensor:
    """A tensor with no entries but those that its dense levels imply."""
    return Tensor(shape, format, dtype)


def _with_indices(tensor: Tensor, index_dtype: Any) -> Tensor:
    return tensor if index_dtype is None else tensor.astype(index_dtype=index_dtype)
