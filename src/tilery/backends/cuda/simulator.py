"""The PTX simulator as a device."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import numpy as np

from tilery import ptxsim
from tilery.backends.cuda.source_map import SourceMap
from tilery.backends.gpu.host.driver import Call, Driver, HostDriver, Module, TensorMapArgument
from tilery.backends.gpu.host.program import Program
from tilery.backends.gpu.refusals import ADDRESS_CHECK
from tilery.drivers.devices import DeviceLimits
from tilery.drivers.host_memory import bytes_at

_BYTE_ATOMIC = re.compile(r"\btl_atomic_\w+_(u?int8|bool|float8_\w+)\(")


class SimulatorDriver(HostDriver):
    """With no `source_map` it only holds arrays."""

    name = "the simulator"
    # Those of every architecture, so that a launch which a GPU would refuse does not pass here.
    limits = DeviceLimits(
        max_threads_per_block=1024,
        warp_size=32,
        max_block_dim=(1024, 1024, 64),
        max_grid_dim=(2**31 - 1, 65535, 65535),
    )

    def __init__(self, source_map: SourceMap | None = None) -> None:
        self._source_map = source_map

    def load(self, program: Program) -> Module:
        assert self._source_map is not None
        return _Module(program, self._source_map)


class _Module:
    def __init__(self, program: Program, source_map: SourceMap) -> None:
        self._ptx, self._source_map = program.parts["ptx"].decode(), source_map
        self._takes_addresses = ADDRESS_CHECK in program.source
        self._swaps_words = bool(_BYTE_ATOMIC.search(program.source))

    def launch(self, driver: Driver, call: Call) -> ptxsim.Report:
        entry = call.entry
        arguments = [self._argument(each) for each in call.arguments]
        try:
            report = ptxsim.run(
                self._ptx,
                entry.symbol,
                call.grid,
                entry.block,
                arguments,
                entry.shared_bytes,
                entry.cluster,
                names=[parameter.name for parameter in entry.parameters],
                logs=[parameter.name for parameter in entry.parameters if parameter.kind == "extra"],
                host_memory=bytes_at if self._takes_addresses else None,
                name_shared=partial(self._source_map.in_tile, entry),
            )
        except ptxsim.SimulationError as error:
            raise self._source_map.finding(error) from None
        finally:
            for given, padded in zip(call.arguments, arguments, strict=True):
                if padded is not given and isinstance(given, np.ndarray):
                    given.reshape(-1)[:] = padded[: given.size]
        return self._source_map.report(report)

    def _argument(self, given: Any) -> Any:
        if isinstance(given, TensorMapArgument):
            view = given.view
            # NumPy cannot restride every float8, and a copy only moves their bits.
            memory = view.memory.view(np.uint8) if view.itemsize == 1 else view.memory
            array = np.lib.stride_tricks.as_strided(memory, view.shape, view.strides)
            return ptxsim.TensorMap(array, given.box, given.swizzle)
        return _in_whole_words(given) if self._swaps_words else given


def _in_whole_words(argument: Any) -> Any:
    """An atomic on a byte swaps the word around it, which a device's allocation always holds."""
    if not isinstance(argument, np.ndarray) or argument.itemsize > 1 or not argument.flags.carray:
        return argument
    return np.concatenate([argument.ravel(), np.zeros(-argument.size % 4, argument.dtype)])
