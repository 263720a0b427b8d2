"""Any operand as a `Tensor`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilery.arrays import dense
from tilery.arrays.dlpack import Unusable
from tilery.arrays.sparse import foreign
from tilery.arrays.sparse.levels import Array, Levels, pack_dense
from tilery.arrays.sparse.tensor import Tensor, trusted
from tilery.arrays.sparse.validation import canonical, value_dtype
from tilery.errors import ArgumentError
from tilery.formats import Format, FormatLike


def is_sparse(operand: object) -> bool:
    """Whether it is a `Tensor` (of any format), or a sparse array of SciPy or PyTorch."""
    return isinstance(operand, Tensor) or foreign.is_scipy(operand) or foreign.is_torch(operand)


def format_of(operand: Any) -> Format:
    """The format in which `as_storage` gives the operand unless it is asked for another."""
    if isinstance(operand, Tensor):
        return operand.format
    if foreign.is_scipy(operand):
        return foreign.scipy_format(operand)
    if foreign.is_torch(operand):
        return foreign.torch_format(operand)
    return Format.parse("dense", dense_array(operand).ndim)


def as_storage(operand: Any, format: FormatLike | None = None, *, own: bool = False) -> Tensor:
    """A valid tensor that shares what memory it can with the operand.

    Without `own` it shares a foreign array's index arrays too, and so is good for one call only.
    """
    if isinstance(operand, Tensor):
        tensor = operand
    elif is_sparse(operand):
        tensor = trusted(*canonical(foreign_levels(operand), own=own))
    else:
        array = dense_array(operand)
        array = array.astype(value_dtype(array.dtype), copy=False)
        return trusted(*pack_dense(array, Format.parse("dense" if format is None else format, array.ndim)))
    return tensor if format is None or format is tensor.format else tensor.to_format(format)


def foreign_levels(operand: Any) -> Levels:
    return foreign.from_scipy(operand) if foreign.is_scipy(operand) else foreign.from_torch(operand)


def dense_array(operand: Any) -> Array:
    """A view of an array of any library, or a new array for numbers and nested lists of them."""
    try:
        if isinstance(operand, list | tuple | range | int | float | complex):
            return np.asarray(operand)
        return dense.view(operand)
    except (Unusable, ValueError) as reason:
        text = str(reason) if isinstance(reason, Unusable) else "must have rows of equal length"
        raise ArgumentError(f"a dense operand {text}") from None
