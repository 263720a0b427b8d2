"""Shorthand for making well-typed nodes. Operations on constants fold; nothing else is simplified."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce

import numpy as np

from tilery import dtypes
from tilery.dtypes import DType
from tilery.ir import evaluate
from tilery.ir.intrinsics import INTRINSICS, Result
from tilery.ir.nodes import Buffer, Call, Cast, Const, Expr, PointerType, PrimType, Region, Scope, Select, Var

Operand = Expr | int | float

TRUE = Const(True, dtypes.bool_)
FALSE = Const(False, dtypes.bool_)


def const(value: bool | int | float, dtype: DType) -> Const:
    """`value` as `dtype` holds it: wrapped or rounded."""
    if dtype.kind == "bool":
        return Const(bool(value), dtype)
    if dtype.is_integer and isinstance(value, int):
        lowest = int(dtype.min_value)
        return Const((value - lowest) % (1 << dtype.bits) + lowest, dtype)
    if dtype.has_infinity and not value:  # Some of the others lack a zero.
        return Const(float(value), dtype)
    return _from_array(evaluate.convert(np.asarray(float(value)), dtype.element), dtype)


def index(value: int) -> Const:
    return Const(value, dtypes.int64)


def _from_array(value: evaluate.Array, dtype: DType) -> Const:
    return Const(float(value) if dtype.is_float else value.item(), dtype)


def as_array(value: Const) -> evaluate.Array:
    return np.asarray(value.value, value.dtype.numpy)


def as_int(value: Expr) -> int | None:
    """The value of an integer constant, and None for anything else."""
    return int(value.value) if isinstance(value, Const) and value.dtype.is_integer else None


def static_ints(values: Iterable[Expr]) -> tuple[int, ...]:
    """The values of expressions that are known to be integer constants."""
    found = tuple(as_int(value) for value in values)
    assert None not in found, values
    return tuple(value for value in found if value is not None)


def var(name: str, dtype: DType = dtypes.int64) -> Var:
    return Var(name, PrimType(dtype))


def call(op: str, *operands: Operand) -> Expr:
    """Apply an operator whose arguments share a dtype. Python numbers take that of the expressions."""
    given = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    dtype = given[0]
    assert given.count(dtype) == len(given), (op, operands)
    args = tuple([operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands])
    result = dtypes.bool_.with_lanes(dtype.lanes) if INTRINSICS[op].result is Result.BOOL else dtype
    return fold(Call(op, args, result))


def fold(node: Call) -> Expr:
    for arg in node.args:
        if type(arg) is not Const:
            return node
    return (evaluate.can_apply(node.op) and _folded(node.op, node.args, node.dtype)) or node


@lru_cache(maxsize=4096)
def _folded(op: str, constants: tuple[Const, ...], dtype: DType) -> Const | None:
    value = evaluate.apply(op, [as_array(arg) for arg in constants], dtype.element)
    # A Python float cannot hold the payload of a NaN.
    if op == "reinterpret" and dtype.is_float and value != value:
        return None
    return _from_array(value, dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return _from_array(evaluate.convert(as_array(value), dtype.element), dtype)
    return Cast(value, dtype, span=value.span)


def reinterpret(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else fold(Call("reinterpret", (value,), dtype))


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    if isinstance(condition, Const):
        return if_true if condition.value else if_false
    return Select(condition, if_true, if_false)


def all_of(conditions: Iterable[Expr]) -> Expr:
    """The conjunction, from left to right, without constants and repeats."""
    needed = [condition for condition in dict.fromkeys(conditions) if condition != TRUE]
    if FALSE in needed:
        return FALSE
    return reduce(lambda a, b: call("and", a, b), needed) if needed else TRUE


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Call) and condition.op in ("and", "bit_and"):
        return [part for operand in condition.args for part in conjuncts(operand)]
    return [condition]


def buffer(name: str, shape: Sequence[Expr | int], dtype: DType, scope: Scope) -> Buffer:
    """A contiguous buffer over memory of its own."""
    extents = tuple(extent if isinstance(extent, Expr) else index(extent) for extent in shape)
    return Buffer(name, Var(name, PointerType(PrimType(dtype), scope)), dtype, extents)


def whole(of: Buffer) -> Region:
    return Region(of, tuple(const(0, extent.dtype) for extent in of.shape), of.shape)
