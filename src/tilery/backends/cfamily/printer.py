"""Lowered IR as C. A dialect supplies the spelling of types, and of whatever C has no operator for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tilery import dtypes
from tilery.arith import simplify
from tilery.backends.cfamily.text import Names, string_literal
from tilery.dtypes import DType
from tilery.errors import Span
from tilery.ir import (
    AddressOf,
    Allocate,
    Bind,
    Body,
    Break,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Const,
    Continue,
    DeclBuffer,
    Evaluate,
    Expr,
    For,
    If,
    PointerType,
    Scope,
    Select,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.storage import element_offset

# Binding strengths, as in C.
CHOICE, OR, AND, BIT_OR, BIT_XOR, BIT_AND, EQUALITY, ORDER, SHIFT, SUM, PRODUCT, PREFIX, ATOM = range(13)

_INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "bit_and": ("&", BIT_AND),
    "bit_or": ("|", BIT_OR),
    "bit_xor": ("^", BIT_XOR),
    "lt": ("<", ORDER),
    "le": ("<=", ORDER),
    "gt": (">", ORDER),
    "ge": (">=", ORDER),
    "eq": ("==", EQUALITY),
    "ne": ("!=", EQUALITY),
    "and": ("&&", AND),
    "or": ("||", OR),
}
_PREFIX = {"neg": "-", "bit_not": "~", "not": "!"}


class Code(NamedTuple):
    text: str
    strength: int = ATOM

    def within(self, strength: int) -> str:
        return self.text if self.strength >= strength else f"({self.text})"


def infix(left: Code, symbol: str, right: Code, strength: int) -> Code:
    # Few readers know how shifts and bitwise operators bind, so their operands get parentheses.
    needed = PREFIX if strength in (BIT_OR, BIT_XOR, BIT_AND, SHIFT) else strength
    return Code(f"{left.within(needed)} {symbol} {right.within(max(needed, strength + 1))}", strength)


class CPrinter:
    long_suffix = "ll"  # of a literal of 64 bits

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.names = Names(reserved)
        self.prints_line_directives = False
        self.span: Span | None = None  # of the statement that is being printed
        self._spellings: dict[Var, str] = {}
        self._declared_by_store: set[Var] = set()
        self._lines: list[str] = []
        self._depth = 0

    # What a dialect supplies

    def type_name(self, dtype: DType) -> str:
        raise NotImplementedError

    def intrinsic(self, node: Call) -> Code:
        raise NotImplementedError

    # Text

    @staticmethod
    def line_directive(span: Span) -> str:
        return f"#line {span.line} {string_literal(span.file)}"

    def line(self, text: str) -> None:
        if self.prints_line_directives and self.span and text:
            self._lines.append(self.line_directive(self.span))
        self._lines.append("    " * self._depth + text if text else "")

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        self.names.enter()
        yield
        self.names.leave()
        self._depth -= 1

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        with self.indented():
            yield
        self.line("}")

    def take(self) -> str:
        text, self._lines = "".join(f"{line}\n" for line in self._lines), []
        return text

    def name(self, var: Var) -> str:
        return self._spellings.get(var) or self.declare(var)

    def declare(self, var: Var) -> str:
        """Give `var` a name that is free until the end of the current block."""
        self._spellings[var] = self.names.take(var.name)
        return self._spellings[var]

    # Statements

    def declare_by_stores(self, body: Body) -> None:
        """Have each mutable scalar that `body` sets at once declared by that store."""
        for node, following in pairwise(body):
            match node, following:
                case Allocate(buffer), BufferStore(stored) if stored == buffer and buffer.scope is Scope.VAR:
                    self._declared_by_store.add(buffer.data)

    def statements(self, body: Body) -> None:
        outer = self.span
        for node in body:
            self.span = node.span or outer
            self.statement(node)
        self.span = outer

    def statement(self, node: Stmt) -> None:
        match node:
            case Bind(var, value):
                text = self.expr(value)
                self.line(f"const {self.type_name(var.dtype)} {self.declare(var)} = {text};")
            case BufferStore(buffer, _, value) if buffer.data in self._declared_by_store:
                self._declared_by_store.remove(buffer.data)
                self.line(f"{self.type_name(buffer.dtype)} {self.declare(buffer.data)} = {self.expr(value)};")
            case BufferStore(buffer, indices, value):
                self.line(f"{self.element(buffer, indices).text} = {self.expr(value)};")
            case Evaluate(call):
                self.line(f"{self.expr(call)};")
            case If():
                self._branches(node)
            case For():
                self._loop(node)
            case While(condition, body):
                with self.block(f"while ({self.expr(condition)})"):
                    self.statements(body)
            case Break():
                self.line("break;")
            case Continue():
                self.line("continue;")
            case DeclBuffer():
                pass  # Each access spells out its own view.
            case _:
                raise AssertionError(f"{type(node).__name__} was not lowered")

    def _branches(self, node: If) -> None:
        self.line(f"if ({self.expr(node.condition)}) {{")
        with self.indented():
            self.statements(node.then_body)
        if node.else_body:
            self.line("} else {")
            with self.indented():
                self.statements(node.else_body)
        self.line("}")

    def _loop(self, node: For) -> None:
        start, stop = self.expr(node.start), self.expr(node.stop)
        self.names.enter()
        counter = self.declare(node.var)
        setup = f"{self.type_name(node.var.dtype)} {counter} = {start}"
        if not isinstance(node.stop, Const | Var):
            limit = self.names.take(f"{counter}_stop")
            setup, stop = f"{setup}, {limit} = {stop}", limit
        with self.block(f"for ({setup}; {counter} < {stop}; {counter}++)"):
            self.statements(node.body)
        self.names.leave()

    # Expressions

    def expr(self, node: Expr) -> str:
        return self.code(node).text

    def code(self, node: Expr) -> Code:
        match node:
            case Var():
                return Code(self.name(node))
            case Const():
                return self.constant(node)
            case BufferLoad(buffer, indices):
                return self.element(buffer, indices)
            case AddressOf(buffer, indices):
                return Code(f"&{self.element(buffer, indices).text}", PREFIX)
            case Cast():
                return self.cast(node)
            case Select():
                return self.select(node)
            case Call():
                return self.call(node)
        raise AssertionError(f"{type(node).__name__} was not lowered")

    def converted(self, code: Code, dtype: DType) -> Code:
        return Code(f"({self.type_name(dtype)}){code.within(PREFIX)}", PREFIX)

    def constant(self, node: Const) -> Code:
        value, dtype = node.value, node.dtype
        if dtype.is_float:
            text = _float_literal(float(value), dtype)
        elif value == dtype.min_value and dtype in (dtypes.int32, dtypes.int64):
            return Code(f"INT{dtype.bits}_MIN")
        else:
            suffixes = {dtypes.uint32: "u", dtypes.uint64: f"u{self.long_suffix}"}
            text = f"{int(value)}{suffixes.get(dtype, '')}"
        return Code(text, PREFIX if text.startswith("-") else ATOM)

    def typed(self, node: Expr) -> Code:
        """Like `code`, for a place where no other operand makes a small int64 literal 64 bits wide."""
        code = self.code(node)
        is_short = node.dtype == dtypes.int64 and code.text.lstrip("-").isdigit()
        return Code(code.text + self.long_suffix, code.strength) if is_short else code

    def cast(self, node: Cast) -> Code:
        if node.dtype.kind == "bool":
            return infix(self.code(node.value), "!=", Code("0"), EQUALITY)
        return self.converted(self.code(node.value), node.dtype)

    def select(self, node: Select) -> Code:
        parts = self.code(node.condition), self.typed(node.if_true), self.code(node.if_false)
        return Code("{} ? {} : {}".format(*(part.within(OR) for part in parts)), CHOICE)

    def call(self, node: Call) -> Code:
        code = self.operator(node)
        if code is None:
            return self.intrinsic(node)
        # C widens narrow integers before it computes.
        is_narrow = node.dtype.is_integer and node.dtype.bits < 32 and node.dtype.lanes == 1
        return self.converted(code, node.dtype) if is_narrow else code

    def operator(self, node: Call) -> Code | None:
        """`node` in terms of a C operator, where one means the same."""
        if node.op in _PREFIX:
            return Code(f"{_PREFIX[node.op]}{self.code(node.args[0]).within(ATOM)}", PREFIX)
        if len(node.args) != 2:
            return None
        a, b = node.args
        if node.op in _INFIX:
            symbol, strength = _INFIX[node.op]
            left = self.typed(a) if isinstance(b, Const) else self.code(a)
            return infix(left, symbol, self.code(b), strength)
        amount = build.as_int(b)
        if amount is None or amount < 0:
            return None
        is_power_of_two = amount.bit_count() == 1
        if node.op in ("shl", "shr") and amount < node.dtype.bits:
            return infix(self.typed(a), "<<" if node.op == "shl" else ">>", Code(str(amount)), SHIFT)
        if node.op == "floordiv" and is_power_of_two:
            return infix(self.typed(a), ">>", Code(str(amount.bit_length() - 1)), SHIFT)
        if node.op == "floormod" and is_power_of_two:
            return infix(self.code(a), "&", self.code(build.const(amount - 1, a.dtype)), BIT_AND)
        if node.op in ("truncdiv", "truncmod") and amount:
            return infix(self.code(a), "/" if node.op == "truncdiv" else "%", self.code(b), PRODUCT)
        return None

    def pointer(self, buffer: Buffer) -> Code:
        """The buffer's memory, as a pointer to its own dtype."""
        memory = buffer.data.type
        assert isinstance(memory, PointerType)
        if memory.element.dtype == buffer.dtype:
            return Code(self.name(buffer.data))
        return Code(f"({self.type_name(buffer.dtype)} *){self.name(buffer.data)}", PREFIX)

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        return Code(f"{self.pointer(buffer).within(ATOM)}[{self.expr(flat_offset(buffer, indices))}]")


def flat_offset(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    return simplify(element_offset(buffer, indices))


def bits_of(node: Const) -> int:
    return int(build.as_array(node).view(f"u{node.dtype.bytes}"))


def _float_literal(value: float, dtype: DType) -> str:
    suffix = "f" if dtype == dtypes.float32 else ""
    if math.isfinite(value):
        return f"{np.float32(value)!s}f" if suffix else repr(value)
    sign = "-" if math.copysign(1, value) < 0 else ""
    return f'{sign}__builtin_nan{suffix}("")' if math.isnan(value) else f"{sign}__builtin_inf{suffix}()"
