"""The GPUs of this machine. An API's library is loaded only when its devices are asked for."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from typing import TypeVar

from tilery.errors import TargetError

_Found = TypeVar("_Found")
_NO_LIMIT = sys.maxsize
_APIS = {
    "cuda": "cuda",
    "hip": "hip",
    "metal": "metal",
    "opencl": "opencl",
    "vulkan": "webgpu",
    "webgpu": "webgpu",
}


@dataclass(frozen=True, slots=True)
class DeviceLimits:
    max_shared_memory_per_block: int = _NO_LIMIT
    max_threads_per_block: int = _NO_LIMIT
    warp_size: int = 1
    max_block_dim: tuple[int, ...] = (_NO_LIMIT,) * 3
    max_grid_dim: tuple[int, ...] = (_NO_LIMIT,) * 3
    max_bindings: int = _NO_LIMIT  # buffers of one launch
    max_buffer_bytes: int = _NO_LIMIT


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    name: str
    limits: DeviceLimits
    arch: str | None = None
    processors: int = 1


def devices(kind: str) -> list[DeviceInfo]:
    """Those that a target of this kind can run on, the one that it uses first."""
    if kind not in _APIS:
        return []
    found: list[DeviceInfo] = importlib.import_module(f"tilery.drivers.{_APIS[kind]}").devices(kind)
    return found


def attached(kind: str) -> DeviceInfo | None:
    return next(iter(devices(kind)), None)


def required(found: _Found | str, vendor: str, hint: str) -> _Found:
    """What a driver's search found. Text in its place says why there is nothing."""
    if isinstance(found, str):
        raise TargetError(f"there is no {vendor} device to run on: {found}", hint=hint)
    return found
