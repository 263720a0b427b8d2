"""`to_device`: keeps data on a device between calls."""

from __future__ import annotations

from typing import Any

from tilery.arrays import places
from tilery.arrays.device import DeviceArray
from tilery.arrays.dlpack import Unusable
from tilery.backends.gpu.host import views
from tilery.backends.gpu.host.driver import HostDriver
from tilery.backends.registry import gpu_driver
from tilery.errors import ArgumentError
from tilery.targets import Target, TargetLike


def to_device(array: Any, target: TargetLike = "auto", *, keep_strides: bool = False) -> DeviceArray:
    """A copy of `array` in the memory of `target`'s device. It is contiguous, unless `keep_strides`."""
    resolved = Target(target)
    try:
        source = places.host_copy(array)
        if source.dtype.hasobject or not source.dtype.isnative:
            raise Unusable(f"has the dtype {source.dtype}, which no kernel can read")
    except Unusable as reason:
        raise ArgumentError(f"to_device: the array {reason}") from None
    if not (keep_strides or source.flags.c_contiguous):
        source = source.copy()
    with (driver := gpu_driver(resolved) if resolved.is_gpu else HostDriver()):
        try:
            return DeviceArray(views.upload(views.DriverPlace(resolved.kind, driver), driver, source))
        except MemoryError as error:
            raise ArgumentError(f"to_device: the array does not fit the device: {error}") from None
