"""`.npy` files, and `.npz` files as `scipy.sparse.save_npz` lays them out. Nothing is ever unpickled."""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
from typing import IO, Any, BinaryIO

import numpy as np

from tilery.arrays.sparse import Tensor, as_storage, foreign, trusted
from tilery.arrays.sparse.levels import MAX_INT64, Array, Levels, pack
from tilery.arrays.sparse.validation import VALUE_DTYPES, canonical, checked_shape, index_array
from tilery.errors import FormatError
from tilery.formats import Format

_VERSION = 1
_READ_BYTES = 1 << 24
_SAVE_HINT = "write it with tilery.sparse.write or scipy.sparse.save_npz"


def read_npy(file: IO[bytes]) -> Tensor:
    return as_storage(_widened(_read_array(file)))


def write_npy(file: BinaryIO, tensor: Tensor) -> None:
    np.save(file, np.asarray(tensor) if tensor.format.is_dense else tensor.to_dense(), allow_pickle=False)


def _read_array(file: IO[bytes]) -> Array:
    """Unlike `numpy.load`, this allocates only for data that has arrived."""
    npy: Any = np.lib.format
    try:
        major, _ = npy.read_magic(file)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major} is unknown")
        shape, is_fortran, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(
            file
        )
    except (ValueError, SyntaxError, TypeError, RecursionError, tokenize.TokenError) as error:
        raise FormatError(f"the header of an array is damaged: {error}") from None
    if dtype.hasobject:
        raise FormatError("it holds pickled objects, which are never loaded", hint="save plain numbers")
    size_bytes = math.prod(checked_shape(shape)) * dtype.itemsize
    data = bytearray()
    while len(data) <= size_bytes and (chunk := file.read(min(_READ_BYTES, size_bytes + 1 - len(data)))):
        data += chunk
    if len(data) != size_bytes:
        held = "more" if len(data) > size_bytes else f"only {len(data)}"
        raise FormatError(
            f"the header promises {size_bytes} bytes for the shape {shape}, but there are {held}"
        )
    try:
        return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
    except (ValueError, TypeError) as error:
        raise FormatError(f"the header describes no valid array: {error}") from None


def _widened(values: Array) -> Array:
    """Types such as bool and float16 become the smallest supported one that holds every value."""
    kind = {"b": "i", "u": "i"}.get(values.dtype.kind, values.dtype.kind)
    for dtype in VALUE_DTYPES:
        if dtype.kind == kind and np.can_cast(values.dtype, dtype):
            return values.astype(dtype, copy=False)
    if values.dtype.kind == "u" and int(values.max(initial=0)) <= MAX_INT64:
        return values.astype(np.int64)
    raise FormatError(f"values of type {values.dtype} are not supported")


class _Archive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.names = [name.removesuffix(".npy") for name in archive.namelist()]

    def array(self, name: str) -> Array:
        try:
            with self._archive.open(f"{name}.npy") as file:
                return _read_array(file)
        except KeyError:
            raise FormatError(f"the array {name!r} is missing", hint=_SAVE_HINT) from None

    def word(self, name: str) -> str:
        array = self.array(name)
        if array.size != 1:
            raise FormatError(f"{name!r} must be one value, but has the shape {array.shape}")
        value = array.item()
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def read_npz(file: IO[bytes]) -> Tensor:
    try:
        with zipfile.ZipFile(file) as archive:
            return _tensor_in(_Archive(archive))
    except FormatError:
        raise
    except (zipfile.BadZipFile, RuntimeError, OSError, ValueError, OverflowError) as error:
        raise FormatError(f"the archive is damaged or cut short: {error}") from None


def _tensor_in(archive: _Archive) -> Tensor:
    is_ours = "tilery_version" in archive.names
    if is_ours and (version := archive.word("tilery_version")) != str(_VERSION):
        message = f"the file has version {version[:20]}, and only {_VERSION} is known"
        raise FormatError(message, hint="read it with a newer Tilery")
    if "format" in archive.names:
        tensor = trusted(*canonical(_sparse_levels(archive), own=False))
    elif is_ours or len(archive.names) == 1:
        tensor = as_storage(_widened(archive.array("data" if is_ours else archive.names[0])))
    else:
        listed = ", ".join(archive.names[:10]) or "nothing"
        raise FormatError(
            f"the archive is neither one array nor a sparse one: it holds {listed}", hint=_SAVE_HINT
        )
    return tensor.to_format(archive.word("tilery_format")) if is_ours else tensor


def _sparse_levels(archive: _Archive) -> Levels:
    kind, values = archive.word("format"), _widened(archive.array("data"))
    shape = checked_shape(index_array(archive.array("shape"), "extents").tolist())
    if kind == "coo" and "coords" in archive.names:
        return foreign.coordinate_levels(shape, np.atleast_2d(archive.array("coords")), values)
    if kind == "coo":
        return foreign.coordinate_levels(shape, [archive.array("row"), archive.array("col")], values)
    if kind == "dia":
        return pack(foreign.diagonal_entries(shape, archive.array("offsets"), values), Format.parse("csr"))
    if kind not in ("csr", "csc", "bsr"):
        raise FormatError(f"the sparse format {kind[:20]!r} is unknown", hint=_SAVE_HINT)
    format = foreign.compressed_format(kind, len(shape), values)
    return foreign.scipy_compressed_levels(
        shape, format, archive.array("indptr"), archive.array("indices"), values
    )


def write_npz(file: BinaryIO, tensor: Tensor) -> None:
    """`scipy.sparse.load_npz` reads every sparse format: those that SciPy lacks are written as COO."""
    format = tensor.format
    arrays: dict[str, Any] = {"tilery_version": _VERSION, "tilery_format": str(format)}
    if format.is_dense:
        arrays["data"] = np.asarray(tensor)
    else:
        kind = foreign.compressed_kind(format)
        arrays |= {"format": (kind or "coo").encode(), "shape": tensor.shape, "_is_array": True}
        arrays["data"] = tensor.values.reshape(-1, *format.block or ())
        if kind:
            arrays |= {"indptr": tensor.pos[1], "indices": tensor.crd[1]}
        else:
            coords = tensor.coords
            arrays |= {"row": coords[0], "col": coords[1]} if tensor.ndim == 2 else {"coords": coords}
    if isinstance(file, io.BufferedWriter):
        return np.savez(file, **arrays)
    whole = io.BytesIO()  # An archive is written with seeks, which gzip cannot do.
    np.savez(whole, **arrays)
    file.write(whole.getbuffer())
