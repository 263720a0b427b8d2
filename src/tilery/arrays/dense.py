"""Views of any library's arrays, new arrays for that library, and questions about their memory."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.arrays import pytorch
from tilery.arrays.dlpack import Unusable, view_dlpack

# Bounds NumPy's exact search for a shared element, which is exponential at worst.
_MAX_OVERLAP_WORK = 1_000_000


def view(value: Any) -> NDArray[Any]:
    """The same memory as a NumPy array. Raises `Unusable`."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if isinstance(value, np.generic):
            array.flags.writeable = False
        return array
    if pytorch.is_tensor(value):
        return pytorch.view_tensor(value)
    if hasattr(value, "__dlpack__") and not isinstance(value, type):
        return view_dlpack(value)
    try:
        return np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError):
        came = "None" if value is None else f"of type {type(value).__name__}"
        raise Unusable(f"must be a NumPy array, a PyTorch tensor or a DLPack array, but is {came}") from None


def adopt(array: NDArray[Any], like: Any) -> Any:
    """`array` in the library of `like`, or as it is if that library cannot import one."""
    if like is None or isinstance(like, np.ndarray | np.generic):
        return array
    if pytorch.is_tensor(like):
        return pytorch.as_tensor(array)
    if (library := library_of(like)) is None:
        return array
    if array.dtype.isbuiltin == 2:  # NumPy does not export the types of ml_dtypes.
        return getattr(library, "asarray", np.asarray)(array)
    return library.from_dlpack(array)


def library_of(array: Any) -> Any:
    """The module that `array` comes from, if it can import DLPack arrays."""
    library: Any = sys.modules.get(type(array).__module__.partition(".")[0])
    if hasattr(array, "__array_namespace__"):
        library = array.__array_namespace__()
    return library if hasattr(library, "from_dlpack") else None


def new_array(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None = None
) -> NDArray[Any]:
    """`strides` count elements, and are not negative."""
    if strides is None or 0 in shape:
        return np.empty(shape, dtype)
    count = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return np.ndarray(
        shape, dtype, np.empty(count, dtype), strides=[stride * dtype.itemsize for stride in strides]
    )


def has_whole_strides(array: NDArray[Any]) -> bool:
    """Whether every element lies at a multiple of its size."""
    steps = [stride for extent, stride in zip(array.shape, array.strides, strict=True) if extent > 1]
    return array.size == 0 or not any(offset % array.itemsize for offset in (array.ctypes.data, *steps))


def is_same_array(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Whether each index names the same element in both."""
    if a.ctypes.data != b.ctypes.data or a.shape != b.shape or a.dtype != b.dtype:
        return False
    return all(extent == 1 or x == y for extent, x, y in zip(a.shape, a.strides, b.strides, strict=True))


def overlap(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Whether some element of one shares a byte with some element of the other."""
    try:
        return bool(np.shares_memory(a, b, max_work=_MAX_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: NDArray[Any]) -> bool:
    if array.flags.forc or array.size == 0:
        return False
    # Two indices of one element first differ along some axis. Shifted, the smaller is 0 up to that axis.
    rows = (array[(0,) * axis] for axis in range(array.ndim))
    return any(overlap(row[:1], row[1:]) for row in rows)
