"""Moves, conversions, comparisons and selection."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilery.ptxsim.block import Slot, Step
from tilery.ptxsim.decoding import Decoder, Form, all_or_none, compute, moving
from tilery.ptxsim.instructions.floats import FLOATS, MODES, clamping
from tilery.ptxsim.regions import RANK_SHIFT, WINDOW_BYTES, WINDOWS
from tilery.ptxsim.scalars import (
    F32,
    F64,
    INTEGERS,
    PRED,
    ROUNDINGS,
    TYPES,
    U64,
    Array,
    Type,
    flush_subnormals,
    narrow,
    sticky_sum,
    widen,
)

_FLOATS = ("f16", "bf16", "f32", "f64")
_BYTE_PAIRS = ("e4m3x2", "e5m2x2")
_TO_WHOLE = [f"{mode}i" for mode in MODES]
_ORDERS: dict[str, Callable[[Array, Array], Any]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED_ORDERS: dict[str, Callable[[Array, Array], Any]] = {
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT_ORDERS: dict[str, Callable[[Array, Array], Any]] = {
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINATIONS: dict[str, np.ufunc] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _same(a: Array) -> Array:
    return a


def _pack(*parts: Array) -> Array:
    return np.stack(parts, axis=1).view(f"u{parts[0].itemsize * len(parts)}").ravel()


def _move(form: Form) -> Step:
    type = form.type()
    form.program.moves.append(form.instruction)
    count = max((len(operand) for operand in form.operands if isinstance(operand, list)), default=1)
    if count == 1:
        return compute(_same, [form.destination(type)], form.sources(type), moving(_same, 1))
    if count not in (2, 4) or (part := TYPES.get(f"b{type.bits // count}")) is None:
        raise form.refuse(f"it cannot be split in {count}")
    if isinstance(form.operands[0], str):
        results = [form.destination(type)]
        return compute(
            _pack, results, [form.source(part, name) for name in form.vector(count)], moving(_pack, count)
        )

    def unpack(a: Array) -> list[Array]:
        return list(a.view(part.dtype).reshape(-1, count).T.copy())

    results = [form.destination(part, name) for name in form.vector(count)]
    return compute(unpack, results, form.sources(type), moving(unpack, 1))


def _to_integer(x: Array, type: Type) -> Array:
    limits = np.iinfo(type.dtype)
    is_high = x >= float(limits.max)
    inside = np.where(is_high | np.isnan(x), 0, np.maximum(x, limits.min)).astype(type.dtype)
    return np.where(is_high, type.dtype.type(limits.max), inside)


def _convert_integer(form: Form, to: Type, of: Type) -> Step:
    result, sources = [form.destination(to)], form.sources(of)
    if not form.take("sat"):
        return compute(_same, result, sources, moving(_same, 1))
    inner, outer = np.iinfo(to.dtype), np.iinfo(of.dtype)
    return compute(
        lambda a: np.clip(a, max(inner.min, outer.min), min(inner.max, outer.max)), result, sources
    )


def _convert_bytes(form: Form) -> Step:
    """To or from a pair of 8-bit floats."""
    form.need("rn")
    to = form.type([*_BYTE_PAIRS, "f16x2"])
    of = form.type(["f32", "f16x2"] if to.bits == 16 else _BYTE_PAIRS)
    if to.bits == 16:
        form.need("satfinite")
    prepare = clamping(form, lambda a: widen(a, of.element))

    def elements(inputs: Sequence[Array]) -> Array:
        return (_pack(*inputs[::-1]) if of is F32 else inputs[0]).view(of.element.dtype)

    return compute(
        lambda *inputs: narrow(prepare(elements(inputs)), to.element).view(to.dtype),
        [form.destination(to)],
        form.sources(*[of] * (2 if of is F32 else 1)),
        lambda _, masks: all_or_none(elements(masks)).astype(to.element.dtype).view(to.dtype),
    )


def _convert(form: Form) -> Step:
    if form.has(_BYTE_PAIRS):
        return _convert_bytes(form)
    to, of = form.type([*INTEGERS, *_FLOATS, "f16x2", "bf16x2", "tf32"]), form.type([*INTEGERS, *_FLOATS])
    if not (to.precision or of.precision):
        return _convert_integer(form, to, of)
    flushes = form.take("ftz")

    def value(a: Array) -> Any:
        if of.precision:
            return flush_subnormals(widen(a, of), of) if flushes and of is F32 else widen(a, of)
        if of.bits < 64 or to is F64:
            return a.astype(np.float64)
        return sticky_sum((a >> 32) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64))

    if not to.precision:
        form.take("sat")
        to_whole = ROUNDINGS[form.need(*_TO_WHOLE)[:2]]
        return compute(
            lambda a: _to_integer(to_whole(value(a)), to), [form.destination(to)], form.sources(of)
        )
    whole = form.take(*_TO_WHOLE) if to is of else None
    is_exact = 0 < of.precision <= to.precision and of.max_exponent <= to.max_exponent
    rounding = form.take("rn") or "rn" if is_exact else form.need(*ROUNDINGS)
    if to is F64 and of.bits == 64 and rounding != "rn":
        raise form.refuse("float64 results round only to nearest")
    prepare = clamping(form, (lambda a: ROUNDINGS[whole[:2]](value(a))) if whole else value)
    limit = to.largest if form.take("satfinite") else None

    def convert(a: Array) -> Array:
        bits = narrow(np.clip(prepare(a), -limit, limit) if limit else prepare(a), to.element, rounding)
        return narrow(flush_subnormals(widen(bits, to), to), to) if flushes and to is F32 else bits

    if to.element is to:
        return compute(convert, [form.destination(to)], form.sources(of))
    return compute(
        lambda high, low: _pack(convert(low), convert(high)),
        [form.destination(to)],
        form.sources(of, of),
        lambda _, masks: _pack(*(all_or_none(mask).astype(np.uint16) for mask in reversed(masks))),
    )


def _convert_address(form: Form) -> Step:
    sign = -1 if form.take("to") else 1
    window = WINDOWS.get((form.space(*WINDOWS) or "").removesuffix("::cluster"))
    if window is None:
        raise form.refuse("it needs a state space")
    type, shift = form.type(["u64"]), np.uint64(sign * window % 2**64)
    return compute(lambda a: a + shift, [form.destination(type)], form.sources(type))


def _comparison(form: Form, type: Type) -> tuple[Callable[..., list[Array]], list[Slot]]:
    """A test, and its sources. It gives a pair's two outcomes, or else one outcome and its opposite."""
    element = type.element
    orders = _ORDERS | (_FLOAT_ORDERS if type.precision else {} if type.is_signed else _UNSIGNED_ORDERS)
    order, combination = orders[form.need(*orders)], form.take(*_COMBINATIONS)
    flushes = type.precision and form.take("ftz")
    sources, is_negated = form.sources(type, type), False
    if combination:
        other, is_negated = form.predicate()
        sources.append(other)

    def compare(a: Array, b: Array, *others: Array) -> list[Array]:
        if type.precision:
            a, b = widen(a.view(element.dtype), element), widen(b.view(element.dtype), element)
        holds = order(flush_subnormals(a, type), flush_subnormals(b, type)) if flushes else order(a, b)
        outcomes = [holds, ~holds] if element is type else [holds[::2], holds[1::2]]
        if combination:
            return [_COMBINATIONS[combination](outcome, others[0] != is_negated) for outcome in outcomes]
        return outcomes

    return compare, sources


