"""DLPack's structures and its codes for element types, which arrays and C entry points share."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tilery.dtypes import DType

_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "complex": 5}
_NAME_CODES = {
    "bfloat16": 4,
    "bool": 6,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


class DLDataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", DLDataType),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


def type_code(dtype: DType) -> int:
    return _NAME_CODES[dtype] if dtype in _NAME_CODES else _KIND_CODES[dtype.kind]


def numpy_dtype(dtype: DLDataType) -> np.dtype[Any] | None:
    if dtype.lanes != 1:
        return None
    for name, code in _NAME_CODES.items():
        if (code, DType(name).bits) == (dtype.code, dtype.bits):
            return DType(name).numpy
    names = [f"{kind}{dtype.bits}" for kind, code in _KIND_CODES.items() if code == dtype.code]
    return np.dtype(names[0]) if names and dtype.bits >= 8 and names[0] in np.sctypeDict else None
