"""Split a loop whose counter is taken apart into digits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.arith import Analyzer
from tilery.arith.analyzer import factors, reads_memory, without_factor
from tilery.ir import Buffer, Call, Expr, For, Node, PrimFunc, build
from tilery.ir.effects import accesses, memory_written
from tilery.ir.traversal import defined_vars, free_vars, rewrite, substitute, walk
from tilery.passes.scoped import ScopedRewriter
from tilery.passes.simplify import escaping_jumps, simplify
from tilery.schedules.normalize.forms import ZERO


def with_a_loop_for_each_digit(func: PrimFunc) -> PrimFunc:
    """The iterations keep their order. Reads of inputs, such as packed weights, split nothing.

    Before:  for p in range(m * n): C[p // n, p % n] = A[p]
    After:   for p_outer, p in T.grid(m, n): C[p_outer, p] = A[p_outer * n + p]
    """
    while (split := _Splitter(func).run(func)) != func:
        func = simplify(split)
    return func


class _Splitter(ScopedRewriter):
    def __init__(self, func: PrimFunc) -> None:
        self._written = memory_written(func.body)
        self._parameters = {param.data for param in func.params if isinstance(param, Buffer)}

    def visit(self, node: Node, known: Analyzer) -> Any:
        if isinstance(node, Expr):
            return node
        if isinstance(node, For) and node.start == ZERO and not escaping_jumps(node.body):
            for radix in self._radices(node):
                if (count := _quotient(node.stop, radix, known)) is not None:
                    return _split(node, count, radix)
        return self.descend(node, known)

    def _radices(self, loop: For) -> list[Expr]:
        """What divides the counter in an index of a store, or of a result that the loop only applies."""
        found = accesses(loop.body)
        applies = all(
            each.buffer.data in self._parameters and loop.var in free_vars(each.indices or ())
            for each in found
            if each.writes
        )
        inner = {var for node in walk(loop) for var in defined_vars(node)}
        return [
            node.args[1]
            for access in found
            if access.writes or (applies and access.buffer.data in self._written)
            for node in walk(access.indices or ())
            if isinstance(node, Call) and node.op == "floordiv" and node.args[0] is loop.var
            if inner.isdisjoint(free_vars(node.args[1]))
        ]


def _quotient(extent: Expr, radix: Expr, known: Analyzer) -> Expr | None:
    """None unless `radix` certainly divides `extent`."""
    if reads_memory(extent) or reads_memory(radix) or known.bounds(radix)[0] < 0:
        return None
    if (size := build.as_int(radix)) is None:
        return without_factor(extent, radix) if radix in factors(extent) else None
    if size < 2:
        return None
    quotient, rest = known.linear(extent).divmod(size)
    return None if rest.terms or rest.constant else quotient.to_expr(extent.dtype)


def _split(loop: For, count: Expr, radix: Expr) -> For:
    high, low = (build.var(name, loop.var.dtype) for name in (f"{loop.var.name}_outer", loop.var.name))
    whole = build.call("add", build.call("mul", high, radix), low)

    def rule(node: Node) -> Node:
        if isinstance(node, Call) and node.op in ("floordiv", "floormod") and node.args == (whole, radix):
            return high if node.op == "floordiv" else low
        return node

    inner = replace(loop, var=low, stop=radix, body=rewrite(substitute(loop.body, {loop.var: whole}), rule))
    return For(high, ZERO, count, (inner,), span=loop.span)
