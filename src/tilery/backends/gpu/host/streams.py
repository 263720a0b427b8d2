"""The driver for APIs with flat addresses and streams, which are CUDA's and HIP's."""

from __future__ import annotations

import contextlib
import sys
import threading
from array import array
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tilery.backends.gpu.host.driver import Bytes, Call, Driver, Module
from tilery.backends.gpu.host.program import Program
from tilery.drivers.streams import StreamApi
from tilery.errors import TileryError

_FLUSH_BYTES = 256 << 20  # more than any device's last cache


class _Allocation(int):
    """An address that frees its memory, once the work that is already in its stream is done."""

    driver: StreamDriver

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            driver = self.driver
            # After a fault every call fails, and the next one that matters will say so.
            with contextlib.suppress(TileryError), driver:
                driver.api.free(driver.ordinal, int(self), driver.stream())


class StreamDriver(Driver):
    """A subclass supplies `image`."""

    def __init__(self, api: StreamApi, ordinal: int, stream: int) -> None:
        self.api, self.ordinal, self._stream = api, ordinal, stream
        self.info = api.devices[ordinal]
        self.name, self.limits = self.info.name, self.info.limits
        self._entered = threading.local()

    def image(self, program: Program) -> bytes:
        """The code of `program` that this device can load."""
        raise NotImplementedError

    def by_value(self, argument: Any) -> bytes:
        """The bytes of an argument that is neither an address nor a scalar."""
        raise NotImplementedError

    @property
    def device(self) -> Hashable:
        return id(self.api), self.ordinal

    def __enter__(self) -> None:
        self._entered.__dict__.setdefault("tokens", []).append(self.api.enter(self.ordinal))

    def __exit__(self, *exception: object) -> None:
        self.api.leave(self._entered.tokens.pop())

    def load(self, program: Program) -> Module:
        module = self.api.load(self.image(program))
        return _Functions(
            {
                each.symbol: self.api.function(module, each.symbol, each.shared_bytes, each.cluster)
                for each in program.entries
            }
        )

    def allocate(self, size_bytes: int) -> int:
        memory = _Allocation(self.api.allocate(self.ordinal, size_bytes, self._stream))
        memory.driver = self
        return memory

    def upload(self, memory: int, data: Bytes) -> None:
        self.api.copy_to_device(int(memory), data.ctypes.data, len(data), self._stream)
        self.synchronize()  # Pinned memory is read only when the copy's turn comes.

    def download(self, memory: int, offset: int, size_bytes: int) -> Bytes:
        data = np.empty(size_bytes, np.uint8)
        self.api.copy_to_host(data.ctypes.data, memory + offset, size_bytes, self._stream)
        self.synchronize()
        return data

    def address(self, memory: int) -> int:
        return int(memory)

    def moved(self, memory: int, offset: int) -> int:
        return memory + offset

    def stream(self) -> int:
        return self._stream

    def order(self, earlier: int, later: int) -> None:
        event = self.api.record(earlier, is_timed=False)
        self.api.wait(later, event)
        self.api.destroy(event)

    def synchronize(self) -> None:
        self.api.synchronize(self._stream)

    def time(self, work: Callable[[], object]) -> float:
        api, stream = self.api, self._stream
        with contextlib.ExitStack() as events:
            # Clearing empties the device's cache, and keeps it busy while the host queues the work.
            with contextlib.suppress(MemoryError):
                flushed = self.allocate(_FLUSH_BYTES)
                api.clear(int(flushed), _FLUSH_BYTES, stream)
            events.callback(api.destroy, start := api.record(stream, is_timed=True))
            work()
            events.callback(api.destroy, end := api.record(stream, is_timed=True))
            return api.elapsed_ms(start, end) / 1000


class _Functions:
    def __init__(self, by_symbol: dict[str, Any]) -> None:
        self._by_symbol = by_symbol

    def launch(self, driver: StreamDriver, call: Call) -> None:
        """Each argument starts a word of its own, and the pointers to them follow."""
        entry, grid, arguments = call
        words, offsets = array("Q"), []
        for argument in arguments:
            offsets.append(8 * len(words))
            if isinstance(argument, int):
                words.append(argument)
            elif isinstance(argument, np.generic):
                words.frombytes(argument.tobytes().ljust(8, b"\0"))
            else:
                words.frombytes(driver.by_value(argument))
        start = words.buffer_info()[0]
        pointers = array("Q", [start + offset for offset in offsets])
        function, address = self._by_symbol[entry.symbol], pointers.buffer_info()[0]
        launch = driver.api.launch_cooperatively if entry.is_cooperative else driver.api.launch  # type: ignore[attr-defined]
        launch(function, grid, entry.block, entry.shared_bytes, entry.cluster, driver.stream(), address)
