"""The operators of `ir.evaluate` on values: they keep ramps as ramps, and pass taint on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tilery.backends.interpreter.values import Ramp, Taint, Value, Vector, merge_taints, value_of
from tilery.dtypes import DType, is_narrow_float
from tilery.ir import evaluate
from tilery.ir.evaluate import Array
from tilery.ir.intrinsics import identity

_LINEAR: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}

# On the types that NumPy has natively, `evaluate.apply` comes to these, after checks that cost more
# than the arithmetic on a block's lanes does.
_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_FOLDS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "min_nan": np.minimum,
    "max_nan": np.maximum,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
}


@cache
def _ramp_limits(dtype: DType) -> tuple[int, int]:
    # Differences between a ramp's values must fit int64 too.
    return max(int(dtype.min_value), -(1 << 61)), min(int(dtype.max_value), 1 << 61)


def _if_exact(ramp: Ramp) -> Ramp | None:
    lowest, highest = _ramp_limits(ramp.dtype)
    return ramp if lowest <= ramp.low and ramp.high <= highest else None


def _linear(op: str, a: Ramp, b: Ramp) -> Ramp | None:
    function = _LINEAR[op]
    if not a.steps and not b.steps:
        return _if_exact(Ramp(function(a.base, b.base), a.dtype))
    if op == "mul":
        if a.steps and b.steps:
            return None
        steps = tuple([step * b.base for step in a.steps] or [step * a.base for step in b.steps])
    else:
        zeros = (0,) * len(a.shape or b.shape)
        steps = tuple(map(function, a.steps or zeros, b.steps or zeros))
    # Along an axis of one lane a step means nothing, and nothing else would keep it small.
    shape = a.shape or b.shape
    if 1 in shape:
        steps = tuple([0 if extent == 1 else step for step, extent in zip(steps, shape, strict=True)])
    return _if_exact(Ramp(function(a.base, b.base), a.dtype, steps, shape))


def apply(op: str, args: Sequence[Value], source: DType, result: DType) -> Value:
    """`op` on arguments of the dtype `source`."""
    a, b = args[0], args[-1]
    if op in _LINEAR and isinstance(a, Ramp) and isinstance(b, Ramp):
        if (ramp := _linear(op, a, b)) is not None:
            return ramp
    if op in _UFUNCS and not is_narrow_float(source):
        array = np.asarray(_UFUNCS[op](a.array, b.array))
    else:
        array = evaluate.apply(op, [arg.array for arg in args], result)
    if a.taint is None and b.taint is None:
        return value_of(array, result)
    return Vector(array, _taint_of(op, a, b, source))


def _taint_of(op: str, a: Value, b: Value, source: DType) -> Taint:
    taint = merge_taints(a.taint, b.taint)
    if source.is_float or op not in ("mul", "bit_and", "bit_or", "and", "or"):
        return taint
    # One defined operand can settle the result, as in `undefined & 0`.
    zero = np.zeros((), source.numpy)
    settling = ~zero if op in ("bit_or", "or") else zero
    for side in (a, b):
        assert taint is not None
        taint = np.where((side.array == settling) & (side.taint is None or side.taint == 0), 0, taint)
    return taint


def convert(value: Value, dtype: DType) -> Value:
    if isinstance(value, Ramp):
        if value.dtype is dtype:
            return value
        if dtype.is_integer and (ramp := _if_exact(Ramp(value.base, dtype, value.steps, value.shape))):
            return ramp
    elif value.array.dtype == dtype.numpy:
        return value
    return value_of(evaluate.convert(value.array, dtype), dtype, value.taint)


@cache
def _identity(op: str, dtype: DType) -> Array:
    return np.asarray(identity(op, dtype)).astype(dtype.numpy)


def reduce(op: str, array: Array, dtype: DType) -> Array:
    """Fold the last axis, from the identity of `op`."""
    start = _identity(op, dtype)
    result = np.asarray(_FOLDS[op].reduce(array, axis=-1, dtype=array.dtype, initial=start))
    if op in ("min", "max") and np.isnan(result).any():
        return reduce(op, evaluate.apply(op, [start, array], dtype), dtype)
    return result


def scan(op: str, array: Array, dtype: DType) -> Array:
    """The running folds of the last axis, from the identity of `op`."""
    array = evaluate.apply(op, [_identity(op, dtype), array], dtype)
    return _FOLDS[op].accumulate(array, axis=-1, dtype=array.dtype)


def neutralize(op: str, array: Array, keep: Array, dtype: DType) -> Array:
    """`array` with the identity of `op` wherever `keep` is false."""
    return np.where(keep, array, _identity(op, dtype))


def updated(op: str, old: Value, value: Value, dtype: DType) -> Value:
    """What an atomic leaves."""
    return old if op == "load" else value if op == "exchange" else apply(op, (old, value), dtype, dtype)


def fold_in_order(op: str, keys: Array, starts: Array, operands: Array, dtype: DType) -> tuple[Array, Array]:
    """Each key's running value before and after each operand. Equal keys have equal `starts`."""
    order = np.argsort(keys, kind="stable")
    _, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    before, after = np.empty_like(operands), np.empty_like(operands)
    for count in np.unique(counts):
        lanes = order[firsts[counts == count, None] + np.arange(count)]
        running = np.concatenate([starts[lanes[:, :1]], operands[lanes]], axis=1)
        if op in ("load", "exchange"):
            running = running if op == "exchange" else running[:, :1].repeat(count + 1, axis=1)
        elif dtype.is_float and (op in ("min", "max") or dtype.bits < 32):
            for step in range(count):
                running[:, step + 1] = evaluate.apply(op, [running[:, step], running[:, step + 1]], dtype)
        else:
            running = _FOLDS[op].accumulate(running, axis=1, dtype=running.dtype)
        before[lanes], after[lanes] = running[:, :-1], running[:, 1:]
    return before, after
