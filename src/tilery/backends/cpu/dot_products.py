"""Sums of products of the bytes of two words, for which x86 has instructions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

from tilery.backends.cpu import vectors
from tilery.backends.cpu.vector_helpers import fits_avx
from tilery.dtypes import int16, int32
from tilery.ir import Call, Const, Expr, Node, PrimFunc, build
from tilery.ir.traversal import map_children
from tilery.targets.cpu import CpuModel

_EACH_BYTE = 0x01010101


class _Field(NamedTuple):
    """Some neighbouring bits of a word, as a number."""

    word: Expr
    first: int
    bits: int
    is_signed: bool


class _Dot(NamedTuple):
    """The same `field` of each byte of one word, times the signed bytes of `other`."""

    field: _Field
    other: Expr


def use_dot_products(func: PrimFunc, cpu: CpuModel) -> PrimFunc:
    """For vectors of int32. A byte of `a` may give fewer bits than 8, or have a sign. Both forms wrap alike.

    Before:  s + (a & 255) * (b << 24 >> 24) + ... + (a >> 24 & 255) * (b >> 24)
    After:   dot_bytes(s, a, b)
    """

    def visit(node: Node) -> Any:
        if _is_sum(node) and isinstance(node, Call) and fits_avx(node.dtype.bytes, cpu):
            dots, others = _find_dots(list(_terms(node)))
            if dots:
                add = _add_quads if "avx512vnni" in cpu.features else _add_pairs
                return add(_total([*map(visit, others)] or [build.const(0, node.dtype)]), _unsigned(dots))
        return map_children(node, visit)

    return map_children(func, visit)


def _is_sum(node: Node) -> bool:
    return isinstance(node, Call) and node.op == "add" and node.dtype.element == int32


def _terms(node: Expr) -> Iterator[Expr]:
    pending = [node]
    while pending:
        if _is_sum(node := pending.pop()) and isinstance(node, Call):
            pending += reversed(node.args)
        else:
            yield node


def _total(terms: list[Expr]) -> Expr:
    return reduce(partial(build.call, "add"), terms)


def _find_dots(terms: list[Expr]) -> tuple[list[_Dot], list[Expr]]:
    """The whole dot products among `terms`, and the other terms."""
    places: defaultdict[_Dot, dict[int, int]] = defaultdict(dict)
    for place, term in enumerate(terms):
        for dot, byte in _dots_of(term):
            places[dot][byte] = place
    dots, taken = [], set[int]()
    for dot, by_byte in places.items():
        if len(by_byte) == 4 and taken.isdisjoint(by_byte.values()):
            dots.append(dot)
            taken.update(by_byte.values())
    return dots, [term for place, term in enumerate(terms) if place not in taken]


def _dots_of(term: Expr) -> Iterator[tuple[_Dot, int]]:
    """Each dot product of which `term` may be a part, and for which byte."""
    if isinstance(term, Call) and term.op == "mul":
        fields = [_field(factor) for factor in term.args]
        for a, b in (fields, fields[::-1]):
            if a and b:
                byte, first = divmod(a.first, 8)
                if first + a.bits <= 8 and (b.first, b.bits, b.is_signed) == (8 * byte, 8, True):
                    yield _Dot(a._replace(first=first), b.word), byte


def _field(value: Expr) -> _Field | None:
    match value:
        case Call("broadcast", (scalar,)):
            field = _field(scalar)
            return field and field._replace(word=vectors.broadcast(field.word, value.dtype.lanes))
        case Call("bit_and", (shifted, Const(mask))) if bits := _log2(int(mask) + 1):
            return _Field(*_unshifted(shifted, "shr", "floordiv"), bits, False)
        case Call("floormod", (shifted, Const(size))) if bits := _log2(int(size)):
            return _Field(*_unshifted(shifted, "shr", "floordiv"), bits, False)
    raised, down = _unshifted(value, "shr", "floordiv")
    word, up = _unshifted(raised, "shl", "mul")
    return _Field(word, down - up, 32 - down, True) if up <= down > 0 else None


def _unshifted(value: Expr, shift: str, scaling: str) -> tuple[Expr, int]:
    """What was shifted, and by how many bits. The simplifier may have written that as a `scaling`."""
    match value:
        case Call(op, (word, Const(count))) if op == shift and 0 < count < 32:
            return word, int(count)
        case Call(op, (word, Const(factor))) if op == scaling and (bits := _log2(int(factor))):
            return word, bits
    return value, 0


def _log2(number: int) -> int:
    """0 if `number` is no power of two."""
    return number.bit_length() - 1 if number > 0 and number.bit_count() == 1 else 0


def _unsigned(dots: list[_Dot]) -> list[tuple[_Dot, int]]:
    """The same sum, of unsigned fields, each with a factor: a sign bit is a field that counts negatively."""
    parts = []
    for dot in dots:
        word, first, bits, is_signed = dot.field
        fields = [(_Field(word, first, bits - is_signed, False), 1)]
        fields += [(_Field(word, first + bits - 1, 1, False), -(1 << bits - 1))] * is_signed
        parts += [(_Dot(field, dot.other), factor) for field, factor in fields if field.bits]
    return parts


def _as_bytes(field: _Field) -> Expr:
    word = build.call("shr", field.word, field.first) if field.first else field.word
    return word if field.bits == 8 else build.call("bit_and", word, ((1 << field.bits) - 1) * _EACH_BYTE)


def _add_quads(total: Expr, dots: list[tuple[_Dot, int]]) -> Expr:
    """By VNNI, which adds four products to each word."""
    for dot, factor in dots:
        operands = _as_bytes(dot.field), dot.other
        if factor == 1:
            total = build.call("dot_bytes", total, *operands)
        else:
            alone = build.call("dot_bytes", build.const(0, total.dtype), *operands)
            total = build.call("add", total, build.call("mul", alone, factor))
    return total


def _add_pairs(total: Expr, dots: list[tuple[_Dot, int]]) -> Expr:
    """By AVX2, which adds two products in each half word. Those are summed for as long as they must fit."""
    halves = int16.with_lanes(2 * total.dtype.lanes)
    alike: defaultdict[tuple[int, int], list[Expr]] = defaultdict(list)
    for (field, other), factor in dots:
        # Two products of whole bytes might not fit.
        bits = 4 if field.bits == 8 else field.bits
        for low in range(0, field.bits, bits):
            piece = _as_bytes(field._replace(first=field.first + low, bits=bits))
            alike[bits, factor << low].append(Call("dot_byte_pairs", (piece, other), halves))
    for (bits, factor), pairs in alike.items():
        most = int(int16.max_value) // (2 * ((1 << bits) - 1) * 128)
        for first in range(0, len(pairs), most):
            operands = _total(pairs[first : first + most]), build.const(factor, halves)
            total = build.call("add", total, Call("dot_halves", operands, total.dtype))
    return total
