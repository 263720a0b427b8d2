"""Moving tensors between NumPy, in which the profiler works, and the library that the user works in."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.arrays import places, pytorch
from tilery.backends.gpu.host.views import DriverPlace
from tilery.backends.registry import gpu_driver
from tilery.targets import Target


def for_user(argument: Any, target: Target | None = None) -> Any:
    """A NumPy array as a PyTorch tensor, if the user has imported PyTorch.

    It is a copy on the GPU of `target` if PyTorch can use that, and otherwise the same memory.
    """
    if isinstance(argument, np.ndarray) and target and (place := places.torch_place_for(target.kind)):
        return places.adopt(places.upload_to(place, argument), None)
    if (
        sys.modules.get("torch")
        and isinstance(argument, np.ndarray)
        and min(argument.strides, default=0) >= 0
    ):
        return pytorch.as_tensor(argument)
    return argument


def on_device(arguments: Sequence[Any], target: Target) -> list[Any]:
    """With each NumPy array copied to the device, so that a timing holds no transfers."""
    if not target.is_gpu or (driver := gpu_driver(target)).works_in_place:
        return list(arguments)
    place = places.torch_place_for(target.kind) or DriverPlace(target.kind, driver)
    copies: dict[Any, Any] = {}

    def moved(array: Any) -> Any:
        same = array.ctypes.data, array.shape, array.strides, array.dtype
        if same not in copies:
            copies[same] = places.adopt(places.upload_to(place, array), None)
        return copies[same]

    return [moved(each) if isinstance(each, np.ndarray) else each for each in arguments]


def to_numpy(value: Any) -> Any:
    """Any library's tensor as a NumPy array. Anything else stays as it is."""
    return places.host_copy(value) if is_array(value) else value


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
