"""All that the host asks of a GPU's API, or of something that stands in for one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tilery.abi.definition import Dim3
from tilery.backends.gpu.host.program import Entry, Program
from tilery.drivers.devices import DeviceLimits

Bytes = NDArray[np.uint8]


class Call(NamedTuple):
    entry: Entry
    grid: Dim3  # in blocks
    arguments: list[Any]  # for each of the entry's parameters, a memory, a NumPy scalar or a tensor map


class TensorMapArgument(NamedTuple):
    view: Any  # the `DeviceView` of the whole array
    box: tuple[int, ...]
    swizzle: int

    def at(self, address: int) -> TensorMapArgument:
        """For another array of the same layout, on a device with flat addresses."""
        view = self.view
        moved = type(view)(view.place, address, address, view.shape, view.strides, view.dtype)
        return TensorMapArgument(moved, self.box, self.swizzle)


class _Activity(threading.local):
    driver: Driver | None = None  # that of this thread's latest call, so that a timer knows where to wait


activity = _Activity()


class Module(Protocol):
    """A program, loaded on one device."""

    def launch(self, driver: Any, call: Call) -> object:
        """Queue the call. Gives a report on it, if the driver makes one."""


class Driver:
    """One queue of one device. Work on it happens in order, and is done inside `with driver`."""

    name = "this device"
    limits = DeviceLimits()
    ordinal = 0
    works_in_place = False  # whether its memory is the host's, so that a NumPy array is its own memory

    @property
    def device(self) -> Hashable:
        """Equal among the drivers that can share memory and modules."""
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def load(self, program: Program) -> Module:
        raise NotImplementedError

    def allocate(self, size_bytes: int) -> Any:
        """Memory of at least one byte, which is freed when nothing refers to it. Raises `MemoryError`."""
        raise NotImplementedError

    def upload(self, memory: Any, data: Bytes) -> None:
        """Fill the start of `memory`. The caller may change `data` as soon as this returns."""
        raise NotImplementedError

    def download(self, memory: Any, offset: int, size_bytes: int) -> Bytes:
        """Waits for the work before it."""
        raise NotImplementedError

    def address(self, memory: Any) -> int | None:
        """None where the API hides addresses."""
        return None

    def moved(self, memory: Any, offset: int) -> Any:
        """The memory that starts `offset` bytes into `memory`. An API that passes origins needs none."""
        raise NotImplementedError

    def stream(self) -> int:
        """The handle of its queue, where an API has several."""
        return 0

    def order(self, earlier: int, later: int) -> None:
        """Have the stream `later` wait for the work that is now in `earlier`."""

    def synchronize(self) -> None:
        pass

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device takes over what `work` queues."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start


class HostDriver(Driver):
    """A simulated device. Its memories are NumPy arrays, which it may be given as any view."""

    works_in_place = True

    @property
    def device(self) -> Hashable:
        return type(self).__qualname__

    def allocate(self, size_bytes: int) -> Any:
        return np.empty(max(size_bytes, 16), np.uint8)[:size_bytes]  # malloc aligns what is not tiny

    def address(self, memory: Any) -> int:
        return int(memory.ctypes.data)

    def upload(self, memory: Any, data: Bytes) -> None:
        bytes_at(memory, 0, len(data))[:] = data

    def download(self, memory: Any, offset: int, size_bytes: int) -> Bytes:
        return np.array(bytes_at(memory, offset, size_bytes))


def bytes_at(array: NDArray[Any], offset: int, size_bytes: int) -> Bytes:
    """A view of the bytes that start `offset` from the first element of `array`, which is not empty."""
    first_byte = array[(*[slice(1)] * array.ndim, None)].reshape(1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first_byte, (2, size_bytes), (offset, 1))[1]  # type: ignore[no-any-return]
