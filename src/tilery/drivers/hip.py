"""AMD's HIP runtime, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from ctypes import c_size_t, c_void_p
from typing import Any

from tilery.drivers import rocm
from tilery.drivers.devices import DeviceInfo, DeviceLimits, required
from tilery.drivers.streams import Dim3
from tilery.errors import KernelError, TargetError

_KERNEL_DRIVER = "/dev/kfd"
_OUT_OF_MEMORY, _EVENT_DISABLE_TIMING = 2, 2
_FAULTS = {700: "out_of_bounds", 710: "assertion", 719: "fault"}
# The size of hipDeviceProp_tR0600, which ROCm 6 fixed, and the offsets of its fields.
_PROPERTIES_BYTES = 1472
_SHARED_BYTES, _WARP_SIZE, _THREADS, _PROCESSORS, _HAS_POOLS, _ARCH = 296, 308, 320, 388, 744, 1160


def devices(kind: str = "hip") -> list[DeviceInfo]:
    found = _opened()
    return [] if isinstance(found, str) else found.devices


def api() -> HipApi:
    return required(_opened(), "AMD", rocm.INSTALL_HINT)


@functools.cache
def _opened() -> HipApi | str:
    """The API, or why there is none."""
    # Streams are valid only in the copy of the runtime that made them.
    library = rocm.loaded_library("amdhip64") or (
        os.path.exists(_KERNEL_DRIVER) and rocm.find_library("amdhip64")
    )
    if not library:
        return "the HIP runtime was not found" if library is None else "AMD's driver is not loaded"
    try:
        return HipApi(ctypes.CDLL(str(library)))
    except (OSError, AttributeError, TargetError) as error:
        return str(error)


class HipApi:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.hipGetErrorName.restype = ctypes.c_char_p
        properties = list(map(self._properties, range(self._get(ctypes.c_int, "hipGetDeviceCount"))))
        if not properties:
            raise TargetError("the runtime lists none")
        self.devices = list(map(_describe, properties))
        self._has_pools = [any(struct.unpack_from("i", each, _HAS_POOLS)) for each in properties]
        self._images: list[bytes] = []  # The runtime may go on reading a module's image.

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            message = f"{name} failed with {self._library.hipGetErrorName(status).decode()}"
            self._library.hipGetLastError()  # or PyTorch would take the error for its own
            if status in _FAULTS:
                hint = 'to find the line, run the kernel with target="interpreter"'
                raise KernelError(f"a kernel faulted: {message}", kind=_FAULTS[status], hint=hint)
            raise (MemoryError if status == _OUT_OF_MEMORY else TargetError)(message)

    def _get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """For a call whose first parameter points at its result."""
        result = kind()
        self._call(name, ctypes.byref(result), *arguments)
        return result.value

    def _properties(self, ordinal: int) -> bytes:
        data = (ctypes.c_uint64 * (_PROPERTIES_BYTES // 8))()
        self._call("hipGetDevicePropertiesR0600", data, ordinal)
        return bytes(data)

    def current_ordinal(self) -> int:
        return int(self._get(ctypes.c_int, "hipGetDevice"))

    def enter(self, ordinal: int) -> int | None:
        if (previous := self.current_ordinal()) == ordinal:
            return None
        self._call("hipSetDevice", ordinal)
        return previous

    def leave(self, token: int | None) -> None:
        if token is not None:
            self._call("hipSetDevice", token)

    def allocate(self, ordinal: int, size_bytes: int, stream: int) -> int:
        if self._has_pools[ordinal]:
            return int(self._get(c_void_p, "hipMallocAsync", c_size_t(size_bytes), c_void_p(stream)))
        return int(self._get(c_void_p, "hipMalloc", c_size_t(size_bytes)))

    def free(self, ordinal: int, address: int, stream: int) -> None:
        if self._has_pools[ordinal]:
            self._call("hipFreeAsync", c_void_p(address), c_void_p(stream))
        else:
            self._call("hipFree", c_void_p(address))

    def clear(self, address: int, size_bytes: int, stream: int) -> None:
        self._call("hipMemsetD8Async", c_void_p(address), 0, c_size_t(size_bytes), c_void_p(stream))

    def copy_to_device(self, address: int, source: int, size_bytes: int, stream: int) -> None:
        self._call(
            "hipMemcpyHtoDAsync", c_void_p(address), c_void_p(source), c_size_t(size_bytes), c_void_p(stream)
        )

    def copy_to_host(self, destination: int, address: int, size_bytes: int, stream: int) -> None:
        self._call(
            "hipMemcpyDtoHAsync",
            c_void_p(destination),
            c_void_p(address),
            c_size_t(size_bytes),
            c_void_p(stream),
        )

    def synchronize(self, stream: int) -> None:
        self._call("hipStreamSynchronize", c_void_p(stream))

    def record(self, stream: int, *, is_timed: bool) -> c_void_p:
        event = c_void_p(
            self._get(c_void_p, "hipEventCreateWithFlags", 0 if is_timed else _EVENT_DISABLE_TIMING)
        )
        self._call("hipEventRecord", event, c_void_p(stream))
        return event

    def wait(self, stream: int, event: c_void_p) -> None:
        self._call("hipStreamWaitEvent", c_void_p(stream), event, 0)

    def elapsed_ms(self, start: c_void_p, end: c_void_p) -> float:
        self._call("hipEventSynchronize", end)
        return float(self._get(ctypes.c_float, "hipEventElapsedTime", start, end))

    def destroy(self, event: c_void_p) -> None:
        self._call("hipEventDestroy", event)

    def load(self, image: bytes) -> c_void_p:
        self._images.append(image)
        return c_void_p(self._get(c_void_p, "hipModuleLoadData", image))

    def function(self, module: c_void_p, symbol: str, shared_bytes: int, cluster: Dim3 | None) -> c_void_p:
        return c_void_p(self._get(c_void_p, "hipModuleGetFunction", module, symbol.encode()))

    def launch(
        self,
        function: c_void_p,
        grid: Dim3,
        block: Dim3,
        shared_bytes: int,
        cluster: Dim3 | None,
        stream: int,
        parameters: int,
    ) -> None:
        if any(blocks * threads >> 32 for blocks, threads in zip(grid, block, strict=True)):
            raise TargetError(
                f"a grid of {grid} blocks of {block} threads passes HIP's 2**32 threads along an axis",
                hint="give each block more work",
            )
        self._call(
            "hipModuleLaunchKernel",
            function,
            *grid,
            *block,
            shared_bytes,
            c_void_p(stream),
            c_void_p(parameters),
            None,
        )


def _describe(properties: bytes) -> DeviceInfo:
    def text(offset: int) -> str:
        return properties[offset : offset + 256].partition(b"\0")[0].decode(errors="replace")

    (shared_bytes,) = struct.unpack_from("N", properties, _SHARED_BYTES)
    (warp_size,), (processors,) = (
        struct.unpack_from("i", properties, at) for at in (_WARP_SIZE, _PROCESSORS)
    )
    threads, *sizes = struct.unpack_from("7i", properties, _THREADS)
    limits = DeviceLimits(shared_bytes, threads, warp_size, tuple(sizes[:3]), tuple(sizes[3:]))
    return DeviceInfo(text(0), limits, text(_ARCH).partition(":")[0], processors)
