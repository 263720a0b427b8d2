"""What the tracer knows about integers, so that it can tell the extent of a slice.

Index arithmetic is exact, so each expression is restated in int64, with bound names written out and
with one symbol for all the loads of an element that no store can separate.
"""

from __future__ import annotations

from collections.abc import Callable

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.ir import Buffer, BufferLoad, Call, Cast, Const, Expr, Select, Var, build
from tilery.ir.traversal import map_children, walk

_EXACT_OPS = frozenset({"add", "sub", "mul", "neg", "floordiv", "floormod", "min", "max"})
# A name whose definition is larger, written out, stays opaque: chains of names can grow exponentially.
_MAX_DEFINITION_NODES = 200


class IndexFacts:
    def __init__(self, version: Callable[[Buffer], int]) -> None:
        """`version(buffer)` changes whenever the buffer's contents may have."""
        self._version = version
        self._symbols: dict[object, Var] = {}
        self._definitions: dict[Var, Expr] = {}
        self._sizes: dict[Var, int] = {}
        self._analyzer = Analyzer(self._definitions)

    def bind(self, var: Var, value: Expr) -> None:
        if var.dtype.is_integer:
            exact = self._exact(value)
            size = sum(self._sizes.get(node, 1) if isinstance(node, Var) else 1 for node in walk(exact))
            if size <= _MAX_DEFINITION_NODES:
                symbol = self._symbols[var] = build.var(var.name)
                self._definitions[symbol], self._sizes[symbol] = exact, size

    def iterate(self, var: Var, start: Expr, stop: Expr) -> None:
        low, high = self.bounds(start)[0], self.bounds(stop)[1] - 1
        self._analyzer.set_range(self._symbol(var, var), (low, max(low, high)))

    def bounds(self, expr: Expr) -> tuple[int, int]:
        """The least and the greatest value that `expr` may have."""
        return self._analyzer.bounds(self._exact(expr))

    def difference(self, a: Expr, b: Expr) -> tuple[int, int]:
        """The bounds of `a - b`."""
        return self._analyzer.bounds(build.call("sub", self._exact(a), self._exact(b)))

    def are_equal(self, a: Expr, b: Expr) -> bool:
        return a == b or self.difference(a, b) == (0, 0)

    def is_at_most(self, a: Expr, b: Expr) -> bool:
        """Whether `a <= b` is certain."""
        return a == b or self._analyzer.proves(build.call("le", self._exact(a), self._exact(b)))

    def _symbol(self, key: object, like: Expr) -> Var:
        if key not in self._symbols:
            symbol = self._symbols[key] = build.var("term")
            if like.dtype.bits < 64:
                self._analyzer.set_range(symbol, (int(like.dtype.min_value), int(like.dtype.max_value)))
        return self._symbols[key]

    def _exact(self, expr: Expr) -> Expr:
        match expr:
            case Const():
                return build.cast(expr, dtypes.int64)
            case Var():
                return self._symbol(expr, expr)
            case Cast(value) if value.dtype.is_integer and value.dtype.bits <= expr.dtype.bits >= 32:
                return self._exact(value)
            case Call(op, args) if op in _EXACT_OPS and expr.dtype.bits >= 32:
                return build.call(op, *map(self._exact, args))
        return self._symbol(self._key(expr), expr)

    def _key(self, expr: Expr) -> object:
        """Equal for two expressions only if their values are equal."""
        if isinstance(expr, BufferLoad):
            indices = tuple(self._analyzer.simplify(self._exact(index)) for index in expr.indices)
            return expr.buffer, indices, self._version(expr.buffer)
        if isinstance(expr, Call | Cast | Select):
            return expr.dtype, map_children(expr, self._operand)
        return expr

    def _operand(self, expr: Expr) -> Expr:
        if expr.dtype.is_integer:
            return Cast(self._analyzer.simplify(self._exact(expr)), expr.dtype)
        return self._symbols.setdefault(self._key(expr), build.var("term"))
