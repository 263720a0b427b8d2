"""Pieces of per-thread code that several lowerings need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilery.arith import Linear
from tilery.dtypes import int64
from tilery.errors import Span
from tilery.ir import Body, Expr, For, If, LoopKind, Node, Section, Stmt, Var, build
from tilery.ir.traversal import map_children, substitute, walk
from tilery.layout.threads import Digit, Digits, count_of, digit_of, merged, strides_of
from tilery.passes.simplify import escaping_jumps

# No thread has more registers, so a longer array is in memory however it is indexed.
MOST_UNROLLED = 256


def unrolled(var: Var, count: int, body: Body, most: int = MOST_UNROLLED) -> Body:
    if count == 1 and not escaping_jumps(body):
        return substitute(body, {var: build.index(0)})
    kind = LoopKind.UNROLL if count <= most else LoopKind.SERIAL
    return (For(var, build.index(0), build.index(count), body, kind),)


def for_each(name: str, count: int, make_body: Callable[[Expr], Body]) -> Body:
    if count == 1:
        return make_body(build.index(0))
    var = build.var(name)
    return unrolled(var, count, make_body(var))


def only_if(conditions: Sequence[Expr], body: Body) -> Body:
    condition = build.all_of(conditions)
    return body if condition == build.TRUE else (If(condition, body),)


def counters(rank: int) -> tuple[Var, ...]:
    return tuple(build.var("ijklmn"[axis % 6]) for axis in range(rank))


def ceil_divide(a: Expr, b: Expr | int) -> Expr:
    return build.call("floordiv", build.call("sub", build.call("add", a, b), 1), b)


def unravel(number: Expr, extents: Sequence[Expr | int]) -> tuple[Expr, ...]:
    """Row-major coordinates. The first takes whatever is left."""
    found: list[Expr] = []
    for extent in reversed(extents[1:]):
        found.insert(0, build.call("floormod", number, extent))
        number = build.call("floordiv", number, extent)
    return (number, *found) if extents else ()


def register_among(register: Expr, digits: Digits, keeps: Callable[[Digit], bool]) -> Expr:
    """The number that is left of `register` when only some of its digits are kept."""
    weights, weight = [], 1
    for digit in digits:
        weights.append(Digit(digit.size, 0, weight if keeps(digit) else 0))
        weight *= digit.size if keeps(digit) else 1
    return weighted(register, merged(weights)).to_expr(int64)


def weighted(number: Expr, digits: Digits) -> Linear:
    """The sum of each digit of `number` times its step."""
    total = Linear()
    for digit, stride in reversed(list(zip(digits, strides_of(digits), strict=True))):
        total += Linear({digit_of(number, stride, digit.size, count_of(digits)): 1}) * digit.step
    return total


def section(name: str, body: Body) -> Body:
    """`body` as one piece that needs no barrier, unless it is in pieces already."""
    if not body or any(isinstance(node, Section) for node in walk(body)):
        return body
    return (Section(name, body),)


def located(body: Body, span: Span | None) -> Body:
    """Give `span` to the statements that have none."""

    def rule(node: Node) -> Any:
        if not isinstance(node, Stmt):
            return node
        node = map_children(node, rule)
        return node if node.span else type(node)(*node.fields(), span=span)

    return map_children(body, rule)
