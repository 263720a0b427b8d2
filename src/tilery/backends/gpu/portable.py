"""The back end of a C-like GPU with no instructions of its own. It needs a printer and a driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilery.abi import KernelDefinition
from tilery.backends.gpu.host.backend import GpuBackend
from tilery.backends.gpu.model import GpuModel
from tilery.ir import PrimFunc
from tilery.passes.runner import Pass

if TYPE_CHECKING:
    from tilery.backends.gpu.printer import GpuPrinter


class PortableBackend(GpuBackend):
    def printer(self) -> GpuPrinter:
        raise NotImplementedError

    def warp_size(self) -> int:
        """How many lanes the target's shuffles reach."""
        return self.target.warp_size

    def refusals(self) -> list[Pass]:
        return []

    def toolchain(self) -> object:
        return self.model()

    def model(self) -> GpuModel:
        target = self.target
        shared_bytes, threads = target.max_shared_memory_per_block, self.max_threads
        return GpuModel(target.kind, shared_bytes, threads, self.warp_size(), vector_bytes=16)

    def passes(self, launch: PrimFunc, model: GpuModel) -> list[Pass]:
        from tilery.backends.gpu.legalize import legalize_scalars, refuse_vector_types, wrap_data_arithmetic
        from tilery.backends.gpu.pipeline import pipeline
        from tilery.backends.gpu.refusals import refuse_grid_waits
        from tilery.backends.gpu.reports import record_reports
        from tilery.backends.gpu.swizzling import swizzle_tiles
        from tilery.passes.runner import bound

        return [
            bound(refuse_vector_types, model=model),
            bound(refuse_grid_waits, target=model.name),
            *self.refusals(),
            *pipeline(
                launch,
                model,
                self.options.pass_configs,
                thread_passes=[swizzle_tiles],
                ordered_passes=[wrap_data_arithmetic],
            ),
            record_reports,
            legalize_scalars,
        ]

    def print(self, definitions: Sequence[KernelDefinition]) -> str:
        return self.printer().listing(definitions).text

    def symbol(self, definition: KernelDefinition) -> str:
        return self.printer().symbol(definition)
