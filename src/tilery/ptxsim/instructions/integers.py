"""Integer arithmetic and bit manipulation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.ptxsim.block import Slot, Step
from tilery.ptxsim.decoding import Decoder, Form, Spread, compute, moving
from tilery.ptxsim.scalars import PRED, TYPES, U32, Array

NUMBERS = ("u16", "u32", "u64", "s16", "s32", "s64")
BITS = ("b16", "b32", "b64")
_WORDS = ("b32", "b64")


def _plain(
    function: Callable[..., Any], arity: int, types: tuple[str, ...], spread: Spread | None = None
) -> Decoder:
    def decode(form: Form) -> Step:
        type = form.type(types)
        return compute(function, [form.destination(type)], form.sources(*[type] * arity), spread)

    return decode


def _remainder(a: Array, b: Array) -> Any:
    return np.fmod(a, b)


def _quotient(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


def _multiply(form: Form) -> Step:
    half, type = form.need("lo", "hi", "wide"), form.type(NUMBERS)
    double = TYPES.get(f"{type.name[0]}{2 * type.bits}")
    result = double if half == "wide" else type
    if result is None:
        raise form.refuse("there is no wider type")

    def multiply(a: Array, b: Array, *addend: Array) -> Any:
        if half == "lo":
            product = a * b
        else:
            product = a.astype(double.dtype if double else object) * b.astype(
                double.dtype if double else object
            )
            product = (product >> type.bits).astype(type.dtype) if half == "hi" else product
        return product + addend[0] if addend else product

    results = [form.destination(result)]
    return compute(multiply, results, form.sources(type, type, *[result] * (form.opcode == "mad")))


def _carrying(form: Form) -> Step:
    """Extended precision: `.cc` sets the carry, and an opcode that ends in "c" takes it."""
    operation, takes_carry, sets_carry = form.opcode[:3], form.opcode.endswith("c"), form.take("cc")
    is_high = operation == "mad" and form.need("lo", "hi") == "hi"
    type, carry = form.type(["u32", "u64", "s32", "s64"]), Slot(form.program.slot("carry", PRED), PRED)
    results, modulus = [form.destination(type), *[carry] * bool(sets_carry)], 1 << type.bits
    sources = form.sources(*[type] * (3 if operation == "mad" else 2))

    def apply(*inputs: Array) -> list[Array]:
        *factors, other, carried = (value.astype(object) for value in inputs)
        first = math.prod(factors) >> type.bits * is_high
        total = first % modulus + (other % modulus + carried) * (-1 if operation == "sub" else 1)
        return [(total % modulus).astype(type.unsigned), total // modulus != 0]

    return compute(apply, results, [*sources, carry if takes_carry else form.constant(0, PRED)])


def _or_carrying(plain: Decoder) -> Decoder:
    return lambda form: (_carrying if form.has(["cc"]) else plain)(form)


def _dot_product(form: Form) -> Step:
    """Four bytes by four, or two halves by two of the four bytes."""
    is_pair = form.opcode == "dp2a"
    chosen = slice(None) if not is_pair else slice(2) if form.need("lo", "hi") == "lo" else slice(2, 4)
    types = [form.type(["u32", "s32"]) for _ in range(2)]

    def dot(a: Array, b: Array, total: Array) -> Any:
        x = a.view(f"{a.dtype.kind}{1 + is_pair}").astype(np.int64).reshape(len(a), -1)
        return total + (x * b.view(f"{b.dtype.kind}1").reshape(-1, 4)[:, chosen]).sum(axis=1)

    return compute(dot, [form.destination(U32)], form.sources(*types, U32))


def _multiply_24_bits(form: Form) -> Step:
    shift, type = 16 * (form.need("lo", "hi") == "hi"), form.type(["u32", "s32"])

    def multiply(a: Array, b: Array, *addend: Array) -> Any:
        return ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift) + sum(addend)

    return compute(multiply, [form.destination(type)], form.sources(*[type] * (2 + (form.opcode == "mad24"))))


def _pairwise(function: Callable[..., Any], plain: Decoder) -> Decoder:
    """An operation that also takes pairs of halves, or `.relu`."""

    def decode(form: Form) -> Step | None:
        if not form.has(["s16x2", "u16x2", "relu"]):
            return plain(form)
        dtype, is_relu = TYPES[form.need("s16x2", "u16x2", "s32")[:3]].dtype, form.take("relu")

        def apply(a: Array, b: Array) -> Any:
            result = function(a.view(dtype), b.view(dtype))
            return (np.maximum(result, 0) if is_relu else result).view(np.uint32)

        return compute(apply, [form.destination(U32)], form.sources(U32, U32))

    return decode


def _extend(form: Form) -> Step:
    clamps, type = form.need("clamp", "wrap") == "clamp", form.type(["u32", "s32"])

    def extend(a: Array, length: Array) -> Any:
        spare = (32 - (np.minimum(length, 32) if clamps else length & 31)).astype(a.dtype)
        return a << spare >> spare

    return compute(extend, [form.destination(type)], form.sources(type, U32), moving(extend, 1))


def _bit_mask(form: Form) -> Step:
    clamps, type = form.need("clamp", "wrap") == "clamp", form.type(["b32"])

    def mask(*inputs: Array) -> Any:
        start, length = (np.minimum(value, 32) if clamps else value & 31 for value in inputs)
        return _ones(length) << start

    return compute(mask, [form.destination(type)], form.sources(type, type))


def _shift(form: Form) -> Step:
    is_left = form.opcode == "shl"
    type = form.type(BITS if is_left else BITS + NUMBERS)

    def shift(a: Array, amount: Array) -> Any:
        # NumPy, like PTX, shifts every bit out when the amount is the width.
        amount = np.minimum(amount, type.bits).astype(a.dtype)
        return a << amount if is_left else a >> amount

    return compute(shift, [form.destination(type)], form.sources(type, U32), moving(shift, 1))


def _funnel_shift(form: Form) -> Step:
    is_left, clamps = form.need("l", "r") == "l", form.need("clamp", "wrap") == "clamp"
    type = form.type(["b32"])

    def shift(low: Array, high: Array, amount: Array) -> Any:
        amount = np.minimum(amount, 32) if clamps else amount & 31
        both = high.astype(np.uint64) << 32 | low
        return both << amount >> 32 if is_left else both >> amount

    return compute(shift, [form.destination(type)], form.sources(type, type, U32), moving(shift, 2))


def _ones(count: Array) -> Any:
    return ~(~np.uint64(0) << count.astype(np.uint64))


def _extract(form: Form) -> Step:
    type = form.type(["u32", "u64", "s32", "s64"])

    def extract(a: Array, start: Array, length: Array) -> Any:
        start, length = start & 0xFF, length & 0xFF
        field = (a >> np.minimum(start, type.bits).astype(a.dtype)).astype(np.uint64) & _ones(length)
        if type.is_signed:
            top = np.minimum(start + length - 1, type.bits - 1).astype(a.dtype)
            return np.where((length > 0) & (a >> top & 1 == 1), field | ~_ones(length), field)
        return field

    return compute(extract, [form.destination(type)], form.sources(type, U32, U32), moving(extract, 1))


def _insert(form: Form) -> Step:
    type = form.type(_WORDS)

    def insert(field: Array, base: Array, start: Array, length: Array) -> Any:
        mask = _ones(length & 0xFF) << (start & 0xFF)
        return base & ~mask | field.astype(np.uint64) << (start & 0xFF) & mask

    return compute(insert, [form.destination(type)], form.sources(type, type, U32, U32), moving(insert, 2))


def _permute(low: Array, high: Array, selectors: Array) -> Array:
    both, result = high.astype(np.uint64) << 32 | low, np.zeros(len(low), np.uint64)
    for i in range(4):
        byte = both >> (selectors >> 4 * i & 7) * 8 & 0xFF
        result |= np.where(selectors >> 4 * i & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    return result


def _lookup(form: Form) -> Step:
    type = form.type(["b32"])
    result, sources, table = form.destination(type), form.sources(type, type, type), form.immediate()

    def look_up(a: Array, b: Array, c: Array) -> Array:
        value = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                value |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return value

    def spread(inputs: list[Array], masks: list[Array]) -> Array:
        spoilt = np.zeros_like(inputs[0])
        for flips in range(1, 8):
            flipped = [x ^ masks[i] if flips >> i & 1 else x for i, x in enumerate(inputs)]
            spoilt |= look_up(*flipped) ^ look_up(*inputs)
        return spoilt

    return compute(look_up, [result], sources, spread)


def _bit_length(a: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.asarray(np.bitwise_count(a), np.int64)


def _count(form: Form) -> Step:
    type = form.type(_WORDS)
    count = np.bitwise_count if form.opcode == "popc" else lambda a: type.bits - _bit_length(a)
    return compute(count, [form.destination(U32)], form.sources(type))


def _find_top_bit(form: Form) -> Step:
    as_shift, type = form.take("shiftamt"), form.type(["u32", "u64", "s32", "s64"])

    def find(a: Array) -> Any:
        top = _bit_length(np.where(a < 0, ~a, a)) - 1
        return np.where(top < 0, top, type.bits - 1 - top) if as_shift else top

    return compute(find, [form.destination(U32)], form.sources(type))


def _reverse(a: Array) -> Array:
    return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype)


_LOGICAL = (*BITS, "pred")
DECODERS: dict[str, Decoder] = {
    "add": _pairwise(np.add, _or_carrying(_plain(np.add, 2, NUMBERS))),
    "sub": _or_carrying(_plain(np.subtract, 2, NUMBERS)),
    "mul": _multiply,
    "mad": _or_carrying(_multiply),
    **dict.fromkeys(["addc", "subc", "madc"], _carrying),
    **dict.fromkeys(["dp4a", "dp2a"], _dot_product),
    **dict.fromkeys(["mul24", "mad24"], _multiply_24_bits),
    "sad": _plain(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, 3, NUMBERS),
    "szext": _extend,
    "bmsk": _bit_mask,
    "div": _plain(_quotient, 2, NUMBERS),
    "rem": _plain(_remainder, 2, NUMBERS),
    "min": _pairwise(np.minimum, _plain(np.minimum, 2, NUMBERS)),
    "max": _pairwise(np.maximum, _plain(np.maximum, 2, NUMBERS)),
    "abs": _plain(np.abs, 1, NUMBERS[3:]),
    "neg": _plain(np.negative, 1, NUMBERS[3:]),
    "and": _plain(np.bitwise_and, 2, _LOGICAL, lambda x, u: u[0] & u[1] | u[0] & x[1] | u[1] & x[0]),
    "or": _plain(np.bitwise_or, 2, _LOGICAL, lambda x, u: u[0] & u[1] | u[0] & ~x[1] | u[1] & ~x[0]),
    "xor": _plain(np.bitwise_xor, 2, _LOGICAL, lambda _, u: u[0] | u[1]),
    "not": _plain(np.invert, 1, _LOGICAL, lambda _, u: u[0]),
    "cnot": _plain(np.logical_not, 1, BITS),
    "lop3": _lookup,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract,
    "bfi": _insert,
    "prmt": _plain(_permute, 3, ("b32",), moving(_permute, 2)),
    "popc": _count,
    "clz": _count,
    "bfind": _find_top_bit,
    "brev": _plain(_reverse, 1, _WORDS, moving(_reverse, 1)),
}
