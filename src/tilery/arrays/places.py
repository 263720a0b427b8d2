"""The device arrays of other libraries: how to see their memory, on which stream, and how to make more."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.arrays import dense, dlpack, pytorch
from tilery.arrays.device import DeviceArray, view_of
from tilery.arrays.dlpack import Unusable
from tilery.backends.gpu.host import views
from tilery.backends.gpu.host.driver import Driver
from tilery.backends.gpu.host.views import DeviceView, DriverPlace, Place, Sizes
from tilery.dtypes import DType
from tilery.errors import CompileError, TargetError

_KINDS = {2: "cuda", 13: "cuda", 10: "hip"}  # by DLPack's type of device
# How DLPack names the default stream, which is what the handle 0 means to a driver.
_DEFAULT_STREAMS = {"cuda": 1, "hip": 0}


def kind_of(value: Any) -> str | None:
    """The kind of target whose memory holds `value`. None for the host's, and for what is no array."""
    if isinstance(value, np.ndarray | np.generic | int | float | type):
        return None
    if isinstance(value, DeviceArray):
        kind = view_of(value).place.kind
        return None if kind in ("cpu", "interpreter") else kind
    if pytorch.is_tensor(value):
        return None if value.is_cpu else _torch_place(value.device).kind
    if hasattr(value, "__dlpack_device__"):
        return _KINDS.get(int(value.__dlpack_device__()[0]))
    return "cuda" if hasattr(value, "__cuda_array_interface__") else None


def home_of(values: Iterable[Any]) -> str | None:
    """The kind of target that a call on `values` takes if nobody chose one. None if none is an array."""
    arrays = [each for each in values if getattr(each, "ndim", 0) or hasattr(each, "__dlpack__")]
    return next(filter(None, map(kind_of, arrays)), "cpu") if arrays else None


def device_view(value: Any) -> DeviceView | None:
    """None unless `value` is an array on a device. Raises `Unusable`."""
    try:
        if (kind := kind_of(value)) is None:
            return None
        if isinstance(value, DeviceArray):
            return view_of(value)
        if pytorch.is_tensor(value):
            return _torch_place(value.device).view(value)
        return _dlpack_view(value, kind) if hasattr(value, "__dlpack_device__") else _interface_view(value)
    except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
        raise Unusable(f"is a device array whose memory cannot be read: {error}") from None


def adopt(array: DeviceView | NDArray[Any], like: Any) -> Any:
    """An output as the caller gets it: in the library of `like`, the call's first array."""
    if isinstance(array, np.ndarray):
        return _own_on_host(array, like) if isinstance(like, DeviceArray) else dense.adopt(array, like)
    if array.owner is not None:
        return array.owner
    library = None if like is None or isinstance(like, DeviceArray) else dense.library_of(like)
    return library.from_dlpack(DeviceArray(array)) if library else DeviceArray(array)


def _own_on_host(array: NDArray[Any], like: DeviceArray) -> DeviceArray:
    return DeviceArray(views.in_place(view_of(like).place, array))


def host_copy(value: Any) -> NDArray[Any]:
    """Any array as a NumPy array with its strides: a view on the host, a copy from a device."""
    view = device_view(value)
    if view is None:
        return dense.view(value)
    with (driver := driver_at(view.place)):
        return views.download(driver, view)


def moved_like(array: NDArray[Any], like: Any) -> Any:
    """A host array in the library of `like`, and on its device."""
    view = device_view(like)
    if view is None:
        return adopt(array, like)
    return adopt(upload_to(view.place, array), like)


def restore(copy: Any, array: NDArray[Any]) -> None:
    """Give a copy that was made of `array`, on the host or on a device, its values again."""
    view = device_view(copy)
    if view is None:
        np.copyto(dense.view(copy), array)
        return
    with (driver := driver_at(view.place)):
        views.write(driver, view, array)


def upload_to(place: Place, array: NDArray[Any]) -> DeviceView:
    with (driver := driver_at(place)):
        if min(array.strides, default=0) < 0:  # which few libraries have
            return views.upload(DriverPlace(place.kind, driver), driver, array)
        return views.upload(place, driver, array)


def driver_at(place: Place) -> Driver:
    from tilery.backends.registry import gpu_driver

    return place.driver or gpu_driver(place.kind, place)


def current_torch_driver() -> Driver | None:
    """The driver for PyTorch's current GPU and stream, if it has begun to use one that Tilery can."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        return driver_at(_torch_place(torch.device("cuda", torch.cuda.current_device())))
    except TargetError:
        return None


def torch_place_for(kind: str) -> Place | None:
    """PyTorch's current device of this kind, if PyTorch has been imported and has one."""
    torch = sys.modules.get("torch")
    if torch is not None and kind in ("cuda", "hip") and torch.cuda.is_available():
        place = _torch_place(torch.device("cuda", torch.cuda.current_device()))
        return place if place.kind == kind else None
    if torch is not None and kind == "metal" and torch.backends.mps.is_available():
        return _torch_place(torch.device("mps", 0))
    return None


