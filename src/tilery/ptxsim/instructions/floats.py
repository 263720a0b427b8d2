"""Floating-point arithmetic. The `.approx` forms give the correctly rounded result."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from tilery.ptxsim.batching import Arithmetic
from tilery.ptxsim.block import Step
from tilery.ptxsim.decoding import Decoder, Form, compute
from tilery.ptxsim.scalars import (
    F64,
    PRED,
    Array,
    Type,
    directed_sum,
    flush_subnormals,
    fused_multiply_add,
    narrow,
    sticky_sum,
    widen,
)

FLOATS = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")
MODES = ("rn", "rz", "rm", "rp")


def on_bits(
    function: Callable[..., Any], type: Type, rounding: str = "rn", flushes: bool = False
) -> Callable[..., Array]:
    """Turn a function of float64 values into one of the bits of `type`, which may be a pair."""
    element = type.element

    def apply(*inputs: Array) -> Array:
        values = [widen(bits.view(element.dtype), element) for bits in inputs]
        if flushes:
            values = [flush_subnormals(value, element) for value in values]
        result = narrow(function(*values), element, rounding)
        if flushes:
            result = narrow(flush_subnormals(widen(result, element), element), element)
        return result.view(type.dtype)

    return apply


def clamping(form: Form, function: Callable[..., Any]) -> Callable[..., Any]:
    match form.take("sat", "relu"):
        case "sat":
            return lambda *values: np.fmin(np.fmax(function(*values), 0.0), 1.0) + 0.0
        case "relu":
            return lambda *values: np.maximum(function(*values), 0.0) + 0.0
    return function


def _step(form: Form, type: Type, function: Callable[..., Any], arity: int, rounding: str = "rn") -> Step:
    def spread(_: list[Array], masks: list[Array]) -> Any:
        spoilt = np.bitwise_or.reduce(masks).view(type.element.dtype) != 0
        return (-spoilt.astype(type.element.dtype)).view(type.dtype)

    if type is F64 and rounding != "rn":
        raise form.refuse("in float64, only a sum has a choice of rounding")
    apply = on_bits(function, type, rounding, bool(form.take("ftz")))
    result, sources = form.destination(type), form.sources(*[type] * arity)
    return Arithmetic(
        form.statement.spelling, apply, result, sources, compute(apply, [result], sources, spread)
    )


def _arithmetic(form: Form) -> Step:
    type, is_fused = form.type(FLOATS), form.opcode in ("fma", "mad")
    rounding = form.need(*MODES) if is_fused else form.take(*MODES) or "rn"

    def add(a: Array, b: Array) -> Any:
        if rounding == "rm":
            # Rounding down, an exact zero from two signs is negative.
            return -sticky_sum(-a, -b)
        # Rounding a sum to nearest twice is harmless when both terms have the result's type.
        return a + b if rounding == "rn" and not is_fused else sticky_sum(a, b)

    function: Callable[..., Any]
    if type is F64 and rounding != "rn" and form.opcode in ("add", "sub"):
        sign = 1 if form.opcode == "add" else -1
        return _step(form, type, lambda a, b: directed_sum(a, sign * b, rounding), 2)
    if is_fused:
        function = fused_multiply_add if type is F64 else lambda a, b, c: add(a * b, c)
    else:
        function = (
            np.multiply if form.opcode == "mul" else add if form.opcode == "add" else lambda a, b: add(a, -b)
        )
    return _step(form, type, clamping(form, function), 3 if is_fused else 2, rounding)


def _function(function: Callable[..., Any], arity: int, *modes: str) -> Decoder:
    def decode(form: Form) -> Step:
        mode = form.need(*modes) if modes else "rn"
        return _step(form, form.type(FLOATS), function, arity, mode if mode in MODES else "rn")

    return decode


def _extreme(form: Form) -> Step:
    is_min, keeps_nan = form.opcode == "min", form.take("NaN")
    choose = (np.minimum if keeps_nan else np.fmin) if is_min else np.maximum if keeps_nan else np.fmax

    def extreme(a: Array, b: Array) -> Array:
        return np.where(a == b, np.where(np.signbit(a) == is_min, a, b), choose(a, b))

    return _step(
        form, form.type(FLOATS), lambda *values: reduce(extreme, values), 2 + (len(form.operands) == 4)
    )


def _copy_sign(form: Form) -> Step:
    type = form.type(["f32", "f64"])
    sign = type.dtype.type(1 << type.bits - 1)
    return compute(lambda a, b: a & sign | b & ~sign, [form.destination(type)], form.sources(type, type))


def _test(form: Form) -> Step:
    type = form.type(["f32", "f64"])
    tests: dict[str, Callable[[Array], Any]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
    }
    test = tests[form.need(*tests)]
    return compute(lambda a: test(widen(a, type)), [form.destination(PRED)], form.sources(type))


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(["add", "sub", "mul", "fma", "mad"], _arithmetic),
    "div": _function(np.divide, 2, *MODES, "approx", "full"),
    "rcp": _function(np.reciprocal, 1, *MODES, "approx"),
    "sqrt": _function(np.sqrt, 1, *MODES, "approx"),
    "rsqrt": _function(lambda x: 1 / np.sqrt(x), 1, "approx"),
    "ex2": _function(np.exp2, 1, "approx"),
    "lg2": _function(np.log2, 1, "approx"),
    "sin": _function(np.sin, 1, "approx"),
    "cos": _function(np.cos, 1, "approx"),
    "tanh": _function(np.tanh, 1, "approx"),
    "abs": _function(np.abs, 1),
    "neg": _function(np.negative, 1),
    "min": _extreme,
    "max": _extreme,
    "copysign": _copy_sign,
    "testp": _test,
}
