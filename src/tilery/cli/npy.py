"""Reading and writing tensors as `.npy` files."""

from __future__ import annotations

import tokenize
from pathlib import Path

import numpy as np

from tilery.abi import Param
from tilery.cli.reporting import UsageError
from tilery.dtypes import DType
from tilery.errors import TileryError
from tilery.ir.evaluate import Array, convert
from tilery.sparse.files.atomic import replacing

_SAVE_HINT = "write it with numpy.save"


def read_array(path: Path) -> Array:
    """The array in a file, contiguous and in this machine's byte order."""
    try:
        with path.open("rb") as file:
            magic = file.read(6)
            if magic != np.lib.format.MAGIC_PREFIX:
                kind = "an archive of several arrays" if magic.startswith(b"PK") else "not a .npy file"
                raise UsageError(f"{path} is {kind if magic else 'empty'}", hint=_SAVE_HINT)
            file.seek(0)
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):
                raise UsageError(f"{path} has more data than its header describes", hint=_SAVE_HINT)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, SyntaxError, OverflowError, MemoryError, tokenize.TokenError) as error:
        raise UsageError(f"{path} is damaged or holds no plain array: {error}", hint=_SAVE_HINT) from None
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _has_npy_name(dtype: DType) -> bool:
    return dtype.numpy.type.__module__ == "numpy"


def with_dtype_of(param: Param, array: Array, path: Path) -> Array:
    """Nothing is converted, except that float32 and raw bytes stand for the types that `.npy` cannot name."""
    if array.dtype == param.dtype.numpy:
        return array
    if not _has_npy_name(param.dtype):
        if array.dtype == np.dtype(f"V{param.dtype.bytes}"):
            return array.view(param.dtype.numpy)
        if array.dtype == np.float32:
            return convert(array, param.dtype)
    raise UsageError(
        f"{param.name} must be {param.dtype}, but {path} holds {array.dtype}",
        hint=f"save it after .astype({str(param.dtype) if _has_npy_name(param.dtype) else 'float32'!r})",
    )


def check_writable(path: Path) -> None:
    """Refuse now, and not after a long run."""
    try:
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a directory")
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no directory {path.parent}")
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write {path}: it is not a regular file")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_array(path: Path, array: Array) -> None:
    if not _has_npy_name(DType(array.dtype)):
        array = array.astype(np.float32)
    try:
        with replacing(path) as file:
            np.save(file, array)
    except OSError as error:
        raise TileryError(f"cannot write {path}: {error.strerror or error}") from None
