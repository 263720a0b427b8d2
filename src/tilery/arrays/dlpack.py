"""NumPy views of DLPack arrays. `np.from_dlpack` would refuse bfloat16 and the 8-bit floats."""

from __future__ import annotations

import ctypes
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.abi.dlpack import DLManagedTensorVersioned, DLTensor, numpy_dtype, type_code
from tilery.dtypes import DType

if TYPE_CHECKING:
    from tilery.backends.gpu.host.views import DeviceView

DEVICE_TYPES = {
    "cpu": 1,
    "interpreter": 1,
    "cuda": 2,
    "opencl": 4,
    "vulkan": 7,
    "metal": 8,
    "hip": 10,
    "webgpu": 15,
}
OTHER_DEVICE = 12
_HOST_DEVICES = {1, 3, 11}  # the CPU, and the pinned memory of CUDA and ROCm
_DEVICE_NAMES = {
    2: "CUDA",
    4: "OpenCL",
    7: "Vulkan",
    8: "Metal",
    10: "ROCm",
    13: "CUDA",
    15: "WebGPU",
    12: "simulated",
}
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


class Described(NamedTuple):
    device_type: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    writeable: bool


class _Phantom(np.ndarray[Any, Any]):
    def __repr__(self) -> str:
        return f"<device memory of shape {self.shape}>"

    __str__ = __repr__


def export(array: Any, **options: Any) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return array.__dlpack__(**options)


def view_dlpack(array: Any) -> NDArray[Any]:
    try:
        if hasattr(array, "__dlpack_device__"):
            _check_device(int(array.__dlpack_device__()[0]))
        return view_capsule(export(array))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unusable(f"cannot be read through DLPack: {error}") from None


def view_capsule(capsule: object) -> NDArray[Any]:
    found = read_capsule(capsule)
    _check_device(found.device_type)
    return _over(found, capsule)


def phantom(view: DeviceView) -> NDArray[Any]:
    """Lets NumPy answer questions about the layout of device memory. Its elements must never be touched."""
    return _over(view, view).view(_Phantom)


def _over(memory: Described | DeviceView, owner: object) -> NDArray[Any]:
    if 0 in memory.shape:
        return np.empty(memory.shape, memory.dtype)
    interface = {
        "version": 3,
        "data": (memory.address, not memory.writeable),
        "shape": memory.shape,
        "strides": memory.strides,
        "typestr": f"|V{memory.dtype.itemsize}",
    }
    return np.asarray(_Exported(owner, interface)).view(memory.dtype)


def read_capsule(capsule: object) -> Described:
    tensor, flags = _tensor_in(capsule)
    dtype = numpy_dtype(tensor.dtype)
    if dtype is None:
        raise Unusable(
            f"has an unsupported dtype (DLPack code {tensor.dtype.code}, {tensor.dtype.bits} bits)"
        )
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    if not tensor.data and 0 not in shape:
        raise Unusable("has no memory behind it")
    steps = (
        tensor.strides[: tensor.ndim]
        if tensor.strides
        else [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    )
    strides = tuple(step * dtype.itemsize for step in steps)
    # A write to the producer's private copy would be lost.
    writeable = not flags & (_READ_ONLY | _IS_COPY)
    return Described(
        tensor.device_type, (tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, writeable
    )


def capsule_of(view: DeviceView, device: tuple[int, int], max_version: tuple[int, int] | None) -> object:
    """NumPy makes the capsule and its deleter, for integers on the host; the truth is then written in."""
    integers = _over(view, view).view(f"u{view.itemsize}")
    capsule = integers.__dlpack__(max_version=max_version) if max_version else integers.__dlpack__()
    tensor = _tensor_in(capsule)[0]
    tensor.device_type, tensor.device_id = device
    tensor.dtype.code = type_code(DType(view.dtype))
    if not view.size:
        tensor.data = None
    return capsule


def _tensor_in(capsule: object) -> tuple[DLTensor, int]:
    name = _capsule_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise Unusable("gave a DLPack capsule that is already used")
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return DLTensor.from_address(address), 0
    managed = DLManagedTensorVersioned.from_address(address)
    if managed.major != 1:
        raise Unusable(f"uses DLPack {managed.major}, and only version 1 is supported")
    return managed.tensor, managed.flags


def _check_device(device_type: int) -> None:
    if device_type not in _HOST_DEVICES:
        device = _DEVICE_NAMES.get(device_type, f"DLPack type {device_type}")
        raise Unusable(f"must be in the CPU's memory, but is on a {device} device")
