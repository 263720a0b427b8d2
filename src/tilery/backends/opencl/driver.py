"""The driver for an OpenCL device: one context, and one queue that keeps its order."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from tilery.backends.gpu.host.diagnostics import missing_entry, rejection
from tilery.backends.gpu.host.driver import Bytes, Call, Driver, Module
from tilery.backends.gpu.host.program import Entry, Program
from tilery.drivers.opencl import describe
from tilery.drivers.supervision import interruptibly
from tilery.errors import CompileError, TargetError

_WORD_BYTES = 4  # An atomic on a narrower element swaps the word that holds it.


class OpenClDriver(Driver):
    def __init__(self, device: Any) -> None:
        info = describe(device)
        self.name, self.limits, self._device = info.name, info.limits, device
        with self.checked():
            self._context = cl.Context([device])
            self.queue = cl.CommandQueue(self._context)
        rounds = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(rounds)]

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except cl.MemoryError as error:
            raise MemoryError(str(error)) from None
        except cl.Error as error:
            raise TargetError(f"OpenCL failed on {self.name}: {error}") from None

    def kernels(
        self, source: str, entries: Sequence[Entry], flags: Sequence[str], edited_file: str | None
    ) -> dict[str, Any]:
        # Unrolling keeps a GPU's arrays in registers. PoCL only takes three times as long to compile it.
        is_cpu = self._device.type == cl.device_type.CPU
        program = cl.Program(self._context, source.replace("#pragma unroll\n", "\n") if is_cpu else source)
        try:
            interruptibly(lambda: program.build([*self._options, *flags], cache_dir=False))  # type: ignore[arg-type]
        except cl.Error as error:
            raise rejection(f"OpenCL on {self.name}", str(error), source, edited_file) from None
        with self.checked():
            found, names = {}, str(program.get_info(cl.program_info.KERNEL_NAMES)).split(";")
            for entry in entries:
                if entry.symbol not in names:
                    raise missing_entry(entry.symbol, edited_file)
                found[entry.symbol] = cl.Kernel(program, entry.symbol)
                self._check(found[entry.symbol], entry)
        return found

    def _check(self, kernel: Any, entry: Entry) -> None:
        if kernel.num_args != (count := len(entry.parameters) + bool(entry.shared_bytes)):
            raise CompileError(
                f"{entry.symbol} has {kernel.num_args} parameters, and not {count}",
                hint="keep the parameters as they were generated",
            )
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if math.prod(entry.block) > most:
            raise TargetError(
                f"{entry.symbol} needs {math.prod(entry.block)} threads in a block, but with the registers "
                f"that it takes, max_threads_per_block of {self.name} is {most}",
                hint="pass fewer threads= to T.Kernel, or use smaller fragments",
            )

    def load(self, program: Program) -> Module:
        return _Kernels(
            self.kernels(program.source, program.entries, program.compile_flags, program.edited_file)
        )

    def allocate(self, size_bytes: int) -> Any:
        with self.checked():
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size_bytes + -size_bytes % _WORD_BYTES)

    def upload(self, memory: Any, data: Bytes) -> None:
        with self.checked():
            cl.enqueue_copy(self.queue, memory, data)

    def download(self, memory: Any, offset: int, size_bytes: int) -> Bytes:
        data = np.empty(size_bytes, np.uint8)
        with self.checked():
            cl.enqueue_copy(self.queue, data, memory, src_offset=offset)
        return data

    def synchronize(self) -> None:
        with self.checked():
            self.queue.finish()


class _Kernels:
    def __init__(self, by_symbol: dict[str, Any]) -> None:
        self._by_symbol = by_symbol
        self._lock = threading.Lock()  # A kernel holds its arguments until it is queued.

    def launch(self, driver: OpenClDriver, call: Call) -> None:
        entry, kernel = call.entry, self._by_symbol[call.entry.symbol]
        items = tuple(blocks * threads for blocks, threads in zip(call.grid, entry.block, strict=True))
        with self._lock, driver.checked():
            for position, argument in enumerate(call.arguments):
                kernel.set_arg(position, argument.tobytes() if isinstance(argument, np.generic) else argument)
            if entry.shared_bytes:
                kernel.set_arg(len(call.arguments), cl.LocalMemory(entry.shared_bytes))
            cl.enqueue_nd_range_kernel(driver.queue, kernel, items, entry.block)
            driver.queue.flush()


_making = threading.Lock()
_driver = functools.cache(OpenClDriver)


def driver_of(device: Any) -> OpenClDriver:
    with _making:
        return _driver(device)
