"""Checks of arguments, and the few changes of shape that the operations need, for arrays of any library."""

from __future__ import annotations

import functools
import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery import dtypes
from tilery.arrays import dense, places, pytorch
from tilery.arrays.device import DeviceArray, view_of
from tilery.arrays.dlpack import Unusable
from tilery.backends.gpu.host.views import contiguous_strides
from tilery.dtypes import DType
from tilery.errors import ArgumentError, CompileError
from tilery.ops.kernels.activations import ACTIVATIONS

Shape = tuple[int, ...]
_FLOATS = (dtypes.float32, dtypes.float16, dtypes.bfloat16)
_CACHE_LINE_BYTES = 64


@functools.cache
def _as_float(dtype: Any) -> DType | None:
    try:
        return DType(dtype) if DType(dtype) in _FLOATS else None
    except CompileError:
        return None


def describe(op: str, name: str, array: Any, rank: int | None = None) -> tuple[Shape, DType]:
    """The shape and the dtype of a float array, which has `rank` axes, or else at least one."""
    if not isinstance(array, np.ndarray) and pytorch.is_tensor(array):
        try:
            pytorch.check_dense(array)
        except Unusable as problem:
            raise ArgumentError(f"{op}: {name} {problem}") from None
    try:
        shape, dtype = tuple(array.shape), _as_float(array.dtype)
    except AttributeError:
        raise ArgumentError(f"{op}: {name} must be an array, but is of type {type(array).__name__}") from None
    if dtype is None:
        raise ArgumentError(
            f"{op}: {name} must be of float32, float16 or bfloat16, but is of {array.dtype}",
            hint="convert it, as with .astype(np.float32) or .float()",
        )
    if len(shape) != rank if rank else not shape:
        raise ArgumentError(f"{op}: {name} must have rank {rank or '1 or more'}, but has the shape {shape}")
    return shape, dtype


def on_host(op: str, name: str, array: Any) -> NDArray[Any]:
    try:
        return places.host_copy(array)
    except Unusable as problem:
        raise ArgumentError(f"{op}: {name} {problem}") from None


def vector_dtype(op: str, name: str, array: Any, length: int) -> DType:
    shape, dtype = describe(op, name, array)
    if shape != (length,):
        raise ArgumentError(f"{op}: {name} must have the shape {(length,)}, but has {shape}")
    return dtype


def check_activation(op: str, activation: Any) -> None:
    if not isinstance(activation, str | None) or activation not in ACTIVATIONS:
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ArgumentError(f"{op}: activation must be one of {names}, but is {activation!r}")


def whole_number(op: str, name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | numbers.Integral) or value < least:
        raise ArgumentError(f"{op}: {name} must be an integer of at least {least}, but is {value!r}")
    return int(value)


def positive_number(op: str, name: str, value: Any) -> float:
    if not isinstance(value, float | numbers.Real) or not 0 < float(value) < math.inf:
        raise ArgumentError(f"{op}: {name} must be a positive number, but is {value!r}")
    return float(value)


def contiguous(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array)
    return array.contiguous() if pytorch.is_tensor(array) else array


def with_contiguous_rows(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array if array.strides[-1] == array.itemsize else array.copy()
    return contiguous(array) if pytorch.is_tensor(array) and array.stride(-1) != 1 else array


def is_column_major(matrix: Any) -> bool:
    if isinstance(matrix, np.ndarray):
        return matrix.flags.f_contiguous and not matrix.flags.c_contiguous
    return pytorch.is_tensor(matrix) and matrix.T.is_contiguous() and not matrix.is_contiguous()


def reshaped(array: Any, shape: Shape) -> Any:
    if array.shape == shape:
        return array
    if not isinstance(array, DeviceArray):
        return array.reshape(shape)
    view = view_of(array)
    if view.strides != contiguous_strides(view.shape, view.dtype.itemsize):
        return places.moved_like(array.numpy().copy().reshape(shape), array)
    return DeviceArray(replace(view, shape=shape, strides=contiguous_strides(shape, view.dtype.itemsize)))


def as_matrix(array: Any, shape: Shape) -> Any:
    """Contiguous, with all axes but the last as one."""
    array = contiguous(array)
    return array if len(shape) == 2 else reshaped(array, (math.prod(shape[:-1]), shape[-1]))


def broadcast(array: Any, shape: Shape) -> Any:
    if math.prod(array.shape) == math.prod(shape):
        return array
    if pytorch.is_tensor(array):
        return array.expand(shape)
    if isinstance(array, DeviceArray):
        return places.moved_like(np.broadcast_to(array.numpy(), shape).copy(), array)
    return dense.library_of(array).broadcast_to(array, shape)


def empty_like(array: Any, shape: Shape, dtype: DType) -> Any:
    """A result with no elements, which needs no kernel."""
    return places.moved_like(np.empty(shape, dtype.numpy), array)


def aligned_zeros(shape: Shape, dtype: DType) -> Any:
    """It starts at a cache line, so that no vector load straddles two."""
    size_bytes = math.prod(shape) * dtype.bytes
    memory = np.zeros(size_bytes + _CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE_BYTES :][:size_bytes].view(dtype.numpy).reshape(shape)
