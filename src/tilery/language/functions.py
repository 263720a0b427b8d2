"""The `T.` functions on scalars. On constants they fold, outside a kernel too."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from tilery.ir import Call, Expr, PointerType, build
from tilery.ir.build import Operand
from tilery.ir.traversal import free_vars
from tilery.language import promotion
from tilery.language.diagnostics import builtin, describe, mistake
from tilery.language.division import ceil_divide
from tilery.language.scalars import Alias, Scalar, converted, element_dtype, expression, operand, static_int
from tilery.language.tracer import active

_Function = Callable[..., Any]


def _named(name: str, function: _Function) -> _Function:
    function.__name__ = function.__qualname__ = name
    return builtin(function)


def _operands(name: str, *values: object) -> list[Operand]:
    return [operand(value, f"an argument of T.{name}") for value in values]


def _are_python(operands: list[Operand], *types: type) -> bool:
    return all(isinstance(each, types) for each in operands)


# Maths


def _unary(name: str, op: str | None = None) -> _Function:
    def function(x: object) -> Scalar:
        (value,) = _operands(name, x)
        if (
            name in ("floor", "ceil", "trunc", "round", "nearbyint")
            and not promotion.dtype_of(value).is_float
        ):
            return Scalar(promotion.typed(value))
        return Scalar(promotion.operate_on_floats(op or name, value))

    return _named(name, function)


def _binary(name: str) -> _Function:
    def function(x: object, y: object) -> Scalar:
        return Scalar(promotion.operate_on_floats(name, *_operands(name, x, y)))

    return _named(name, function)


exp, exp2, exp10, log, log2, log10 = map(_unary, ("exp", "exp2", "exp10", "log", "log2", "log10"))
log1p, sqrt, rsqrt, erf, sigmoid = map(_unary, ("log1p", "sqrt", "rsqrt", "erf", "sigmoid"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, floor, ceil, trunc = map(_unary, ("sinh", "cosh", "tanh", "floor", "ceil", "trunc"))
isnan, isinf, isfinite = map(_unary, ("isnan", "isinf", "isfinite"))
nearbyint = _unary("nearbyint", "round")
atan2, fmod, copysign = map(_binary, ("atan2", "fmod", "copysign"))


@builtin
def round_(x: object, rounding_mode: object = "ties-to-even") -> Any:
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero", None):
        raise mistake(f"{rounding_mode!r} is not a rounding mode", "use ties-to-even or ties-away-from-zero")
    even = nearbyint(x)
    if rounding_mode != "ties-away-from-zero" or not even.dtype.is_float:
        return even
    whole, one = trunc(x), even.dtype(1)
    return if_then_else(abs(x - whole) >= 0.5, whole + copysign(one, x), whole)


@builtin
def pow_(x: object, y: object) -> Scalar:
    return Scalar(promotion.power(*_operands("pow", x, y)))


# Operators


def _operator(name: str, op: str, python: _Function) -> _Function:
    """`python` gives the exact answer for Python ints, which then stay Python ints."""

    def function(a: object, b: object) -> Any:
        operands = _operands(name, a, b)
        return python(*operands) if _are_python(operands, int) else Scalar(promotion.operate(op, *operands))

    return _named(name, function)


def _unary_operator(name: str, op: str) -> _Function:
    return _named(name, lambda x: Scalar(promotion.operate(op, *_operands(name, x))))


def _truncdiv(a: int, b: int) -> int:
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


floordiv = _operator("floordiv", "floordiv", lambda a, b: b and a // b)
floormod = _operator("floormod", "floormod", lambda a, b: b and a % b)
truncdiv = _operator("truncdiv", "truncdiv", _truncdiv)
truncmod = _operator("truncmod", "truncmod", lambda a, b: b and a - _truncdiv(a, b) * b)
shift_left = _operator("shift_left", "shl", lambda a, b: a << b if b >= 0 else 0)
shift_right = _operator("shift_right", "shr", lambda a, b: a >> b if b >= 0 else -(a < 0))
bitwise_and = _operator("bitwise_and", "bit_and", lambda a, b: a & b)
bitwise_or = _operator("bitwise_or", "bit_or", lambda a, b: a | b)
bitwise_xor = _operator("bitwise_xor", "bit_xor", lambda a, b: a ^ b)
bitwise_not = _unary_operator("bitwise_not", "bit_not")
popcount = _unary_operator("popcount", "popcount")
clz = _unary_operator("clz", "clz")


@builtin
def abs_(x: object) -> Any:
    (value,) = _operands("abs", x)
    return Scalar(promotion.operate("abs", value)) if isinstance(value, Expr) else abs(value)


@builtin
def ceildiv(a: object, b: object) -> Any:
    x, y = _operands("ceildiv", a, b)
    if isinstance(x, int) and isinstance(y, int):
        return y and -(-x // y)
    return Scalar(ceil_divide(x, y))


@builtin
def align_up(a: object, b: object) -> Any:
    return ceildiv(a, b) * b


def _joined(op: str, parts: list[Expr]) -> Expr:
    """An associative operator over all of them, in order. Many are halved, to keep the tree shallow."""
    if len(parts) > 32:
        parts = [_joined(op, parts[: len(parts) // 2]), _joined(op, parts[len(parts) // 2 :])]
    return reduce(lambda a, b: build.call(op, a, b), parts)


def _extreme(op: str, values: tuple[object, ...]) -> Any:
    operands: list[Any] = _operands(op, *values)
    if _are_python(operands, int, float):
        numbers = [each for each in operands if each == each] or operands
        best = min(numbers) if op == "min" else max(numbers)
        return best if _are_python(operands, int) else float(best)
    dtype = promotion.promoted(operands)
    exprs = [promotion.convert(each, dtype) for each in operands]
    return Scalar(_joined(op, exprs))


@builtin
def max_(a: object, b: object, *others: object) -> Any:
    return _extreme("max", (a, b, *others))


@builtin
def min_(a: object, b: object, *others: object) -> Any:
    return _extreme("min", (a, b, *others))


@builtin
def clamp(
    x: object, lo: object = None, hi: object = None, *, min_val: object = None, max_val: object = None
) -> Any:
    """`min_val` and `max_val` are other names for `lo` and `hi`."""
    if (lo is None) == (min_val is None) or (hi is None) == (max_val is None):
        raise mistake("T.clamp takes one lower and one upper bound", "write T.clamp(x, lo, hi)")
    return min_(max_(x, min_val if lo is None else lo), max_val if hi is None else hi)


# Logic


def _connect(op: str, values: tuple[object, ...]) -> Scalar:
    truths = [promotion.truth(each, by_lane=True) for each in _operands(op.capitalize(), *values)]
    dtype = promotion.promoted(truths)
    return Scalar(_joined(op, [promotion.convert(each, dtype) for each in truths]))


@builtin
def And(a: object, *others: object) -> Scalar:
    return _connect("and", (a, *others))


@builtin
def Or(a: object, *others: object) -> Scalar:
    return _connect("or", (a, *others))


@builtin
def Not(a: object) -> Scalar:
    return Scalar(build.call("not", promotion.truth(*_operands("Not", a), by_lane=True)))


@builtin
def if_then_else(cond: object, t: object, f: object) -> Any:
    """Only the chosen arm is evaluated."""
    condition = operand(cond, "a condition")
    arms = [operand(arm, "an arm of a run-time choice") for arm in (t, f)]
    if not isinstance(condition, Expr) and (_are_python(arms, int) or _are_python(arms, float)):
        return arms[0] if condition else arms[1]
    if (tracer := active.get()) and tracer.unnamed_results:
        if not tracer.unnamed_results.isdisjoint(free_vars(tuple(map(promotion.typed, arms)))):
            raise mistake(
                "an atomic cannot be in an arm of T.if_then_else, where it would run even if not chosen",
                "use an `if` statement, or bind the result to a name on an earlier line",
            )
    return Scalar(promotion.select(condition, *arms))


@builtin
def Select(condition: object, true_value: object, false_value: object) -> Any:
    return if_then_else(condition, true_value, false_value)


# Constants and conversions


@builtin
def infinity(dtype: object) -> Scalar:
    element = element_dtype(dtype)
    if not element.has_infinity:
        raise mistake(f"{element} has no infinity", "use T.max_value(dtype) or T.min_value(dtype)")
    return Scalar(build.const(math.inf, element))


@builtin
def max_value(dtype: object) -> Scalar:
    return cast(element_dtype(dtype).max_value, dtype)


@builtin
def min_value(dtype: object) -> Scalar:
    return cast(element_dtype(dtype).min_value, dtype)


@builtin
def cast(value: object, dtype: object) -> Scalar:
    if isinstance(value, str):
        raise mistake("T.cast takes the value first", "write T.cast(value, dtype), or T.Cast(dtype, value)")
    return Scalar(converted(value, element_dtype(dtype), "the value of a cast"))


@builtin
def Cast(dtype: object, value: object) -> Scalar:
    if isinstance(value, str):
        raise mistake("T.Cast takes the dtype first", "write T.Cast(dtype, value), or T.cast(value, dtype)")
    return cast(value, dtype)


@builtin
def reinterpret(value: object, dtype: object) -> Scalar:
    """Keep the bits. The dtype may come first."""
    if isinstance(value, str | type) or isinstance(dtype, Scalar):
        value, dtype = dtype, value
    expr, target = expression(value, "the value of T.reinterpret"), element_dtype(dtype)
    given, wanted = (each.bits * each.lanes for each in (expr.dtype, target))
    if given != wanted:
        raise mistake(
            f"T.reinterpret needs equal widths, but {describe(value)} has {given} bits "
            f"and {target} has {wanted}",
            f"convert it first, as in T.cast(value, T.uint{min(wanted, 64)})",
        )
    same = Call("reinterpret", (expr,), target)
    return Scalar(
        expr if expr.dtype == target else build.fold(same) if expr.dtype.lanes == target.lanes else same
    )


@builtin
def extract_lane(vector: object, lane: object) -> Scalar:
    expr, position = expression(vector, "the vector of T.extract_lane"), static_int(lane, "the lane")
    if expr.dtype.lanes == 1 or not 0 <= position < expr.dtype.lanes:
        raise mistake(f"a {expr.dtype} has no lane {position}", "pass a vector, and count its lanes from 0")
    return Scalar(Call("lane", (expr, promotion.typed(position)), expr.dtype.element))


@builtin
def index_to_coordinates(index: Any, shape: Any) -> list[Any]:
    """Unravel a row-major index."""
    coordinates = []
    for extent in reversed(list(shape)):
        coordinates.append(floormod(index, extent))
        index = floordiv(index, extent)
    return coordinates[::-1]


@builtin
def meta_var(value: Any) -> Any:
    """Name `value` without evaluating it."""
    tracer = active.get()
    if isinstance(value, Scalar) and not isinstance(value.expr.ty, PointerType):
        if tracer:
            tracer.growth.count_as_leaf(value.expr)  # That is how a script holds a deep expression.
        value = Alias(value.expr, value.origin)
    if tracer:
        tracer.kept += [value, *(value if isinstance(value, tuple | list) else ())]
    return value
