"""Reads one line of index notation.

assignment = access ("=" | "+=") sum
sum        = product (("+" | "-") product)*
product    = factor (("*" | "/") factor)*
factor     = ("-" | "+") factor | number | "(" sum ")" | function "(" sum ")" | access
access     = name [ "(" [index ("," index)*] ")" ]        square brackets work too
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from tilery.errors import CompileError, did_you_mean
from tilery.notation.functions import FUNCTIONS, NUMPY_NAMES
from tilery.notation.syntax import Access, Assignment, Binary, Expression, Function, Negate, Number

MAX_CHARACTERS = 4096
MAX_OPERANDS = 32  # accesses and numbers on the right side
MAX_INDICES = 16  # distinct ones, and modes of one tensor
MAX_DEPTH = 32  # of parentheses, functions and signs

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?[jJ]?)"
    r"|(?P<name>[^\W\d]\w*)|(?P<symbol>\+=|\S)"
)
_CLOSERS = {"(": ")", "[": "]"}
_EXAMPLE = 'write one assignment, such as "y(i) = A(i,j) * x(j)"'
_SPLIT = "split the expression into several"
_SHOWN_CHARACTERS = 60


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int


def parse(text: str) -> Assignment:
    """The syntax tree of `text`, or a `CompileError` that points at a column."""
    if not isinstance(text, str):
        raise CompileError(f"index notation must be a string, not {type(text).__name__}", hint=_EXAMPLE)
    if len(text) > MAX_CHARACTERS:
        raise CompileError(
            f"the expression has {len(text)} characters, but the limit is {MAX_CHARACTERS}", hint=_SPLIT
        )
    return _parse(text)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Assignment:
    return _Parser(text).assignment()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        found = [_Token(each.lastgroup or "", each[0], each.start()) for each in _TOKEN.finditer(text)]
        self._tokens = [_Token("end", "", len(text.rstrip())), *reversed(found)]
        self._ranks: dict[str, int] = {}
        self._indices: set[str] = set()
        self._operands = 0

    @property
    def _next(self) -> _Token:
        return self._tokens[-1]

    def _accept(self, *symbols: str) -> str | None:
        return self._tokens.pop().text if self._next.text in symbols else None

    def _error(self, token: _Token, message: str, hint: str = _EXAMPLE) -> CompileError:
        start = max(token.offset - _SHOWN_CHARACTERS, 0)
        shown = "".join(c if c.isprintable() else " " for c in self._text[start:][: 2 * _SHOWN_CHARACTERS])
        caret = " " * (token.offset - start) + "^"
        return CompileError(f"column {token.offset + 1}: {message}\n    {shown}\n    {caret}", hint=hint)

    def _expected(self, what: str, hint: str = _EXAMPLE) -> CompileError:
        found = repr(self._next.text) if self._next.text else "the end"
        return self._error(self._next, f"expected {what}, but found {found}", hint)

    def assignment(self) -> Assignment:
        first = self._next
        result = self._access("the name of the result")
        if len(set(result.indices)) < len(result.indices):
            raise self._error(first, f"the result {result} repeats an index", "give each mode its own index")
        sign = self._accept("=", "+=")
        if sign is None:
            raise self._expected("'=' or '+='")
        value = self._sum(0)
        if self._next.kind != "end":
            raise self._expected("an operator", "the operators are +, -, * and /")
        return Assignment(result, value, sign == "+=")

    def _sum(self, depth: int) -> Expression:
        value = self._product(depth)
        while op := self._accept("+", "-"):
            value = Binary(op, value, self._product(depth))
        return value

    def _product(self, depth: int) -> Expression:
        value = self._factor(depth)
        while op := self._accept("*", "/"):
            value = Binary(op, value, self._factor(depth))
        return value

    def _factor(self, depth: int) -> Expression:
        token = self._next
        if depth > MAX_DEPTH:
            raise self._error(token, f"the expression nests deeper than the limit of {MAX_DEPTH}", _SPLIT)
        if sign := self._accept("-", "+"):
            operand = self._factor(depth + 1)
            return Negate(operand) if sign == "-" else operand
        name = NUMPY_NAMES.get(token.text, token.text)
        is_call = name in FUNCTIONS and self._tokens[-2].text == "("
        if is_call:
            self._tokens.pop()
        if self._accept("("):
            inner = self._sum(depth + 1)
            if not self._accept(")"):
                raise self._expected("an operator or ')'")
            return Function(name, inner) if is_call else inner
        self._operands += 1
        if self._operands > MAX_OPERANDS:
            raise self._error(
                token, f"the expression has more operands than the limit of {MAX_OPERANDS}", _SPLIT
            )
        return self._number() if token.kind == "number" else self._access("a tensor, a number or '('")

    def _number(self) -> Number:
        token = self._tokens.pop()
        if not token.text.isdigit():
            return Number(complex(token.text) if token.text[-1] in "jJ" else float(token.text))
        return Number(int(token.text) if float(token.text) < 2.0**64 else float(token.text))

    def _access(self, what: str) -> Access:
        if self._next.kind != "name":
            raise self._expected(what)
        name = self._tokens.pop()
        indices: list[str] = []
        if opener := self._accept(*_CLOSERS):
            while not self._accept(_CLOSERS[opener]):
                if indices and self._next.text in _CLOSERS:
                    hint = did_you_mean(name.text, FUNCTIONS) or f"use {', '.join(sorted(FUNCTIONS))}"
                    raise self._error(name, f"{name.text} is not a known function", hint)
                if indices and not self._accept(","):
                    raise self._expected(f"',' or '{_CLOSERS[opener]}'")
                indices.append(self._index(len(indices)))
        rank = self._ranks.setdefault(name.text, len(indices))
        if rank != len(indices):
            raise self._error(
                name,
                f"{name.text} has {len(indices)} indices here, but {rank} earlier",
                "give a tensor one index for each of its modes",
            )
        return Access(name.text, tuple(indices))

    def _index(self, mode: int) -> str:
        if self._next.kind != "name":
            raise self._expected("the name of an index")
        token = self._tokens.pop()
        self._indices.add(token.text)
        if max(len(self._indices), mode + 1) > MAX_INDICES:
            raise self._error(
                token, f"the expression has more indices than the limit of {MAX_INDICES}", _SPLIT
            )
        return token.text
