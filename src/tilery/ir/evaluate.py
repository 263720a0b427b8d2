"""What each operator and conversion computes, on NumPy arrays.

Constant folding and the interpreter both use this, so they cannot disagree. Nothing here traps:
integers wrap, division by zero gives 0, and a shift by a negative count or by the width or more
shifts every bit out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery import dtypes
from tilery.dtypes import DType, is_narrow_float

Array = NDArray[Any]


def convert(value: Array, dtype: DType) -> Array:
    """Cast. Floats round to nearest even; float to integer truncates and saturates, with NaN as 0."""
    value = np.asarray(value)
    if value.dtype == dtype.numpy:
        return value
    source = DType(value.dtype)
    with np.errstate(all="ignore"):
        if is_narrow_float(source):
            value = value.astype(np.float32)
        elif source.bits < 8:
            value = value.astype(np.int8)
        if dtype.kind == "bool":
            return np.asarray(value != 0)
        if dtype.is_integer and source.is_float:
            return _saturate(value.astype(np.float64), dtype)
        if is_narrow_float(dtype):
            if value.dtype != np.float32:
                value = _round_to_odd(value.astype(np.float64))
            if dtype.bits == 4:  # It has no NaN, for which NVIDIA's instruction gives the largest value.
                value = np.where(value == value, value, np.float32(dtype.max_value))
            if dtype.bits <= 8:
                value = np.asarray(np.clip(value, dtype.min_value, dtype.max_value))
        return value.astype(dtype.numpy)


def _saturate(value: Array, dtype: DType) -> Array:
    too_large = value >= float(dtype.max_value + 1)
    inside = np.where(too_large | np.isnan(value), 0, np.maximum(value, dtype.min_value))
    return np.where(too_large, dtype.numpy.type(dtype.max_value), inside.astype(dtype.numpy))


def _round_to_odd(value: Array) -> Array:
    """To float32, in a way that a second, narrower rounding cannot tell from the exact value."""
    nearest = value.astype(np.float32)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(value)).astype(np.uint32)
    return np.asarray(toward_zero | (nearest != value).astype(np.uint32)).view(np.float32)


def _truncmod(a: Array, b: Array) -> Array:
    return np.asarray(np.fmod(a, np.where(b == b.dtype.type(0), 1, b)))


def _unsigned(a: Array) -> Array:
    return a.astype(f"u{a.itemsize}")


def _clz(a: Array) -> Array:
    smeared = _unsigned(a)
    for step in range((a.itemsize * 8).bit_length() - 1):
        smeared = smeared | (smeared >> (1 << step))
    return np.asarray(a.itemsize * 8 - np.bitwise_count(smeared))


def _sigmoid(a: Array) -> Array:
    small = np.exp(-np.abs(a))
    return np.asarray(np.where(a < 0, small, 1) / (1 + small))


def _skipping_nan(prefers: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Array]:
    # np.fmax and np.fmin let a signalling NaN through.
    return lambda a, b: np.where(prefers(a, b) | (b != b), a, b)


_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "truncdiv": lambda a, b: np.floor_divide(np.subtract(a, _truncmod(a, b)), b),
    "truncmod": _truncmod,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "min": _skipping_nan(np.less),
    "max": _skipping_nan(np.greater),
    "min_nan": np.minimum,
    "max_nan": np.maximum,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "mul_high": lambda a, b: a.astype(np.uint64) * b >> np.uint64(32),
    "popcount": lambda a: np.bitwise_count(_unsigned(a)),
    "clz": _clz,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "round": np.rint,
    **{
        name: getattr(np, name)
        for name in ("sqrt", "fmod", "copysign", "floor", "ceil", "trunc", "isnan", "isinf", "isfinite")
    },
}

# Computed in float64 and rounded. Back ends may differ from these by a few ULP.
_TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    "pow": np.power,
    "exp10": lambda a: np.power(10.0, a),
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sigmoid": _sigmoid,
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "atan2")},
}


def can_apply(op: str) -> bool:
    return op in _EXACT or op in _TRANSCENDENTAL or op == "reinterpret"


def apply(op: str, args: list[Array], dtype: DType) -> Array:
    """`op` on arrays that broadcast together, giving `dtype`."""
    args = [np.asarray(arg) for arg in args]
    if op == "reinterpret":
        return args[0].view(np.uint8) != 0 if dtype.kind == "bool" else args[0].view(dtype.numpy)
    with np.errstate(all="ignore"):
        if op in _TRANSCENDENTAL:
            return convert(_TRANSCENDENTAL[op](*(convert(arg, dtypes.float64) for arg in args)), dtype)
        source = DType(args[0].dtype)
        if is_narrow_float(source):
            args = [arg.astype(np.float32) for arg in args]
        elif source.bits < 8:
            args = [arg.astype(np.int8) for arg in args]
        return convert(_EXACT[op](*args), dtype)
