"""The driver for an Apple GPU. PyTorch holds its memory and its queue, so a memory is a tensor."""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.backends.gpu.host.diagnostics import missing_entry, rejection
from tilery.backends.gpu.host.driver import Bytes, Call, Driver, Module
from tilery.backends.gpu.host.program import Entry, Program
from tilery.drivers import metal
from tilery.errors import TargetError

SIMD_WIDTH = 32


@functools.cache
def metal_driver() -> MetalDriver:
    if not metal.devices():
        raise TargetError(
            "there is no Metal device to run on: this is not a Mac with Apple silicon",
            hint='the source is in kernel.kernel_source; to run the program here, use target="cpu"',
        )
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        torch = None
    if torch is None or not torch.backends.mps.is_available() or not hasattr(torch.mps, "compile_shader"):
        raise TargetError(
            "running on Metal needs PyTorch 2.7 or later, with MPS", hint='pip install "tilery[metal]"'
        )
    return MetalDriver(torch, torch.mps, "mps")


class MetalDriver(Driver):
    name, limits = metal.APPLE_GPU.name, metal.APPLE_GPU.limits

    def __init__(self, torch: Any, mps: Any, device: str) -> None:
        self._torch, self._mps, self._device = torch, mps, device

    def functions(self, source: str, entries: Sequence[Entry], edited_file: str | None) -> dict[str, Any]:
        try:
            library = self._mps.compile_shader(source)
        except (SyntaxError, RuntimeError) as error:
            raise rejection("Metal", str(error), source, edited_file) from None
        found = {}
        for entry in entries:
            if entry.symbol not in dir(library):
                raise missing_entry(entry.symbol, edited_file)
            function = found[entry.symbol] = getattr(library, entry.symbol)
            threads, most = math.prod(entry.block), function.max_threads_per_threadgroup
            if threads > most:
                raise TargetError(
                    f"{entry.symbol} needs {threads} threads in a block, but with its registers, "
                    f"max_threads_per_block of {self.name} is {most}",
                    hint="pass fewer threads= to T.Kernel, or use smaller fragments",
                )
            if function.thread_execution_width != SIMD_WIDTH:
                raise TargetError(
                    f"{entry.symbol} needs SIMD groups of {SIMD_WIDTH} threads, which {self.name} lacks"
                )
        return found

    def load(self, program: Program) -> Module:
        return _Functions(self.functions(program.source, program.entries, program.edited_file))

    def allocate(self, size_bytes: int) -> Any:
        try:
            return self._torch.empty(size_bytes, dtype=self._torch.uint8, device=self._device)
        except RuntimeError as error:
            raise MemoryError(str(error)) from None

    def _bytes(self, memory: Any, offset: int, size_bytes: int) -> Any:
        start = memory.storage_offset() * memory.element_size() + offset
        return self.allocate(0).set_(memory.untyped_storage(), start, (size_bytes,))

    def upload(self, memory: Any, data: Bytes) -> None:
        self._bytes(memory, 0, len(data)).copy_(self._torch.from_numpy(np.require(data, requirements="W")))

    def download(self, memory: Any, offset: int, size_bytes: int) -> Bytes:
        data: Bytes = self._bytes(memory, offset, size_bytes).to("cpu", copy=True).numpy()
        return data

    def moved(self, memory: Any, offset: int) -> Any:
        return self._bytes(memory, offset, 1)

    def synchronize(self) -> None:
        self._mps.synchronize()


class _Functions:
    def __init__(self, by_symbol: dict[str, Any]) -> None:
        self._by_symbol = by_symbol

    def launch(self, driver: MetalDriver, call: Call) -> None:
        """The scalars go last, as one list of 64-bit words."""
        entry = call.entry
        tensors = [each for each in call.arguments if not isinstance(each, np.generic)]
        scalars = [each.tobytes().ljust(8, b"\0") for each in call.arguments if isinstance(each, np.generic)]
        words = [int.from_bytes(each, sys.byteorder, signed=True) for each in scalars]
        threads = [blocks * size for blocks, size in zip(call.grid, entry.block, strict=True)]
        try:
            self._by_symbol[entry.symbol](
                *tensors, *[words] * bool(words), threads=threads, group_size=list(entry.block)
            )
        except RuntimeError as error:
            raise TargetError(f"Metal cannot launch {entry.symbol}: {error}") from None
