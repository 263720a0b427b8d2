"""FROSTT's `.tns` files: on each line the coordinates, from 1, and then the value."""

from __future__ import annotations

from typing import BinaryIO

from tilery.arrays.sparse import Tensor
from tilery.arrays.sparse.levels import MAX_INT64, Entries, Shape, unpack
from tilery.errors import FormatError
from tilery.sparse.files.numbers import Columns, field_of
from tilery.sparse.files.text import LineError, Note, TextReader, joined, write_table

_MAX_RANK = 64  # NumPy's


def read(text: TextReader, shape: Shape | None) -> Entries:
    """Without a shape, given or noted, each extent is the largest coordinate."""
    first = text.next_words(consume=False)
    if shape is None and text.note:
        shape = text.note.shape
    if shape is None and not first:
        raise FormatError("there are no entries, so the shape is unknown", hint="pass shape=")
    if shape is None and not 2 <= len(first) <= _MAX_RANK + 1:
        message = f"expected from 1 to {_MAX_RANK} indices and a value, but found {' '.join(first)[:60]!r}"
        raise LineError(text.line + 1, message, hint="separate the numbers with spaces or tabs")
    extents = (MAX_INT64,) * (len(first) - 1) if shape is None else shape
    columns = Columns(len(extents), field_of(text.note.dtype) if text.note else "real")
    coords, values = joined(
        [(block.coords, block.values) for block in text.blocks(columns, extents)], columns
    )
    if shape is None:
        shape = tuple(int(key.max()) + 1 for key in coords)
    return Entries(shape, coords, text.note.narrowed(values) if text.note else values)


def write(file: BinaryIO, tensor: Tensor) -> None:
    file.write(f"# {Note(tensor.dtype, tensor.shape)}\n".encode())
    write_table(file, unpack(tensor.levels).coords, tensor.values)
