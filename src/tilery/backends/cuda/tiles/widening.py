"""Turns a step of 8-bit floats into two steps of float16, for tensor cores that take nothing smaller.

Every value is kept exactly. The terms change their order, but alike in A and in B.
"""

from __future__ import annotations

from dataclasses import replace

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.cuda.tiles.code import WORD_BYTES, repeated, total
from tilery.dtypes import DType, uint32
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    DeclBuffer,
    Expr,
    Scope,
    build,
)

WIDENED = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)
_ORDERS = (0x5140, 0x7362)  # of `prmt`: they pair up the first two bytes of two words, and the last two
_TWO_256S = 0x5C005C00  # the biases of e4m3 and float16 differ by 8


def widen(operand: Buffer, first: Expr, count: int, rows: int, known: Analyzer) -> tuple[Body, Buffer]:
    """`count` words from word `first` on, which take turns among `rows` rows, as twice as many."""
    size = build.static_ints(operand.shape)[0] // WORD_BYTES
    words = replace(operand, dtype=uint32, shape=(build.index(size),))
    halves = build.buffer(f"{operand.name}_halves", (2 * count,), uint32, Scope.LOCAL)

    def convert(n: Expr, known: Analyzer) -> Body:
        word, low, high = (build.var(name, uint32) for name in ("word", "low", "high"))
        body: Body = (Bind(word, BufferLoad(words, (known.simplify(total(first, n)),))),)
        body += tuple(map(Bind, (low, high), _bytes_of_halves(word, operand.dtype)))
        place = total((build.call("floordiv", n, rows), 2 * rows), build.call("floormod", n, rows))
        for number, order in enumerate(_ORDERS):
            pair = Call("prmt", (low, high, build.const(order, uint32)), uint32)
            if operand.dtype == dtypes.float8_e4m3fn:
                pair = Call("mul_f16x2", (pair, build.const(_TWO_256S, uint32)), uint32)
            body += (BufferStore(halves, (known.simplify(total(place, number * rows)),), pair),)
        return body

    return (DeclBuffer(words), Allocate(halves), *repeated("n", count, known, convert)), halves


def _bytes_of_halves(word: Expr, dtype: DType) -> tuple[Expr, Expr]:
    """The low and the high bytes of four float16 that have the same sign, exponent and fraction bits."""

    def each(op: str, value: Expr, byte: int) -> Expr:
        return build.call(op, value, build.const(byte * 0x01010101, uint32))

    if dtype == dtypes.float8_e5m2:
        return build.const(0, uint32), word
    one, seven = build.const(1, uint32), build.const(7, uint32)
    size = each("bit_and", word, 0x7F)
    # Only NaN carries into the top bit, which completes an exponent of all ones.
    size = build.call("bit_or", size, each("bit_and", each("add", size, 1), 0x80))
    high = each("bit_and", build.call("shr", size, one), 0x7F)
    low = each("bit_and", build.call("shl", word, seven), 0x80)
    return low, build.call("bit_or", high, each("bit_and", word, 0x80))