class _TorchPlace(Place):
    def __init__(self, device: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        self._device = device
        self.ordinal = device.index or 0
        kinds = {"cuda": "hip" if torch.version.hip else "cuda", "mps": "metal"}
        self.kind = kinds.get(device.type, device.type)
        # The public way takes twenty times as long.
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)

    def stream(self) -> int:
        if self.kind == "metal":
            return 0
        if self._raw_stream is not None:
            return self._raw_stream(self.ordinal)  # type: ignore[no-any-return]
        return int(self._torch.cuda.current_stream(self._device).cuda_stream)

    def view(self, tensor: Any) -> DeviceView:
        if self.kind not in ("cuda", "hip", "metal"):
            raise Unusable(f"is on the device {tensor.device}, which no target can use")
        pytorch.check_dense(tensor)
        try:
            dtype = DType(tensor.dtype).numpy
        except CompileError:
            raise Unusable(f"has the unsupported dtype {tensor.dtype}") from None
        is_copy = tensor.is_neg()
        plain = tensor.resolve_neg() if is_copy else tensor
        address = plain.data_ptr()
        if plain.numel() and not address:
            raise Unusable("has no memory behind it")
        strides = tuple(step * dtype.itemsize for step in plain.stride())
        view = DeviceView(self, address, address, tuple(plain.shape), strides, dtype, plain, not is_copy)
        if self.kind == "metal":  # There the "pointer" is a buffer's handle, plus the offset.
            view.memory, view.space = plain, plain.untyped_storage().data_ptr()
            view.address = views.HIDDEN_ADDRESS + plain.storage_offset() * dtype.itemsize
        return view

    def new(self, driver: Driver, shape: Sizes, dtype: np.dtype[Any], strides: Sizes | None) -> DeviceView:
        torch = self._torch
        steps = views.contiguous_strides(shape, 1) if strides is None else strides
        try:
            tensor = torch.empty_strided(shape, steps, dtype=DType(dtype).as_torch(), device=self._device)
        except RuntimeError as error:
            raise MemoryError(str(error)) from None
        return self.view(tensor)

    def contiguous(self, view: DeviceView) -> DeviceView:
        return self.view(view.owner.detach().clone(memory_format=self._torch.contiguous_format))


_torch_place = functools.cache(_TorchPlace)


class _StreamPlace(Place):
    """Of a library that Tilery does not know. Its outputs are `DeviceArray`s, which it may then import."""

    def __init__(self, kind: str, ordinal: int, stream: int = 0) -> None:
        self.kind, self.ordinal, self._stream = kind, ordinal, stream

    def stream(self) -> int:
        return self._stream

    def new(self, driver: Driver, shape: Sizes, dtype: np.dtype[Any], strides: Sizes | None) -> DeviceView:
        return views.allocate(DriverPlace(self.kind, driver), driver, shape, dtype, strides)


class _CupyPlace(_StreamPlace):
    def new(self, driver: Driver, shape: Sizes, dtype: np.dtype[Any], strides: Sizes | None) -> DeviceView:
        cupy = sys.modules["cupy"]
        steps = views.byte_strides(shape, dtype, strides)
        with cupy.cuda.Device(self.ordinal):
            memory = cupy.cuda.alloc(views.span(shape, steps, dtype.itemsize)[1])
            array = cupy.ndarray(shape, dtype, memory, steps)
        return DeviceView(self, memory.ptr, memory.ptr, shape, steps, dtype, array)

    def contiguous(self, view: DeviceView) -> DeviceView:
        with sys.modules["cupy"].cuda.Device(self.ordinal):
            return _dlpack_view(view.owner.copy(order="C"), self.kind)


def _dlpack_view(array: Any, kind: str) -> DeviceView:
    ordinal = int(array.__dlpack_device__()[1])
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        place = _CupyPlace(kind, ordinal, cupy.cuda.get_current_stream(ordinal).ptr)
        address = array.data.ptr
        return DeviceView(place, address, address, array.shape, array.strides, array.dtype, array)
    capsule = dlpack.export(array, stream=_DEFAULT_STREAMS[kind])
    found = dlpack.read_capsule(capsule)
    return DeviceView(
        _StreamPlace(kind, ordinal),
        found.address,
        found.address,
        found.shape,
        found.strides,
        found.dtype,
        array,
        found.writeable,
        keeps=capsule,
    )


def _interface_view(array: Any) -> DeviceView:
    from tilery.drivers.cuda import api

    fields = array.__cuda_array_interface__
    if fields.get("mask") is not None:
        raise Unusable("must be a dense array, but has a mask")
    (address, is_read_only), shape, dtype = (
        fields["data"],
        tuple(fields["shape"]),
        np.dtype(fields["typestr"]),
    )
    strides = tuple(fields.get("strides") or views.contiguous_strides(shape, dtype.itemsize))
    ordinal = api().ordinal_of(address) if address else api().current_ordinal()
    place = _StreamPlace("cuda", ordinal, fields.get("stream") or 0)
    return DeviceView(place, address or 0, address or 0, shape, strides, dtype, array, not is_read_only)
