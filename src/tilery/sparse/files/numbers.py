"""The numbers of a table. `parse_line` defines what is valid, and the libraries read what they can faster.

SciPy's parser is the fastest, but stops without a word at the first character that it does not expect: to
it, "1D3", "1,5" and "1 5" are all 1. So it sees only text that is known to have nothing of the kind.
"""

from __future__ import annotations

import io
import re
import warnings
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np

from tilery.arrays.sparse.levels import MAX_INT64, Array
from tilery.errors import FormatError

Field = Literal["pattern", "integer", "real", "complex"]
Table = tuple[list[Array], Array]  # the coordinates of each mode, and the values

COMMENT_MARKS = "%#"
_COMMENT = re.compile(f"[{COMMENT_MARKS}][^\n]*")
_DECIMAL = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eEdD][-+]?([0-9]+))?")
_SPECIAL = re.compile("[-+]?(?:inf|infinity|nan)", re.IGNORECASE | re.ASCII)
_PLAIN_EXPONENTS = str.maketrans("dDE", "eee")
_VALUE_TYPES: dict[Field, list[str]] = {
    "pattern": [],
    "integer": ["i8"],
    "real": ["f8"],
    "complex": ["f8", "f8"],
}
# What remains of a plain number when its digits are deleted.
_SKELETONS = {"i8": rb" -?", "f8": rb" -?\.?(?:e[-+]?)?"}
_BULK_CHARACTERS = 1 << 20  # Below this, importing SciPy costs more than it saves.


class Columns(NamedTuple):
    rank: int
    field: Field

    @property
    def types(self) -> list[str]:
        return ["i8"] * self.rank + _VALUE_TYPES[self.field]

    @property
    def record(self) -> np.dtype[Any]:
        return np.dtype([(f"f{column}", kind) for column, kind in enumerate(self.types)])

    def split(self, records: Array) -> Table:
        arrays = [records[f"f{column}"] for column in range(len(self.types))]
        coords, parts = arrays[: self.rank], arrays[self.rank :]
        if self.field == "complex":
            return coords, np.stack(parts, axis=1).view(np.complex128).reshape(-1)
        return coords, parts[0].copy() if parts else np.ones(len(records))


def field_of(dtype: np.dtype[Any]) -> Field:
    return "complex" if dtype.kind == "c" else "integer" if dtype.kind == "i" else "real"


def words_of(line: str) -> list[str]:
    return _COMMENT.sub("", line).split()


def parse_line(words: list[str], columns: Columns) -> tuple[int | float, ...]:
    types = columns.types
    if len(words) != len(types):
        indices = {0: [], 1: ["an index"]}.get(columns.rank, [f"{columns.rank} indices"])
        value = {"pattern": [], "complex": ["a real and an imaginary part"]}.get(columns.field, ["one value"])
        raise FormatError(
            f"expected {' and '.join(indices + value)}, but found {_quoted(' '.join(words))}",
            hint="separate the numbers with spaces or tabs" if set(",;") & set("".join(words)) else None,
        )
    return tuple(
        parse_integer(word) if kind == "i8" else _parse_real(word)
        for word, kind in zip(words, types, strict=True)
    )


def parse_integer(word: str) -> int:
    """Also as "3.0" or "3e+00", which is how `numpy.savetxt` writes one."""
    match = _DECIMAL.fullmatch(word)
    number = Decimal(word.translate(_PLAIN_EXPONENTS)) if match and len(match[1] or "") < 10 else None
    if number is not None and not -MAX_INT64 - 1 <= number <= MAX_INT64:
        raise FormatError(f"the integer {_quoted(word)} is out of range for 64 bits")
    if number is None or number != number.to_integral_value():
        raise FormatError(f"{_quoted(word)} is not an integer")
    return int(number)


def _parse_real(word: str) -> float:
    if not (_DECIMAL.fullmatch(word) or _SPECIAL.fullmatch(word)):
        hint = "write a decimal point, and no comma" if "," in word else None
        raise FormatError(f"{_quoted(word)} is not a number", hint=hint)
    return float(word.translate(_PLAIN_EXPONENTS))


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


def parse_in_bulk(text: str, columns: Columns) -> Table | None:
    """Whole lines. None unless all are valid and usual."""
    if any(mark in text for mark in COMMENT_MARKS):
        text = _COMMENT.sub("", text)
    if not text.isascii():
        return None
    text = text.translate(_PLAIN_EXPONENTS)
    if len(text) >= _BULK_CHARACTERS and (table := parse_with_scipy(text.encode(), columns)):
        return table
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Older NumPy truncates "1.5" to an integer, with a warning.
            return columns.split(np.loadtxt(text.split("\n"), columns.record, comments=None, ndmin=1))
    except (ValueError, Warning):
        return None


def parse_with_scipy(data: bytes, columns: Columns) -> Table | None:
    if columns.rank != 2 or not _is_plain(data, columns):
        return None
    import scipy.io

    count = data.count(b"\n")
    header = f"%%MatrixMarket matrix coordinate {columns.field} general\n{MAX_INT64} {MAX_INT64} {count}\n"
    try:
        matrix = scipy.io.mmread(io.BytesIO(header.encode() + data), spmatrix=False)
    except (ValueError, OverflowError):
        return None
    return [key + 1 for key in matrix.coords], matrix.data


def _is_plain(data: bytes, columns: Columns) -> bool:
    """Whether each line is the right numbers with one space between them, and nothing else."""
    skeleton = re.compile(b" " + b"".join(_SKELETONS[kind] for kind in _VALUE_TYPES[columns.field]))
    if not all(map(skeleton.fullmatch, set(data.translate(None, b"0123456789")[:-1].split(b"\n")))):
        return False
    text = np.frombuffer(b"\n" + data, np.uint8)
    marks = np.flatnonzero((text[1:] - np.uint8(ord("0"))) > 9) + 1
    mark, before = text[marks], text[marks - 1]
    is_sign, is_point = (mark == ord("-")) | (mark == ord("+")), mark == ord(".")
    after_digit = (before - np.uint8(ord("0"))) <= 9
    # A sign starts a number or its exponent. Each other mark follows a digit, except in ".5".
    return bool(np.where(is_sign, (before == ord(" ")) | (before == ord("e")), after_digit | is_point).all())
