"""What CUDA's driver API and HIP's runtime have in common. Handles and addresses are plain ints."""

from __future__ import annotations

from typing import Any, Protocol

from tilery.drivers.devices import DeviceInfo

Dim3 = tuple[int, int, int]


class StreamApi(Protocol):
    """Each call is checked. A failure raises `MemoryError`, `KernelError` or `TargetError`."""

    devices: list[DeviceInfo]

    def current_ordinal(self) -> int: ...

    def enter(self, ordinal: int) -> Any:
        """Make the device current in this thread. Gives what `leave` needs to undo that."""

    def leave(self, token: Any) -> None: ...

    def allocate(self, ordinal: int, size_bytes: int, stream: int) -> int:
        """In the stream's order, where the device can, so that nothing waits and a graph can capture it."""

    def free(self, ordinal: int, address: int, stream: int) -> None: ...

    def clear(self, address: int, size_bytes: int, stream: int) -> None: ...

    def copy_to_device(self, address: int, source: int, size_bytes: int, stream: int) -> None: ...

    def copy_to_host(self, destination: int, address: int, size_bytes: int, stream: int) -> None: ...

    def synchronize(self, stream: int) -> None: ...

    def record(self, stream: int, *, is_timed: bool) -> Any:
        """A new event, which must be destroyed."""

    def wait(self, stream: int, event: Any) -> None: ...

    def elapsed_ms(self, start: Any, end: Any) -> float: ...

    def destroy(self, event: Any) -> None: ...

    def load(self, image: bytes) -> Any:
        """A module. It is never unloaded, since a captured graph may outlive every `Kernel`."""

    def function(self, module: Any, symbol: str, shared_bytes: int, cluster: Dim3 | None) -> Any: ...

    def launch(
        self,
        function: Any,
        grid: Dim3,
        block: Dim3,
        shared_bytes: int,
        cluster: Dim3 | None,
        stream: int,
        parameters: int,
    ) -> None:
        """`parameters` is the address of an array of pointers to the arguments."""
