"""Expressions as Python text."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tilery import dtypes
from tilery.ir import build
from tilery.ir.nodes import (
    AddressOf,
    Buffer,
    BufferLoad,
    Call,
    Cast,
    Const,
    Expr,
    Node,
    PointerType,
    Select,
    Var,
)
from tilery.ir.printer.writer import Writer, call_text, dtype_text, quoted, tuple_text, type_text
from tilery.ir.traversal import children

_OR, _AND, _NOT, _COMPARE, _BIT_OR, _BIT_XOR, _BIT_AND, _SHIFT, _SUM, _PRODUCT, _UNARY, _ATOM = range(12)

_INFIX = {
    "or": ("or", _OR),
    "and": ("and", _AND),
    "lt": ("<", _COMPARE),
    "le": ("<=", _COMPARE),
    "gt": (">", _COMPARE),
    "ge": (">=", _COMPARE),
    "eq": ("==", _COMPARE),
    "ne": ("!=", _COMPARE),
    "bit_or": ("|", _BIT_OR),
    "bit_xor": ("^", _BIT_XOR),
    "bit_and": ("&", _BIT_AND),
    "shl": ("<<", _SHIFT),
    "shr": (">>", _SHIFT),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "floordiv": ("//", _PRODUCT),
    "floormod": ("%", _PRODUCT),
}
_PREFIX = {"neg": ("-", _UNARY), "bit_not": ("~", _UNARY), "not": ("not ", _NOT)}
# The operators that `T` has under their own names.
_FUNCTIONS = frozenset(
    {"min", "max", "abs", "truncdiv", "truncmod", "popcount", "clz", "pow", "atan2", "fmod", "copysign"}
    | {"exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "sigmoid"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"}
    | {"floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite"}
)
# Tracing a line recurses on its syntax, so deeper parts get lines of their own.
_MAX_DEPTH = 24


class _Text(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def literal(node: Expr) -> str | None:
    """A Python literal that converts to the constant `node`, if there is one."""
    if not isinstance(node, Const):
        return None
    if not node.dtype.is_float:
        return repr(bool(node.value) if node.dtype.kind == "bool" else int(node.value))
    if not math.isfinite(node.value):
        return None
    shortest = float(str(np.float32(node.value))) if node.dtype.bits <= 32 else float(node.value)
    return repr(shortest if build.const(shortest, node.dtype) == node else float(node.value))


def _constant(node: Const) -> _Text:
    dtype = node.dtype
    text = literal(node)
    if text is None:
        is_positive = math.copysign(1, node.value) > 0
        if dtype.lanes == 1 and dtype.bits > 8 and math.isinf(node.value):
            return _Text(f"{'' if is_positive else '-'}T.infinity(T.{dtype})", _UNARY)
        text = quoted(str(node.value))
        if struct.pack("d", node.value) != struct.pack("d", float(str(node.value))):
            bits = struct.unpack("Q", struct.pack("d", node.value))[0]
            return _Text(call_text("T.ir.nan", hex(bits), dtype_text(dtype)))
    if dtype.lanes == 1 and (math.isfinite(node.value) or build.const(node.value, dtype) == node):
        return _Text(f"T.{dtype}({text})")
    return _Text(call_text("T.ir.const", text, dtype_text(dtype)))


def _adapts(node: Expr, op: str = "") -> bool:
    """Whether a literal for `node` would take its dtype from a run-time operand beside it."""
    if not isinstance(node, Const) or node.dtype.lanes > 1:
        return False
    if node.dtype.is_integer:
        if op in ("shl", "shr"):
            return 0 <= node.value <= node.dtype.bits
        is_small = dtypes.int32.min_value <= node.value <= dtypes.int32.max_value
        return is_small and (node.dtype.bits >= 32 or op.startswith("bit_"))
    return node.dtype.is_float and node.dtype.bits >= 32 and op != "pow"


class ExpressionPrinter(Writer):
    def expr(self, node: Expr) -> str:
        """Text that gives `node` where the front end makes a number int32, float32 or bool."""
        return self._operand(node, 0, node.dtype in (dtypes.int32, dtypes.float32, dtypes.bool_)).text

    def converted(self, node: Expr) -> str:
        """Text that gives `node` where the front end converts to its dtype."""
        return self._operand(node, 0, True).text

    def value(self, node: Expr) -> str:
        """Text that gives a `Scalar` and not a `Symbol`."""
        return self._plain(self._print(node, 0)).text

    def fits_one_line(self, node: Expr) -> bool:
        """Whether printing `node` is sure to add no lines ahead of its own."""
        level: list[Node] = [node]
        for _ in range(_MAX_DEPTH):
            level = [child for parent in level for child in children(parent)]
        return not level

    def sum(self, node: Expr, addend: int) -> str:
        return f"{self._print(node, 0).within(_SUM)} + {addend}"

    def index(self, node: Expr, depth: int = 0) -> str:
        # A negative literal would count from the end.
        is_bare = node.dtype == dtypes.int32 and (build.as_int(node) or 0) >= 0
        return self._operand(node, depth, is_bare).text

    def sizes(self, nodes: Iterable[Expr]) -> str:
        return tuple_text(map(self.expr, nodes))

    def element(self, buffer: Buffer, indices: Sequence[Expr], depth: int = 0) -> str:
        if buffer in self.variables:
            return self.names[buffer]
        return f"{self.names[buffer]}[{', '.join([self.index(index, depth) for index in indices]) or '()'}]"

    def _operand(self, node: Expr, depth: int, may_be_literal: bool) -> _Text:
        text = literal(node) if may_be_literal else None
        if text is None:
            return self._print(node, depth)
        return _Text(text, _UNARY if text.startswith("-") else _ATOM)

    def _plain(self, text: _Text) -> _Text:
        return _Text(f"+{text.text}", _UNARY) if text.text in self.symbols else text

    def _print(self, node: Expr, depth: int) -> _Text:
        """Text that gives a `Scalar` of `node`."""
        match node:
            case Var():
                return _Text(self.names.get(node) or f"T.ir.data({self.names[self.owners[node]]})")
            case Const():
                return _constant(node)
            case _ if depth >= _MAX_DEPTH:
                text, name = self._print(node, 0).text, self.fresh("part")
                self.line(f"{name} = T.meta_var({text})")
                self.symbols.add(name)
                return _Text(name)
            case BufferLoad(buffer, indices):
                return _Text(self.element(buffer, indices, depth + 1))
            case AddressOf(buffer, indices, writes):
                element = self.element(buffer, indices, depth + 1)
                return _Text(call_text("T.ir.address", element, writes=writes or None))
            case Cast(value, dtype):
                text = self._print(value, depth + 1).text
                if dtype.lanes > 1 or dtype == value.dtype or isinstance(value, Const):
                    return _Text(call_text("T.ir.cast", text, dtype_text(dtype)))
                return _Text(f"T.{dtype}({text})")
            case Select(condition, if_true, if_false):
                is_folded = isinstance(condition, Const)
                arms = self._pair("", if_true, if_false, depth + 1, is_adaptive=not is_folded)
                function = "T.ir.select" if is_folded else "T.if_then_else"
                return _Text(
                    call_text(function, self._print(condition, depth + 1).text, *[a.text for a in arms])
                )
        assert isinstance(node, Call), node
        return self._call(node, depth + 1)

    def _pair(self, op: str, a: Expr, b: Expr, depth: int, is_adaptive: bool = True) -> tuple[_Text, _Text]:
        left = self._operand(a, depth, is_adaptive and _adapts(a, op) and not isinstance(b, Const))
        return left, self._operand(b, depth, is_adaptive and _adapts(b, op))

    def _call(self, node: Call, depth: int) -> _Text:
        op, args = node.op, node.args
        if isinstance(node.type, PointerType):
            return _Text(call_text("T.call", quoted(op), self.expr(args[0]), dtype=type_text(node.type)))
        # Python itself decides `and` and `or` by a constant left side.
        if not all(isinstance(arg, Const) for arg in (args[:1] if op in ("and", "or") else args)):
            if op in _INFIX:
                symbol, precedence = _INFIX[op]
                if precedence == _COMPARE:
                    # Python swaps the sides if a literal is on the left, or a subclass on the right.
                    left = self._print(args[0], depth)
                    right = self._plain(self._operand(args[1], depth, _adapts(args[1])))
                else:
                    left, right = self._pair(op, args[0], args[1], depth)
                left_text = left.within(precedence + (precedence == _COMPARE))
                return _Text(f"{left_text} {symbol} {right.within(precedence + 1)}", precedence)
            if op in _PREFIX:
                symbol, precedence = _PREFIX[op]
                return _Text(symbol + self._print(args[0], depth).within(precedence), precedence)
            if op in _FUNCTIONS:
                texts = (
                    self._pair(op, args[0], args[1], depth) if args[1:] else (self._print(args[0], depth),)
                )
                return _Text(call_text(f"T.{op}", *[each.text for each in texts]))
            if (
                op == "reinterpret"
                and args[0].dtype != node.dtype
                and args[0].dtype.lanes == node.dtype.lanes == 1
            ):
                return _Text(
                    call_text("T.reinterpret", self._print(args[0], depth).text, dtype_text(node.dtype))
                )
        operands = [self._operand(arg, depth, arg.dtype == dtypes.int32).text for arg in args]
        return _Text(call_text("T.call", quoted(op), *operands, dtype=dtype_text(node.dtype)))
