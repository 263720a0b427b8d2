"""Text files that are a few header lines and then a table: some coordinates and a value on each line.

A table is read a block at a time, so memory follows what the file holds and never what it promises.
"""

from __future__ import annotations

import codecs
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tilery.arrays.sparse.levels import INT64, MAX_INT64, Array, Shape, narrowest_index_dtype
from tilery.arrays.sparse.validation import VALUE_DTYPES
from tilery.errors import FormatError
from tilery.sparse.files.numbers import COMMENT_MARKS, Columns, parse_in_bulk, parse_line, words_of

_BLOCK_CHARACTERS = 1 << 22
_MAX_LINE_CHARACTERS = 1 << 20
_ROWS_PER_WRITE = 1 << 16
_NOTE_VERSION = 1
_NOTE = re.compile(r"[%#]\s*tilery-tensor\s+version=(\S+)\s*(.*)")
_NOTE_FIELDS = re.compile(r"dtype=(\w+)\s+shape=\[((?:[0-9]{1,19},)*[0-9]{1,19})?\]")


class LineError(FormatError):
    def __init__(self, line: int, message: str, *, hint: str | None = None) -> None:
        super().__init__(message, hint=hint)
        self.line = line


class Note(NamedTuple):
    """A comment with what the file's own format cannot say. Other programs skip it."""

    dtype: np.dtype[Any]
    shape: Shape

    def __str__(self) -> str:
        shape = ",".join(map(str, self.shape))
        return f"tilery-tensor version={_NOTE_VERSION} dtype={self.dtype} shape=[{shape}]"

    def narrowed(self, values: Array) -> Array:
        """In the noted dtype, unless someone has since written values that it cannot hold."""
        if values.dtype.kind != self.dtype.kind:
            return values
        with np.errstate(all="ignore"):
            narrow = values.astype(self.dtype, copy=False)
        return narrow if np.array_equal(narrow, values, equal_nan=True) else values


class Block(NamedTuple):
    coords: list[Array]  # from 0
    values: Array
    first_line: int
    text: str

    def error(self, row: int, message: str, hint: str | None = None) -> LineError:
        line, _ = next(itertools.islice(_data_lines(self.text, self.first_line), row, None))
        return LineError(line, message, hint=hint)


class TextReader:
    """Takes any line ending, and a byte-order mark of UTF-8 or UTF-16."""

    def __init__(self, file: Any) -> None:
        is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self._stream = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors="replace")
        self._unread = ""
        self.line = 0  # the number of the last line that was read
        self.note: Note | None = None

    def close(self) -> None:
        self._stream.close()

    def next_line(self) -> str:
        """The next line that is not blank, or "" at the end."""
        while text := self._rest_of_line(self.line + 1):
            self.line += 1
            if not text.isspace():
                break
        return text

    def next_words(self, *, consume: bool = True) -> list[str]:
        """The words of the next line that is no comment, or none at the end."""
        while text := self.next_line():
            if found := words_of(text):
                if not consume:
                    self._unread, self.line = text, self.line - 1
                return found
            if text.lstrip()[0] in COMMENT_MARKS and (match := _NOTE.fullmatch(text.strip())):
                self.note = self._read_note(*match.groups())
        return []

    def blocks(self, columns: Columns, extents: Shape) -> Iterator[Block]:
        """The rest of the file. Its coordinates count from 1 up to `extents`."""
        while text := self._unread + self._stream.read(_BLOCK_CHARACTERS):
            first_line, self._unread = self.line + 1, ""
            self.line += text.count("\n")
            if not text.endswith("\n"):
                self.line += 1
                text += self._rest_of_line(self.line).removesuffix("\n") + "\n"
            coords, values = parse_in_bulk(text, columns) or _parse_by_line(text, first_line, columns)
            block = Block(coords, values, first_line, text)
            _check_ranges(block, extents)
            narrow = [(key - 1).astype(narrowest_index_dtype(int(key.max(initial=0)))) for key in coords]
            yield block._replace(coords=narrow)

    def _rest_of_line(self, line: int) -> str:
        text = self._stream.readline(_MAX_LINE_CHARACTERS)
        if len(text) == _MAX_LINE_CHARACTERS:
            raise LineError(line, f"the line is longer than {_MAX_LINE_CHARACTERS} characters")
        return text

    def _read_note(self, version: str, fields: str) -> Note:
        if version != str(_NOTE_VERSION):
            message = f"the file has version {version[:20]}, and only {_NOTE_VERSION} is known"
            raise LineError(self.line, message, hint="read it with a newer Tilery, or delete this line")
        if (match := _NOTE_FIELDS.fullmatch(fields)) and match[1] in map(str, VALUE_DTYPES):
            shape = tuple(map(int, match[2].split(","))) if match[2] else ()
            if max(shape, default=0) <= MAX_INT64:
                return Note(np.dtype(match[1]), shape)
        raise LineError(self.line, "the comment that gives the dtype and the shape is damaged")


def _data_lines(text: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    return ((line, words) for line, words in enumerate(map(words_of, text.split("\n")), first_line) if words)


def _parse_by_line(text: str, first_line: int, columns: Columns) -> tuple[list[Array], Array]:
    rows = []
    for line, words in _data_lines(text, first_line):
        try:
            rows.append(parse_line(words, columns))
        except FormatError as error:
            raise LineError(line, error.message, hint=error.hint) from None
    return columns.split(np.array(rows, columns.record))


def _check_ranges(block: Block, extents: Shape) -> None:
    outside = [(key < 1) | (key > extent) for key, extent in zip(block.coords, extents, strict=True)]
    if faults := [(int(wrong.argmax()), mode) for mode, wrong in enumerate(outside) if wrong.any()]:
        row, mode = min(faults)
        index = int(block.coords[mode][row])
        what = f"{('row', 'column')[mode]} index" if len(extents) == 2 else f"index in column {mode + 1}"
        limit = "indices count from 1" if index < 1 else f"the extent is {extents[mode]}"
        raise block.error(row, f"the {what} is out of range: it is {index}, but {limit}")


def joined(blocks: Sequence[tuple[list[Array], Array]], columns: Columns) -> tuple[list[Array], Array]:
    coords, values = zip(*blocks or [columns.split(np.empty(0, columns.record))], strict=True)
    return [np.concatenate(keys) for keys in zip(*coords, strict=True)], np.concatenate(values)


def write_table(file: BinaryIO, coords: Sequence[Array], values: Array) -> None:
    """Each number has the fewest digits that read back as the same int64 or float64."""
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    line = " ".join(["%r"] * (len(coords) + len(parts))) + "\n"
    for start in range(0, len(values), _ROWS_PER_WRITE):
        rows = slice(start, start + _ROWS_PER_WRITE)
        table = [(key[rows].astype(INT64) + 1).tolist() for key in coords] + [
            part[rows].tolist() for part in parts
        ]
        file.write("".join(map(line.__mod__, zip(*table, strict=True))).encode())
