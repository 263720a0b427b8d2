"""Tilery's immutable values as a flat table that JSON can hold, and back, with no pickles.

A row is a kind and then its parts, which are the numbers of earlier rows. Equal values share a row,
and each `Var` has its own, so the table depends neither on the process nor on which objects happen
to be shared. Classes are known by their dataclass fields, so a table is only for the code that made it.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import struct
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

from tilery.dtypes import DType
from tilery.errors import Span
from tilery.ir import Var
from tilery.targets import Target

Row = tuple[Any, ...]

# Kinds whose one part is JSON rather than the number of a row.
_LITERALS: dict[str, Callable[[Any], Any]] = {
    "plain": lambda value: value,
    "bool": bool,
    "float": lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    "bytes": bytes.fromhex,
    "dtype": DType,
    "target": Target,
}
_COLLECTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "list": list,
    "frozenset": frozenset,
    "dict": lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
}


class Encoder:
    """Builds a table. `values` holds what each row stands for."""

    def __init__(self, *, with_spans: bool = True) -> None:
        self.rows: list[Row] = []
        self.values: list[Any] = []
        self._with_spans = with_spans
        self._by_row: dict[Row, int] = {}
        self._by_identity: dict[int, int] = {}
        self._alive: list[Any] = []  # so that no identity is used twice

    def add(self, root: Any) -> int:
        """The number of the row of `root`. It does not recurse, since expressions can be very deep."""
        known = self._by_identity
        pending: list[tuple[Any, Row | None]] = [(root, None)]
        while pending:
            value, row = pending.pop()
            if id(value) in known:
                continue
            if row is not None:
                row = (row[0], *[known[id(part)] for part in row[1:]])
            elif (row := self._literal(value)) is None:
                row = _taken_apart(value)
                pending.append((value, row))
                pending += [(part, None) for part in row[:0:-1] if id(part) not in known]
                continue
            number = len(self.rows)
            if not isinstance(value, Var):
                number = self._by_row.setdefault(row, number)
            if number == len(self.rows):
                self.rows.append(row)
                self.values.append(value)
            known[id(value)] = number
            self._alive.append(value)
        return known[id(root)]

    def _literal(self, value: Any) -> Row | None:
        if value is None or type(value) in (int, str):
            return "plain", value
        if isinstance(value, Span):
            return ("span", *value) if self._with_spans else ("plain", None)
        if isinstance(value, bool):
            return "bool", value
        if isinstance(value, float):
            return "float", struct.pack(">d", value).hex()
        if isinstance(value, DType | Target):
            return "dtype" if isinstance(value, DType) else "target", str(value)
        return ("bytes", value.hex()) if isinstance(value, bytes) else None


def _taken_apart(value: Any) -> Row:
    cls: type = type(value)
    if cls in (tuple, list):
        return cls.__name__, *value
    if dataclasses.is_dataclass(cls):
        return _name_of(cls), *[getattr(value, name) for name in _field_names(cls)]
    if isinstance(value, Enum):
        return _name_of(cls), value.value
    if isinstance(value, tuple):
        return _name_of(cls), *value
    if isinstance(value, frozenset):
        return "frozenset", *sorted(value)
    assert isinstance(value, Mapping), f"cannot store a {cls.__name__}"
    return "dict", *[part for pair in value.items() for part in pair]


def decode(rows: Sequence[Sequence[Any]], values: list[Any]) -> None:
    """Append the value of each row to `values`, which holds those of the rows before them."""
    for kind, *parts in rows:
        if kind in _LITERALS:
            values.append(_LITERALS[kind](*parts))
        elif kind == "span":
            values.append(Span(*parts))
        else:
            values.append(_builder(kind)([values[part] for part in parts]))


@functools.cache
def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__name__}"


@functools.cache
def _field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls) if field.init)


@functools.cache
def _builder(kind: str) -> Callable[[list[Any]], Any]:
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind]
    module, _, name = kind.partition(":")
    cls: Any = getattr(importlib.import_module(module), name) if module.startswith("tilery.") else None
    if isinstance(cls, type) and issubclass(cls, Enum | tuple):
        return lambda parts: cls(*parts)
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise ValueError(f"{kind} is not one of Tilery's values")
    names = _field_names(cls)
    return lambda parts: cls(**dict(zip(names, parts, strict=True)))
