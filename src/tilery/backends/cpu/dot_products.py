"""Sums of products of the 16-bit halves of two words, which x86 does in one instruction."""

from __future__ import annotations

from tilery.backends.cpu import vectors
from tilery.backends.cpu.vector_helpers import fits_avx
from tilery.dtypes import int32
from tilery.ir import Call, Const, Expr, Node, PrimFunc, build
from tilery.ir.traversal import rewrite
from tilery.targets.cpu import CpuModel


def use_dot_products(func: PrimFunc, cpu: CpuModel) -> PrimFunc:
    """For vectors of int32. Both forms wrap alike.

    Before:  s + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)
    After:   s + dot_halves(a, b)
    """

    def rule(node: Node) -> Node:
        match node:
            case Call("add", (a, b)) if node.dtype.element == int32 and fits_avx(node.dtype.bytes, cpu):
                if dot := _as_dot(a, b):
                    return dot
                if isinstance(a, Call) and a.op == "add" and (dot := _as_dot(a.args[1], b)):
                    return build.call("add", a.args[0], dot)
        return node

    return rewrite(func, rule)


def _as_dot(one: Expr, other: Expr) -> Expr | None:
    for low, high in ((one, other), (other, one)):
        words = _words_of_product(low, is_low=True)
        if words and words == _words_of_product(high, is_low=False):
            return Call("dot_halves", words, one.dtype)
    return None


def _words_of_product(product: Expr, *, is_low: bool) -> tuple[Expr, Expr] | None:
    match product:
        case Call("mul", (a, b)):
            left, right = _word(a, is_low), _word(b, is_low)
            return (left, right) if left and right else None
    return None


def _word(half: Expr, is_low: bool) -> Expr | None:
    """The word of which `half` is the low or the high 16 bits, with their sign."""
    match half:
        case Call("broadcast", (scalar,)):
            word = _word(scalar, is_low)
            return word and vectors.broadcast(word, half.dtype.lanes)
        case Call("shr", (word, Const(16))) | Call("floordiv", (word, Const(0x10000))):
            return _before_shift(word) if is_low else word
    return None


def _before_shift(shifted: Expr) -> Expr | None:
    match shifted:
        case Call("shl", (word, Const(16))) | Call("mul", (word, Const(0x10000))):
            return word
    return None
