"""`cuda` and `cuda-sim` behind the back-end protocol. What only a compile needs is imported there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilery.abi import Artifact, KernelDefinition
from tilery.backends import Sources
from tilery.backends.gpu.host.backend import GpuBackend
from tilery.backends.gpu.host.driver import Driver
from tilery.backends.gpu.host.executable import GpuExecutable
from tilery.backends.gpu.host.program import Program
from tilery.backends.gpu.host.resources import Resources
from tilery.backends.gpu.host.signature import parameters
from tilery.backends.gpu.host.views import Place
from tilery.backends.gpu.model import GpuModel
from tilery.drivers import nvrtc
from tilery.errors import remember_lines
from tilery.ir import PrimFunc
from tilery.passes.runner import Pass

if TYPE_CHECKING:
    from tilery.backends.cuda.printer import CudaPrinter

# What is compiled for where neither the target nor a device names an architecture.
DEFAULT_ARCH = "sm_80"


class CudaBackend(GpuBackend):
    source_suffix = ".cu"

    @property
    def arch(self) -> str:
        return self.target.arch or DEFAULT_ARCH

    def toolchain(self) -> object:
        return self.arch, self.model(), nvrtc.identity()

    def model(self) -> GpuModel:
        return GpuModel(
            name=self.target.kind,
            max_shared_bytes=self.target.max_shared_memory_per_block,
            max_threads=self.max_threads,
            warp_size=32,
            vector_bytes=16,
            has_named_barriers=True,
        )

    def passes(self, launch: PrimFunc, model: GpuModel) -> list[Pass]:
        from tilery.backends.cuda.pipeline import pipeline

        return pipeline(launch, model, self.arch, self.options.pass_configs)

    def printer(self) -> CudaPrinter:
        from tilery.backends.cuda.printer import CudaPrinter

        return CudaPrinter(self.arch, self.model())

    def print(self, definitions: Sequence[KernelDefinition]) -> str:
        return self.printer().listing(definitions).text

    def symbol(self, definition: KernelDefinition) -> str:
        return self.printer().symbol(definition)

    def compile(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> dict[str, bytes]:
        from tilery.backends.cuda.toolchain import GENERATED_FILE, build_parts, check_entry

        file = sources.edited_file or GENERATED_FILE
        remember_lines(file, sources.kernel)
        parts = build_parts(sources.kernel, file, self.arch, self._flags())
        for definition in definitions if sources.edited_file else ():
            check_entry(parts["ptx"].decode(), self.symbol(definition), len(parameters(definition)), file)
        return parts

    def _flags(self) -> list[str]:
        configs = self.options.pass_configs
        extra = configs.get("tl.device_compile_flags") or ()
        return [
            *["--use_fast_math"] * bool(configs.get("tl.enable_fast_math")),
            *(extra.split() if isinstance(extra, str) else extra),
            *self.options.compile_flags,
        ]

    def resources(self, program: Program) -> Resources:
        from tilery.backends.cuda.inspection import resources_of

        return resources_of(program)

    def driver(self, place: Place | None) -> Driver:
        if self.target.kind == "cuda-sim":
            from tilery.backends.cuda.simulator import SimulatorDriver

            return SimulatorDriver()
        from tilery.backends.cuda.launcher import cuda_driver

        return cuda_driver(place)

    def load(self, artifact: Artifact) -> GpuExecutable:
        if self.target.kind != "cuda-sim":
            return super().load(artifact)
        from tilery.backends.cuda.simulator import SimulatorDriver
        from tilery.backends.cuda.source_map import SourceMap

        driver = SimulatorDriver(SourceMap(artifact, self.printer))
        return GpuExecutable(artifact, lambda place: driver)
