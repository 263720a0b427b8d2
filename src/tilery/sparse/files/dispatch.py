"""`read` and `write`: choose the kind of file, and put its name in every error."""

from __future__ import annotations

import contextlib
import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from tilery.arrays.sparse import Tensor, as_storage, trusted
from tilery.arrays.sparse.levels import Entries, pack
from tilery.arrays.sparse.validation import checked_shape, value_dtype
from tilery.errors import ArgumentError, FormatError
from tilery.formats import Format, FormatLike
from tilery.sparse.files import frostt, matrix_market, numpy_files
from tilery.sparse.files.atomic import replacing
from tilery.sparse.files.text import LineError, TextReader

FilePath = str | os.PathLike[str]

_WRITERS: dict[str, Callable[[BinaryIO, Tensor], None]] = {
    ".mtx": matrix_market.write,
    ".tns": frostt.write,
    ".npz": numpy_files.write_npz,
    ".npy": numpy_files.write_npy,
}
_SUFFIXES = f"end the name with {', '.join(_WRITERS)}, and then .gz to compress"
_GZIP_MAGIC = b"\x1f\x8b"
# CSR spends memory on each row, so a matrix with more rows than both of these allow is read as DCSR.
_FEW_ROWS, _ROWS_PER_ENTRY = 1 << 20, 16


def read(path: FilePath, format: FormatLike | None = None, *, dtype: Any = None, shape: Any = None) -> Tensor:
    """The tensor in a file, or a `FormatError` that names the file, the cause and the line.

    Without a `format`, arrays are dense, `.npz` files keep theirs, matrices are CSR (DCSR if nearly all
    rows are empty) and other tensors CSF. `shape` gives the extents that a `.tns` file does not hold.
    """
    name = _name_of(path)
    extents = None if shape is None else checked_shape(shape)
    wanted_dtype = None if dtype is None else value_dtype(dtype)
    try:
        with _opened(name) as file:
            content = _content(file, name, extents)
        if extents not in (None, content.shape):
            raise FormatError(f"the shape is {content.shape}, and not {extents}")
        if isinstance(content, Tensor):
            tensor = as_storage(content, format)
        else:
            chosen = Format.parse(_usual_format(content) if format is None else format, len(content.shape))
            tensor = trusted(*pack(content, chosen))
        return tensor.astype(wanted_dtype)
    except (FormatError, ArgumentError) as error:
        place = f"{name}, line {error.line}" if isinstance(error, LineError) else name
        raise FormatError(f"{place}: {error.message}", hint=error.hint) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"{name}: the compressed data is damaged or cut short: {error}") from None
    except MemoryError:
        hint = 'for a huge shape, use a format without dense levels, such as "csf"'
        raise FormatError(f"{name}: the tensor does not fit in memory", hint=hint) from None


def write(path: FilePath, tensor: Any) -> None:
    """Save a tensor, or any array that `asarray` takes. The name's suffix chooses the kind of file.

    An existing file is replaced only once the new one is complete.
    """
    name = _name_of(path)
    writer, stored = _WRITERS[_suffix_of(name)], as_storage(tensor)
    check_destination(name, stored.ndim)
    with replacing(Path(name)) as file:
        if not name.lower().endswith(".gz"):
            return writer(file, stored)
        # With no name and no time in it, the same tensor gives the same bytes.
        with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as compressed:
            writer(cast(BinaryIO, compressed), stored)


def check_destination(name: str, rank: int) -> None:
    if _suffix_of(name) == ".mtx" and rank > 2:
        message = f"{name}: a Matrix Market file cannot hold a tensor of rank {rank}"
        raise FormatError(message, hint="write a .tns or a .npz file")


def _suffix_of(name: str) -> str:
    """The suffix that names the kind of file."""
    suffix = os.path.splitext(name.lower().removesuffix(".gz"))[1]
    if suffix not in _WRITERS:
        raise FormatError(f"the name {os.path.basename(name)} gives no kind of file", hint=_SUFFIXES)
    return suffix


def _name_of(path: FilePath) -> str:
    try:
        return os.fsdecode(path)
    except TypeError:
        raise ArgumentError(
            f"path must be a string or a Path, but is of type {type(path).__name__}"
        ) from None


@contextlib.contextmanager
def _opened(name: str) -> Iterator[Any]:
    """By content and not by name, since browsers unpack a download and keep its suffix."""
    with open(name, "rb") as file:
        if file.peek(2).startswith(_GZIP_MAGIC):
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield unpacked
        else:
            yield file


def _content(file: Any, name: str, shape: tuple[int, ...] | None) -> Tensor | Entries:
    start = file.peek(512)[:512]
    if not start:
        raise FormatError("the file is empty")
    if start.startswith(b"\x93NUMPY"):
        return numpy_files.read_npy(file)
    if start.startswith(b"PK"):
        return numpy_files.read_npz(file)
    if start[257:262] == b"ustar":
        raise FormatError("this is a tar archive", hint="unpack it, and read the file inside")
    suffix = ".mtx" if b"%matrixmarket" in start.replace(b"\0", b"").lower()[:64] else _suffix_of(name)
    if suffix in (".npy", ".npz"):
        raise FormatError(f"this is not a {suffix} file")
    with contextlib.closing(TextReader(file)) as text:
        return matrix_market.read(text) if suffix == ".mtx" else frostt.read(text, shape)


def _usual_format(entries: Entries) -> str:
    if len(entries.shape) != 2:
        return "csf"
    return "csr" if entries.shape[0] <= max(_FEW_ROWS, _ROWS_PER_ENTRY * len(entries.values)) else "dcsr"
