"""The typing rules of arithmetic: which dtype a literal has, and which two operands meet in."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tilery import dtypes
from tilery.dtypes import DType
from tilery.ir import Call, Expr, build
from tilery.ir.build import Operand
from tilery.language.diagnostics import mistake

_SYMBOLS = {
    **{"floordiv": "//", "floormod": "%", "shl": "<<", "shr": ">>"},
    **{"bit_and": "&", "bit_or": "|", "bit_xor": "^", "bit_not": "~"},
}
_ARITHMETIC = ("add", "sub", "mul", "neg", "abs")
_DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod")
_SHIFTS = ("shl", "shr")
_BITWISE = ("bit_and", "bit_or", "bit_xor", "bit_not", "popcount", "clz", *_SHIFTS)


def dtype_of(value: Operand) -> DType:
    if isinstance(value, Expr):
        return value.dtype
    if isinstance(value, bool):
        return dtypes.bool_
    if isinstance(value, float):
        return dtypes.float32
    for dtype in (dtypes.int32, dtypes.int64, dtypes.uint64):
        if dtype.min_value <= value <= dtype.max_value:
            return dtype
    raise mistake(f"the integer {value} does not fit in 64 bits", "write it as a float, or make it smaller")


def common_dtype(a: DType, b: DType) -> DType:
    if a.lanes > 1 or b.lanes > 1:
        return common_dtype(a.element, b.element).with_lanes(max(a.lanes, b.lanes))
    if a == b or b.kind == "bool":
        return a
    if a.kind == "bool":
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    if a.is_float:
        return dtypes.float32 if a.bits == 32 or dtypes.float8_e8m0fnu in (a, b) else dtypes.float16
    return a if a.kind == "uint" else b


def convert(value: Operand, dtype: DType) -> Expr:
    """A literal goes straight to `dtype`, so a float64 keeps all of its digits."""
    if not isinstance(value, Expr):
        return build.const(value, dtype)
    if value.dtype.lanes == dtype.lanes:
        return build.cast(value, dtype)
    if value.dtype.lanes > 1:
        raise mistake(
            f"a {value.dtype} cannot be converted to {dtype}",
            "take a lane with T.extract_lane, or keep the bits with T.reinterpret",
        )
    return Call("broadcast", (build.cast(value, dtype.element),), dtype)


def typed(value: Operand) -> Expr:
    return convert(value, dtype_of(value))


def promoted(operands: Sequence[Operand]) -> DType:
    return reduce(common_dtype, map(dtype_of, operands))


def _call(op: str, operands: Sequence[Operand], dtype: DType) -> Expr:
    return build.call(op, *(convert(operand, dtype) for operand in operands))


def operate(op: str, *operands: Operand) -> Expr:
    """Apply an operator to operands of any dtypes."""
    dtype = promoted(operands)
    if dtype.is_float and op in _DIVISIONS + _BITWISE:
        raise mistake(
            f"{_SYMBOLS.get(op, f'T.{op}')} takes integers, but an operand is {dtype}",
            "convert the operand with T.cast; for floats there are /, T.floor and T.fmod",
        )
    if op == "div" and not dtype.is_float:
        raise mistake(
            "/ is ambiguous on run-time integers",
            "use // for the floor, or convert one side first: T.cast(a, T.float32) / b",
        )
    if op in _BITWISE:
        typed_operands = [operand for operand in operands if isinstance(operand, Expr)]
        if any(operand.dtype.is_integer for operand in typed_operands):
            dtype = promoted(typed_operands)
        # A count below 64 stands, since the shift may turn out to be part of an index.
        if op in _SHIFTS and not isinstance(operands[1], Expr) and not 0 <= operands[1] <= 64:
            operands = (operands[0], 64)  # Every bit goes; a larger count might wrap to a small one.
    if dtype.kind == "bool":
        if op == "bit_not":
            op = "not"
        elif op in (*_ARITHMETIC, *_DIVISIONS, *_SHIFTS, "popcount", "clz"):
            dtype = dtypes.int32.with_lanes(dtype.lanes)
    return _call(op, operands, dtype)


def operate_on_floats(op: str, *operands: Operand) -> Expr:
    """Apply a maths function. Integers count as float32."""
    dtype = promoted(operands)
    return _call(op, operands, dtype if dtype.is_float else dtypes.float32.with_lanes(dtype.lanes))


def power(base: Operand, exponent: Operand) -> Expr:
    """Integer powers stay integers, and a square is a product."""
    dtype = promoted((base, exponent))
    count = build.as_int(exponent) if isinstance(exponent, Expr) else exponent
    if dtype.is_float and count == 2:
        return _call("mul", (base, base), dtype)
    if dtype.is_integer and isinstance(count, int) and 0 <= count <= 64:
        factors = [convert(base, dtype)] * count or [build.const(1, dtype)]
        return reduce(lambda a, b: build.call("mul", a, b), factors)
    return operate_on_floats("pow", base, exponent)


def truth(value: Operand, *, by_lane: bool = False) -> Expr:
    """Whether a number is not zero."""
    expr = typed(value)
    if expr.dtype.lanes > 1 and not by_lane:
        raise mistake(
            f"a {expr.dtype} is not one condition",
            "take a lane with T.extract_lane, or choose lane by lane with T.if_then_else",
        )
    return expr if expr.dtype.kind == "bool" else build.call("ne", expr, 0)


def select(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    dtype = promoted((if_true, if_false))
    dtype = dtype.with_lanes(max(dtype.lanes, dtype_of(condition).lanes))
    return build.select(truth(condition, by_lane=True), convert(if_true, dtype), convert(if_false, dtype))


def signed_difference(a: Expr, b: Expr) -> Expr:
    """`a - b` for sizes and indices, in a dtype in which it can be negative."""
    dtype = promoted((a, b, 0))
    return _call("sub", (a, b), dtype if dtype.kind == "int" else dtypes.int64)
