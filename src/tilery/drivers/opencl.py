"""Finds OpenCL's devices, through pyopencl."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

from tilery.drivers.devices import DeviceInfo, DeviceLimits, required

_INSTALL = 'pip install "tilery[opencl]", and a driver: the GPU\'s own, or PoCL (apt install pocl-opencl-icd)'


def devices(kind: str = "opencl") -> list[DeviceInfo]:
    found = _found()
    return [] if isinstance(found, str) else list(map(describe, found))


def find_device() -> Any:
    return required(_found(), "OpenCL", _INSTALL)[0]


@functools.cache
def _found() -> list[Any] | str:
    """The devices, or why there are none. That of PYOPENCL_CTX comes first, and then the GPUs."""
    try:
        cl = importlib.import_module("pyopencl")
    except ImportError:
        return "pyopencl is not installed"
    try:
        listed = [device for platform in cl.get_platforms() for device in _devices_of(cl, platform)]
        chosen = cl.choose_devices(interactive=False) if os.environ.get("PYOPENCL_CTX") else []
    except (cl.Error, RuntimeError) as error:
        return str(error)
    listed.sort(key=lambda device: (device not in chosen, not device.type & cl.device_type.GPU))
    return listed or "no driver lists one"


def _devices_of(cl: Any, platform: Any) -> list[Any]:
    try:
        return [device for device in platform.get_devices() if device.available and device.compiler_available]
    except cl.Error:  # One broken driver must not hide the others.
        return []


@functools.cache
def describe(device: Any) -> DeviceInfo:
    limits = DeviceLimits(
        max_shared_memory_per_block=device.local_mem_size,
        max_threads_per_block=device.max_work_group_size,
        max_block_dim=tuple(device.max_work_item_sizes[:3]),
        max_grid_dim=(2**31 - 1,) * 3,  # A block's index is an int.
        max_bindings=device.max_parameter_size // (device.address_bits // 8),
        max_buffer_bytes=device.max_mem_alloc_size,
    )
    return DeviceInfo(device.name.strip(), limits, processors=device.max_compute_units)
