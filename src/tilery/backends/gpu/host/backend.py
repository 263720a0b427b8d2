"""What all GPU back ends share. Each supplies its passes, its printer, its compiler and its driver."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilery.abi import Artifact, CompileOptions, KernelDefinition, Plan
from tilery.backends import Package, Sources
from tilery.backends.cfamily.text import identifier
from tilery.backends.gpu.host.driver import Driver
from tilery.backends.gpu.host.executable import GpuExecutable
from tilery.backends.gpu.host.program import Entry, Program
from tilery.backends.gpu.host.resources import Resources
from tilery.backends.gpu.host.signature import parameters
from tilery.backends.gpu.host.views import Place
from tilery.backends.gpu.model import GpuModel
from tilery.backends.plan_text import print_plan
from tilery.ir import Buffer, PrimFunc
from tilery.ir.traversal import walk
from tilery.ir.waits import is_grid_barrier
from tilery.passes.runner import Pass
from tilery.targets.limits import safe_limit


class GpuBackend:
    source_suffix = ".txt"
    passes_origins = False  # see `signature.parameters`

    def __init__(self, options: CompileOptions) -> None:
        self.options = options
        self.target = options.target

    @property
    def max_threads(self) -> int:
        """With no warning where it is assumed, since it only ever refuses a kernel, and then says so."""
        return safe_limit("max_threads_per_block", self.target.kind, self.target.options)

    # What a back end supplies

    def toolchain(self) -> object:
        raise NotImplementedError

    def model(self) -> GpuModel:
        raise NotImplementedError

    def passes(self, launch: PrimFunc, model: GpuModel) -> list[Pass]:
        raise NotImplementedError

    def print(self, definitions: Sequence[KernelDefinition]) -> str:
        raise NotImplementedError

    def compile(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> dict[str, bytes]:
        """The parts of the `Program`. There are none where the driver compiles the source."""
        return {}

    def driver(self, place: Place | None) -> Driver:
        """For arrays at `place`, or for host arrays. Raises `TargetError` if there is no device."""
        raise NotImplementedError

    def symbol(self, definition: KernelDefinition) -> str:
        return identifier(definition.options.kernel_name)

    def shared_bytes(self, definition: KernelDefinition) -> int:
        from tilery.backends.gpu.shared_memory import shared_bytes

        return shared_bytes(definition.body)

    def notes(self, definition: KernelDefinition) -> Any:
        return None

    def resources(self, program: Program) -> Resources | None:
        """None where only the driver's compiler knows."""
        return None

    # The protocol of back ends

    def loads_without_compiling(self) -> bool:
        return True

    def pipeline(self, launch: PrimFunc) -> list[Pass]:
        unaligned = frozenset(
            position
            for position, param in enumerate(launch.params)
            if isinstance(param, Buffer) and param.name in self.options.unaligned
        )
        return self.passes(launch, replace(self.model(), unaligned=unaligned))

    def emit(self, plan: Plan, definitions: Sequence[KernelDefinition]) -> Sources:
        return Sources(self.print(definitions), print_plan(plan, definitions))

    def build(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> bytes:
        model = self.model()
        entries = tuple(map(self.entry, definitions))
        parts = self.compile(sources, definitions)
        return Program(
            sources.kernel, entries, parts, max(model.vector_bytes, 1), model.index_bits
        ).to_bytes()

    def entry(self, definition: KernelDefinition) -> Entry:
        from tilery.backends.gpu.report_reader import Reports

        reports = Reports.of(definition.body)
        passed = tuple(each for each, _ in parameters(definition, origins=self.passes_origins))
        return Entry(
            self.symbol(definition),
            definition,
            passed,
            self.shared_bytes(definition),
            reports and reports.to_json(),
            self.notes(definition),
            any(map(is_grid_barrier, walk(definition.body))),
        )

    def load(self, artifact: Artifact) -> GpuExecutable:
        return GpuExecutable(artifact, self._find_driver)

    def _find_driver(self, place: Place | None) -> Driver:
        return (place and place.driver) or self.driver(place)

    def package(self, artifact: Artifact) -> Package:
        kernel_file, host_file = f"src/kernel{self.source_suffix}", "src/host.txt"
        files = {kernel_file: artifact.kernel_source, host_file: artifact.host_source}
        return Package("kernel.bin", artifact.binary, files, kernel_file, host_file)
