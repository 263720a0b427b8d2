"""Arrays in a device's memory, whatever library they belong to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.backends.gpu.host.driver import Driver

Sizes = tuple[int, ...]

_ALIGNMENT_BYTES = 16
HIDDEN_ADDRESS = 1 << 40  # stands for the start of a memory whose address the API hides


class Place:
    """A device, and the library that makes a caller's arrays on it."""

    kind: str  # of the targets that can use them
    ordinal = 0
    driver: Driver | None = None  # if the arrays are Tilery's own

    def stream(self) -> int:
        """The handle of the library's current stream."""
        return 0

    def new(self, driver: Driver, shape: Sizes, dtype: np.dtype[Any], strides: Sizes | None) -> DeviceView:
        """An array of undefined contents. `strides` count elements."""
        return allocate(self, driver, shape, dtype, strides)

    def contiguous(self, view: DeviceView) -> DeviceView | None:
        """A copy, if the library can make one."""
        return None

    def __str__(self) -> str:
        return f"{self.kind}:{self.ordinal}"


class DriverPlace(Place):
    def __init__(self, kind: str, driver: Driver) -> None:
        self.kind, self.driver, self.ordinal = kind, driver, driver.ordinal
        self._stream = driver.stream()

    def stream(self) -> int:
        return self._stream

    def contiguous(self, view: DeviceView) -> DeviceView:
        assert self.driver is not None
        with self.driver:
            return upload(self, self.driver, download(self.driver, view).copy())


@dataclass(slots=True, eq=False)
class DeviceView:
    """Has the attributes of a NumPy array that describe its memory. Strides are in bytes."""

    place: Place
    memory: Any  # as the driver takes it
    address: int
    shape: Sizes
    strides: Sizes
    dtype: np.dtype[Any]
    owner: Any = None  # the library's array, if it is a library's
    writeable: bool = True
    origin: int = 0  # how many elements of `memory` lie before the first
    space: int | None = None  # tells memories with hidden addresses apart
    keeps: object = None  # whatever else must live as long as the memory is in use

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def contiguous_strides(shape: Sizes, itemsize: int) -> Sizes:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(extent, 1)
    return tuple(reversed(strides))


def span_of(array: DeviceView | NDArray[Any]) -> tuple[int, int]:
    """The offsets from the first element of the lowest byte, and of the one after the highest."""
    return span(array.shape, array.strides, array.itemsize)


def span(shape: Sizes, strides: Sizes, itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


def byte_strides(shape: Sizes, dtype: np.dtype[Any], strides: Sizes | None) -> Sizes:
    size = dtype.itemsize
    return contiguous_strides(shape, size) if strides is None else tuple(step * size for step in strides)


def in_place(place: Place, array: NDArray[Any]) -> DeviceView:
    """For a driver that works in the host's memory."""
    return DeviceView(place, array, array.ctypes.data, array.shape, array.strides, array.dtype)


def allocate(
    place: Place, driver: Driver, shape: Sizes, dtype: np.dtype[Any], strides: Sizes | None = None
) -> DeviceView:
    """The first element is aligned as an allocation is, even if negative strides put others before it."""
    steps = byte_strides(shape, dtype, strides)
    low, high = span(shape, steps, dtype.itemsize)
    lead = -low + low % _ALIGNMENT_BYTES
    if (size := lead + high) > (limit := driver.limits.max_buffer_bytes):
        raise MemoryError(f"it takes {size} bytes, but max_buffer_bytes of {driver.name} is {limit}")
    memory = driver.allocate(max(size, 1))
    if driver.works_in_place:
        return in_place(place, np.ndarray(shape, dtype, memory, lead, steps))
    address, space = driver.address(memory), None
    if address is None:
        address, space = HIDDEN_ADDRESS, id(memory)
    return DeviceView(
        place, memory, address + lead, shape, steps, dtype, origin=lead // dtype.itemsize, space=space
    )


def upload(place: Place, driver: Driver, array: NDArray[Any]) -> DeviceView:
    """A copy with the same strides."""
    strides = None if array.flags.c_contiguous else tuple(step // array.itemsize for step in array.strides)
    view = place.new(driver, array.shape, array.dtype, strides)
    write(driver, view, array)
    return view


def write(driver: Driver, view: DeviceView, array: NDArray[Any]) -> None:
    """Fill an array that was allocated with the strides of `array`, and shares its memory with no other."""
    if driver.works_in_place:
        view.memory[...] = array
    elif not array.flags.c_contiguous:
        lead = view.origin * view.itemsize
        data = np.zeros(lead + span_of(view)[1], np.uint8)
        np.ndarray(view.shape, view.dtype, data, lead, view.strides)[...] = array
        driver.upload(view.memory, data)
    elif array.size:
        driver.upload(view.memory, array.reshape(-1).view(np.uint8))


def download(driver: Driver, view: DeviceView) -> NDArray[Any]:
    """A new array with the same strides."""
    if not view.size:
        return np.empty(view.shape, view.dtype)
    low, high = span_of(view)
    low = -view.origin * view.itemsize if view.origin else low
    data = driver.download(view.memory, view.origin * view.itemsize + low, high - low)
    return np.ndarray(
        view.shape, view.dtype, data if data.flags.writeable else data.copy(), -low, view.strides
    )