def _set_predicate(form: Form) -> Step:
    results = [form.destination(PRED, name) for name in form.vector(1, 2)]
    compare, sources = _comparison(form, form.type([*INTEGERS, *FLOATS]))
    return compute(compare, results, sources)


def _set(form: Form) -> Step:
    to, of = form.type(["u16", "s16", "u32", "s32", *FLOATS]), form.type([*INTEGERS, *FLOATS])
    result, count = form.destination(to), of.bits // of.element.bits
    part = to.element if to.precision else TYPES[f"u{to.bits // count}"]
    if part.bits * count != to.bits:
        raise form.refuse("its types do not match")
    true = narrow(np.ones(1), part) if to.precision else ~np.zeros(1, part.dtype)
    compare, sources = _comparison(form, of)
    return compute(
        lambda *inputs: _pack(*(holds * true for holds in compare(*inputs)[:count])), [result], sources
    )


def _is_in_space(form: Form) -> Step:
    space = form.need("global", "shared", "shared::cta", "shared::cluster", "local", "const", "param")

    def test(address: Array) -> Any:
        windows = {
            name: address // WINDOW_BYTES == start // WINDOW_BYTES for name, start in WINDOWS.items() if start
        }
        windows["shared::cluster"] = windows["shared"]
        windows["shared"] = windows["shared::cta"] = address >> RANK_SHIFT == WINDOWS["shared"] >> RANK_SHIFT
        return (
            windows[space]
            if space in windows
            else ~(windows["shared::cluster"] | windows["local"] | windows["const"])
        )

    return compute(test, [form.destination(PRED)], form.sources(U64))


def _select(form: Form) -> Step:
    def select(a: Array, b: Array, condition: Array) -> Array:
        return np.where(condition, a, b)

    type = form.type([*INTEGERS, "f32", "f64"])
    return compute(select, [form.destination(type)], form.sources(type, type, PRED), moving(select, 2))


DECODERS: dict[str, Decoder] = {
    "mov": _move,
    "cvt": _convert,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    "setp": _set_predicate,
    "set": _set,
    "selp": _select,
}
