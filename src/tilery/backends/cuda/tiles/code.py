"""Shorthand for the per-thread code of this package."""

from __future__ import annotations

from collections.abc import Callable

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.ir import AddressOf, Body, Buffer, Call, Evaluate, Expr, For, LoopKind, build

WORD_BYTES = 4


def instruction(op: str, *args: Expr | int) -> Evaluate:
    operands = tuple(arg if isinstance(arg, Expr) else build.const(int(arg), dtypes.int32) for arg in args)
    return Evaluate(Call(op, operands, dtypes.int32))


def total(*terms: tuple[Expr, int] | Expr | int) -> Expr:
    """A sum of indices, where a pair stands for a product."""
    found: Expr = build.index(0)
    for term in terms:
        found = build.call("add", found, build.call("mul", *term) if isinstance(term, tuple) else term)
    return found


def register(array: Buffer, place: Expr, known: Analyzer, *, writes: bool = False) -> AddressOf:
    return AddressOf(array, (known.simplify(place),), writes)


def repeated(
    name: str,
    count: int,
    known: Analyzer,
    body: Callable[[Expr, Analyzer], Body],
    kind: LoopKind = LoopKind.UNROLL,
) -> Body:
    """A loop, whose `body` is made from the counter and from what is known inside."""
    start, stop = build.index(0), build.index(count)
    if count <= 1:
        return body(start, known) if count else ()
    var = build.var(name)
    return (For(var, start, stop, body(var, known.in_loop(var, start, stop)), kind),)
