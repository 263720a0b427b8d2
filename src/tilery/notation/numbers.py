"""Arithmetic on values. A complex one is a pair of floats, so the IR needs no complex type."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.dtypes import DType
from tilery.notation.code import Code, Scalar, call, scalar, select
from tilery.notation.terms import ValueType, real_type

# The real part, and the imaginary one if there is any.
Number = tuple[Scalar, ...]

# Beyond this, tanh is 1 to the last bit of a float64.
_TANH_SATURATES = 22


def part_type(dtype: ValueType) -> DType:
    return DType(real_type(dtype).name)


def constant(value: complex, dtype: ValueType) -> Number:
    parts = (value.real, value.imag) if dtype.kind == "c" else (value,)
    return tuple(scalar(part.real, part_type(dtype)) for part in parts)


def convert(value: Number, dtype: ValueType) -> Number:
    """`value` with the parts that `dtype` has."""
    return (*(part.to(part_type(dtype)) for part in value), *constant(0, dtype)[len(value) :])


def apply(code: Code, op: str, args: Sequence[Number], dtype: ValueType) -> Number:
    """The operation of an `Apply` of the type `dtype`."""
    values = [tuple(part.to(part_type(dtype)) for part in arg) for arg in args]
    if op in ("add", "sub"):
        return tuple(call(op, a, b) for a, b in zip(*(convert(each, dtype) for each in values), strict=True))
    if op == "neg":
        return tuple(-part for part in values[0])
    if op in ("mul", "group"):
        total = values[0]
        for value in values[1:]:
            total = _multiply(code, total, value)
        return total
    if op == "div":
        return _divide(code, *values)
    value = _named(code, values[0])
    return (_real_function(op, *value),) if len(value) == 1 else _complex_function(code, op, *value)


def _named(code: Code, value: Number) -> Number:
    return tuple(map(code.let, ("re", "im") if len(value) > 1 else ("value",), value))


def _multiply(code: Code, left: Number, right: Number) -> Number:
    if len(left) == len(right) == 1:
        return (left[0] * right[0],)
    left, right = sorted((_named(code, left), _named(code, right)), key=len)
    if len(left) == 1:
        return tuple(left[0] * part for part in right)
    (a, b), (c, d) = left, right
    return a * c - b * d, a * d + b * c


def _divide(code: Code, top: Number, bottom: Number) -> Number:
    if len(bottom) == 1:
        (divisor,) = _named(code, bottom)
        return tuple(part / divisor for part in top)
    # Smith's method, which does not overflow on the way.
    (a, b), (c, d) = (*_named(code, top), scalar(0, top[0].dtype))[:2], _named(code, bottom)
    is_flat = code.let("is_flat", call("abs", c) >= call("abs", d))
    ratio = code.let("ratio", select(d.equals(0), d, select(is_flat, d / c, c / d)))
    scale = code.let("scale", select(is_flat, c + d * ratio, c * ratio + d))
    return select(is_flat, a + b * ratio, a * ratio + b) / scale, select(
        is_flat, b - a * ratio, b * ratio - a
    ) / scale


def _real_function(name: str, x: Scalar) -> Scalar:
    if name in ("real", "conj") or (x.dtype.is_integer and name in ("floor", "ceil", "trunc", "round")):
        return x
    match name:
        case "imag":
            return scalar(0, x.dtype)
        case "square":
            return x * x
        case "relu":
            return call("max_nan", x, 0)
        case "sign":
            return select(x > 0, 1, select(x < 0, -1, x))
    return call(name, x)


def _magnitude(code: Code, a: Scalar, b: Scalar) -> Scalar:
    sizes = call("abs", a), call("abs", b)
    large, small = code.let("large", call("max_nan", *sizes)), call("min", *sizes)
    ratio = code.let("ratio", select(large > 0, small / large, 0))
    is_infinite = call("isinf", a) | call("isinf", b)
    return code.let("magnitude", select(is_infinite, math.inf, large * call("sqrt", 1 + ratio * ratio)))


def _complex_function(code: Code, name: str, a: Scalar, b: Scalar) -> Number:
    match name:
        case "real" | "imag":
            return (a if name == "real" else b,)
        case "conj":
            return a, -b
        case "abs":
            return (_magnitude(code, a, b),)
        case "square":
            return _multiply(code, (a, b), (a, b))
        case "sign":
            size = _magnitude(code, a, b)
            return select(size.equals(0), 0, a / size), select(size.equals(0), 0, b / size)
        case "exp":
            size = code.let("magnitude", call("exp", a))
            return size * call("cos", b), select(b.equals(0), b, size * call("sin", b))
        case "log":
            return call("log", _magnitude(code, a, b)), call("atan2", b, a)
        case "sqrt":
            large = code.let("large", call("sqrt", call("abs", a) * 0.5 + _magnitude(code, a, b) * 0.5))
            small = code.let("small", select(large.equals(0), 0, call("abs", b) / (large * 2)))
            return select(a >= 0, large, small), call("copysign", select(a >= 0, small, large), b)
        case "sinh":
            return call("sinh", a) * call("cos", b), call("cosh", a) * call("sin", b)
        case "cosh":
            return call("cosh", a) * call("cos", b), call("sinh", a) * call("sin", b)
        case "tanh":  # Kahan's formula
            t, s = code.let("t", call("tan", b)), code.let("s", call("sinh", a))
            beta = code.let("beta", 1 + t * t)
            divisor = code.let("divisor", 1 + beta * s * s)
            real = beta * call("cosh", a) * s / divisor
            return select(
                call("abs", a) > _TANH_SATURATES, call("copysign", scalar(1, a.dtype), a), real
            ), t / divisor
    # cos(z) = cosh(iz), sin(z) = -i sinh(iz) and tan(z) = -i tanh(iz).
    real, imaginary = _complex_function(code, f"{name}h", -b, a)
    return (real, imaginary) if name == "cos" else (imaginary, -real)
