"""NumPy views of DLPack arrays. `np.from_dlpack` would refuse bfloat16 and the 8-bit floats."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.abi.dlpack import DLManagedTensorVersioned, DLTensor, numpy_dtype

_HOST_DEVICES = {1, 3, 11}  # the CPU, and the pinned memory of CUDA and ROCm
_DEVICE_NAMES = {2: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 13: "CUDA", 15: "WebGPU"}
_READ_ONLY, _IS_COPY = 1, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Unusable(Exception):
    """Why an argument cannot be used. The text completes a sentence that starts with its name."""


class _Exported:
    """Holds the capsule, whose destructor gives the memory back, for as long as a view needs it."""

    def __init__(self, capsule: object, interface: dict[str, Any]) -> None:
        self.capsule = capsule
        self.__array_interface__ = interface


def view_dlpack(array: Any) -> NDArray[Any]:
    try:
        if hasattr(array, "__dlpack_device__"):
            _check_device(int(array.__dlpack_device__()[0]))
        try:
            capsule = array.__dlpack__(max_version=(1, 0))
        except TypeError:
            capsule = array.__dlpack__()
        return view_capsule(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unusable(f"cannot be read through DLPack: {error}") from None


def view_capsule(capsule: object) -> NDArray[Any]:
    name = _capsule_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise Unusable("gave a DLPack capsule that is already used")
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor, flags = DLTensor.from_address(address), 0
    else:
        managed = DLManagedTensorVersioned.from_address(address)
        if managed.major != 1:
            raise Unusable(f"uses DLPack {managed.major}, and only version 1 is supported")
        tensor, flags = managed.tensor, managed.flags
    _check_device(tensor.device_type)
    dtype = numpy_dtype(tensor.dtype)
    if dtype is None:
        raise Unusable(
            f"has an unsupported dtype (DLPack code {tensor.dtype.code}, {tensor.dtype.bits} bits)"
        )
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    if 0 in shape:
        return np.empty(shape, dtype)
    if not tensor.data:
        raise Unusable("has no memory behind it")
    strides = (
        tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    interface = {
        "version": 3,
        # A write to the producer's private copy would be lost.
        "data": (tensor.data + tensor.byte_offset, bool(flags & (_READ_ONLY | _IS_COPY))),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(_Exported(capsule, interface)).view(dtype)


def _check_device(device_type: int) -> None:
    if device_type not in _HOST_DEVICES:
        device = _DEVICE_NAMES.get(device_type, f"DLPack type {device_type}")
        raise Unusable(f"must be in the CPU's memory, but is on a {device} device")
