"""Matrix Market files: every field and symmetry, array and coordinate, and the `vector` extension."""

from __future__ import annotations

import math
from typing import BinaryIO, NamedTuple

import numpy as np

from tilery.arrays.sparse import Tensor, as_storage
from tilery.arrays.sparse.levels import MAX_INT64, Array, Entries, Shape, unpack
from tilery.errors import FormatError
from tilery.sparse.files.numbers import Columns, Field, field_of, parse_integer
from tilery.sparse.files.text import Block, LineError, Note, TextReader, joined, write_table

_FIELDS: dict[str, Field] = {
    "real": "real",
    "double": "real",
    "complex": "complex",
    "integer": "integer",
    "unsigned-integer": "integer",
    "pattern": "pattern",
}
_BANNER = {
    "object": ("matrix", "vector"),
    "format": ("coordinate", "array"),
    "field": tuple(_FIELDS),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}
_EXAMPLE = "the first line should be like %%MatrixMarket matrix coordinate real general"


class _Header(NamedTuple):
    is_array: bool
    field: Field
    symmetry: str
    shape: Shape
    entries: int


def read(text: TextReader) -> Tensor | Entries:
    header = _read_header(text)
    coords, values = _read_body(text, header)
    shape = header.shape
    if text.note:
        values = text.note.narrowed(values) if header.symmetry == "general" else values
        if _as_matrix(text.note.shape) == shape:
            shape = text.note.shape
    if header.is_array:
        return as_storage(_full_array(values, header).reshape(shape))
    if header.symmetry != "general":
        rows, columns = coords
        off_diagonal = rows != columns
        coords = [
            np.concatenate([rows, columns[off_diagonal]]),
            np.concatenate([columns, rows[off_diagonal]]),
        ]
        values = np.concatenate([values, _mirrored(values[off_diagonal], header.symmetry)])
    return Entries(shape, coords[: len(shape)], values)


def _read_header(text: TextReader) -> _Header:
    kind, layout, field, symmetry = _read_banner(text)
    rank, is_array = (2 if kind == "matrix" else 1), layout == "array"
    if is_array and field == "pattern":
        raise LineError(text.line, "an array cannot have the field pattern", hint="use the format coordinate")
    if rank == 1 and symmetry != "general":
        raise LineError(text.line, f"a vector cannot be {symmetry}")

    names = (["rows", "columns"] if rank == 2 else ["length"]) + ["entries"] * (not is_array)
    words = text.next_words()
    if not words:
        raise LineError(text.line + 1, f"the file ends before the line of sizes ({', '.join(names)})")
    if len(words) != len(names):
        message = (
            f"the line of sizes must have {len(names)} numbers ({', '.join(names)}), but has {len(words)}"
        )
        raise LineError(text.line, message)
    try:
        sizes = tuple(map(parse_integer, words))
    except FormatError as error:
        raise LineError(text.line, f"in the line of sizes, {error.message}") from None
    for name, size in zip(names, sizes, strict=True):
        if size < 0:
            raise LineError(text.line, f"the {name} cannot be negative, but the line of sizes has {size}")
    shape = sizes[:rank]
    if symmetry != "general" and shape[0] != shape[1]:
        raise LineError(
            text.line, f"a {symmetry} matrix must be square, but this is {shape[0]} by {shape[1]}"
        )

    if not is_array:
        count = sizes[-1]
    elif math.prod(max(size, 1) for size in shape) > MAX_INT64 // 16:
        raise LineError(text.line, f"the header promises an array of the shape {shape}, which is too large")
    elif symmetry == "general":
        count = math.prod(shape)
    else:
        count = shape[0] * (shape[0] + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    return _Header(is_array, _FIELDS[field], symmetry, shape, count)


def _read_banner(text: TextReader) -> list[str]:
    first, *words = text.next_line().lower().split() or [""]
    line = max(text.line, 1)
    if first not in ("%%matrixmarket", "%matrixmarket"):
        raise LineError(line, "the Matrix Market banner is missing", hint=_EXAMPLE)
    for (name, choices), word in zip(_BANNER.items(), [*words, *[""] * len(_BANNER)], strict=False):
        if word not in choices:
            fault = f"has the unknown {name} {word[:40]!r}" if word else f"ends before its {name}"
            raise LineError(line, f"the banner {fault}", hint=f"the {name} is one of {', '.join(choices)}")
    if len(words) > len(_BANNER):
        raise LineError(line, f"the banner has the extra word {words[len(_BANNER)][:40]!r}", hint=_EXAMPLE)
    return words


def _read_body(text: TextReader, header: _Header) -> tuple[list[Array], Array]:
    extents = () if header.is_array else header.shape
    columns, sizes_line = Columns(len(extents), header.field), text.line
    blocks, count = [], 0
    for block in text.blocks(columns, extents):
        if count + len(block.values) > header.entries:
            message = f"there are more entries than the {header.entries} that the header promises"
            has_no_diagonal = header.is_array and header.symmetry == "skew-symmetric"
            hint = "a skew-symmetric array stores no diagonal" if has_no_diagonal else None
            raise block.error(header.entries - count, message, hint)
        if header.symmetry == "skew-symmetric":
            _check_skew(block)
        blocks.append((block.coords, block.values))
        count += len(block.values)
    if count < header.entries:
        message = f"the header promises {header.entries} entries, but the file ends after {count}"
        raise LineError(sizes_line, message, hint="the file may be truncated")
    return joined(blocks, columns)


def _check_skew(block: Block) -> None:
    if block.coords and (wrong := (block.coords[0] == block.coords[1]) & (block.values != 0)).any():
        raise block.error(int(wrong.argmax()), "the diagonal of a skew-symmetric matrix must be zero")
    if block.values.dtype.kind == "i" and (wrong := block.values < -MAX_INT64).any():
        raise block.error(int(wrong.argmax()), "the negative of this value is out of range for 64 bits")


def _mirrored(values: Array, symmetry: str) -> Array:
    return -values if symmetry == "skew-symmetric" else values.conj() if symmetry == "hermitian" else values


def _full_array(values: Array, header: _Header) -> Array:
    """Files list a column at a time, and only the lower triangle if there is a symmetry."""
    if header.symmetry == "general":
        return values.reshape(header.shape, order="F")
    array = np.zeros(header.shape, values.dtype)
    upper = ~np.tri(len(array), k=0 if header.symmetry == "skew-symmetric" else -1, dtype=bool)
    array[upper] = _mirrored(values, header.symmetry)
    array.T[upper] = values
    return array


def _as_matrix(shape: Shape) -> Shape:
    return (*shape, *[1] * (2 - len(shape)))


def write(file: BinaryIO, tensor: Tensor) -> None:
    """Always as a general matrix, which every reader takes. A vector is one column."""
    coords: list[Array] = []
    if tensor.format.is_dense:
        layout, sizes, values = "array", _as_matrix(tensor.shape), np.asarray(tensor).reshape(-1, order="F")
    else:
        layout, sizes, values = "coordinate", (*_as_matrix(tensor.shape), tensor.nnz), tensor.values
        coords = [*unpack(tensor.levels).coords, np.broadcast_to(0, tensor.nnz)][:2]
    banner = f"%%MatrixMarket matrix {layout} {field_of(tensor.dtype)} general"
    file.write(f"{banner}\n% {Note(tensor.dtype, tensor.shape)}\n{' '.join(map(str, sizes))}\n".encode())
    write_table(file, coords, values)
