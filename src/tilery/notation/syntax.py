"""Index notation as the user wrote it. Each node prints as text that parses to the same tree."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}
_PREFIX, _ATOM = 3, 4


@dataclass(frozen=True, slots=True)
class Access:
    """An element of a tensor. A scalar has no indices."""

    name: str
    indices: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}({','.join(self.indices)})" if self.indices else self.name


@dataclass(frozen=True, slots=True)
class Number:
    value: int | float | complex

    def __str__(self) -> str:
        value = self.value
        if not isinstance(value, complex):
            return _real_text(value)
        imaginary = f"{_real_text(value.imag)}j"
        return f"({_real_text(value.real)} + {imaginary})" if value.real else imaginary


@dataclass(frozen=True, slots=True)
class Negate:
    operand: Expression

    def __str__(self) -> str:
        return f"-{_within(self.operand, _PREFIX)}"


@dataclass(frozen=True, slots=True)
class Binary:
    op: str  # + - * or /
    left: Expression
    right: Expression

    def __str__(self) -> str:
        level = _PRECEDENCE[self.op]
        return f"{_within(self.left, level)} {self.op} {_within(self.right, level + 1)}"


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    operand: Expression

    def __str__(self) -> str:
        return f"{self.name}({self.operand})"


Expression = Access | Number | Negate | Binary | Function


@dataclass(frozen=True, slots=True)
class Assignment:
    result: Access
    value: Expression
    accumulates: bool = False  # `+=`

    def __str__(self) -> str:
        return f"{self.result} {'+=' if self.accumulates else '='} {self.value}"

    @property
    def accesses(self) -> list[Access]:
        """What is read, from left to right. `+=` reads the result last."""
        return [*accesses_of(self.value), *[self.result] * self.accumulates]

    @property
    def operands(self) -> dict[str, int]:
        """The rank of each tensor that is read, in the order of a kernel's arguments."""
        return {access.name: len(access.indices) for access in self.accesses}


def accesses_of(node: Expression) -> Iterator[Access]:
    match node:
        case Access():
            yield node
        case Binary(_, left, right):
            yield from accesses_of(left)
            yield from accesses_of(right)
        case Negate(operand) | Function(_, operand):
            yield from accesses_of(operand)


def _within(node: Expression, level: int) -> str:
    own = _PRECEDENCE[node.op] if isinstance(node, Binary) else _ATOM
    return f"({node})" if own < level else str(node)


def _real_text(value: float) -> str:
    if isinstance(value, int) or math.isfinite(value):
        return repr(value)
    return "(0.0 / 0.0)" if math.isnan(value) else "1e999" if value > 0 else "-1e999"
