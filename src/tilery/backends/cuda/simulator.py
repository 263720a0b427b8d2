"""The PTX simulator as a device."""

from __future__ import annotations

from tilery import ptxsim
from tilery.backends.cuda.source_map import SourceMap
from tilery.backends.gpu.host.driver import Call, Driver, HostDriver, Module
from tilery.backends.gpu.host.program import Program
from tilery.drivers.devices import DeviceLimits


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
        return _Module(program.parts["ptx"].decode(), self._source_map)


class _Module:
    def __init__(self, ptx: str, source_map: SourceMap) -> None:
        self._ptx, self._source_map = ptx, source_map

    def launch(self, driver: Driver, call: Call) -> ptxsim.Report:
        entry = call.entry
        try:
            report = ptxsim.run(
                self._ptx,
                entry.symbol,
                call.grid,
                entry.block,
                call.arguments,
                entry.shared_bytes,
                entry.cluster,
            )
        except ptxsim.SimulationError as error:
            raise self._source_map.finding(error, entry) from None
        return self._source_map.report(report)
