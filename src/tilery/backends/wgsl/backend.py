"""WGSL behind the back-end protocol. Only a launch needs `wgpu`, and only a compile needs the passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilery.abi import KernelDefinition
from tilery.backends import Sources
from tilery.backends.gpu.host.backend import GpuBackend
from tilery.backends.gpu.host.views import Place
from tilery.backends.gpu.model import GpuModel
from tilery.backends.wgsl.names import entry_point
from tilery.drivers.devices import attached
from tilery.drivers.webgpu import find_adapter
from tilery.ir import PrimFunc
from tilery.passes.runner import Pass

if TYPE_CHECKING:
    from tilery.backends.wgsl.driver import WgpuDriver


class WgslBackend(GpuBackend):
    source_suffix = ".wgsl"
    passes_origins = True

    def toolchain(self) -> object:
        model = self.model()
        return model.max_shared_bytes, model.max_threads

    def model(self) -> GpuModel:
        target = self.target
        return GpuModel(
            target.kind,
            target.max_shared_memory_per_block,
            self.max_threads,
            vector_bytes=16,
            index_bits=32,
            casts_pointers=False,
        )

    def passes(self, launch: PrimFunc, model: GpuModel) -> list[Pass]:
        from tilery.backends.wgsl.pipeline import pipeline

        return pipeline(launch, model, self.options.pass_configs)

    def print(self, definitions: Sequence[KernelDefinition]) -> str:
        from tilery.backends.wgsl.printer import print_module

        return print_module(definitions)

    def compile(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> dict[str, bytes]:
        """The driver compiles at the first call, but a mistake in an edit should show at once."""
        if sources.edited_file is not None and attached(self.target.kind):
            self.driver(None).pipelines(sources.kernel, definitions, sources.edited_file)
        return {}

    def symbol(self, definition: KernelDefinition) -> str:
        return entry_point(definition.options.kernel_name)

    def driver(self, place: Place | None) -> WgpuDriver:
        adapter = find_adapter(self.target.kind)
        from tilery.backends.wgsl.driver import driver_of

        return driver_of(adapter)
