"""Scalar arguments, checked for type and range."""

from __future__ import annotations

import math
import numbers
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.arrays.dlpack import Unusable
from tilery.dtypes import DType
from tilery.ir.evaluate import convert


def to_scalar(value: Any, dtype: DType) -> NDArray[Any]:
    """`value` as an array of rank 0. It may be rounded, but never truncated, wrapped or made infinite."""
    number = _unwrapped(value)
    accepted: Any = numbers.Real if dtype.is_float else numbers.Integral
    if not isinstance(number, accepted):
        kind = "a real number" if dtype.is_float else "a bool" if dtype.kind == "bool" else "an integer"
        raise Unusable(f"must be {kind} ({dtype}), but is {_describe(value)}")
    if dtype.is_float:
        try:
            exact = float(number)
        except OverflowError:
            raise _out_of_range(number, dtype) from None
        with np.errstate(over="ignore"):
            overflows = math.isfinite(exact) and not np.isfinite(np.asarray(exact).astype(dtype.numpy))
        if overflows:
            raise _out_of_range(number, dtype)
        return np.asarray(convert(np.asarray(exact), dtype))
    if not dtype.min_value <= int(number) <= dtype.max_value:
        raise _out_of_range(number, dtype)
    return np.asarray(int(number), dtype.numpy)


def _unwrapped(value: Any) -> Any:
    """The Python number in a NumPy scalar, or in an array of rank 0."""
    try:
        return value.item() if value.ndim == 0 else value
    except (AttributeError, TypeError, RuntimeError):
        return value


def _describe(value: Any) -> str:
    if getattr(value, "ndim", 0):
        return f"an array of shape {tuple(value.shape)}"
    return f"{reprlib.repr(value)} (of type {type(value).__name__})"


def _out_of_range(number: Any, dtype: DType) -> Unusable:
    huge = isinstance(number, int) and number.bit_length() > 256
    came = f"an integer of {number.bit_length()} bits" if huge else str(number)
    return Unusable(f"must be from {dtype.min_value} to {dtype.max_value} ({dtype}), but is {came}")
