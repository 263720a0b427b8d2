"""Finds the GPU of an Apple silicon Mac."""

from __future__ import annotations

import platform
import sys

from tilery.drivers.devices import DeviceInfo, DeviceLimits

# Those of every GPU family since the M1. Of Metal's 31 buffer slots, one is for the scalars.
APPLE_GPU = DeviceInfo(
    "Apple GPU", DeviceLimits(32768, 1024, 32, (1024,) * 3, (2**31 - 1,) * 3, max_bindings=30)
)


def devices(kind: str = "metal") -> list[DeviceInfo]:
    return [APPLE_GPU] if sys.platform == "darwin" and platform.machine() == "arm64" else []
