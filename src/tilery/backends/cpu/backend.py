"""The CPU behind the back-end protocol. What only a compile needs is imported there, not by a cache hit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from numpy.typing import NDArray

from tilery.abi import Artifact, CompileOptions, KernelDefinition, Plan
from tilery.backends import Executable, ForeignArrays, NewArray, Package, Sources
from tilery.backends.cfamily.text import prints
from tilery.backends.cpu.runtime.library import has_runtime_library, prepare_runtime_library
from tilery.backends.cpu.runtime.shim import LoadedKernel, PrintingKernel
from tilery.drivers.c_compiler import compiler_identity, find_c_compiler
from tilery.drivers.processor import host_arch, host_features, host_system
from tilery.drivers.shared_library import SharedLibrary
from tilery.errors import TargetError
from tilery.ir import PrimFunc
from tilery.passes.runner import Pass
from tilery.targets import CpuModel


class CpuBackend:
    source_suffix = ".c"

    def __init__(self, options: CompileOptions) -> None:
        self._options = options
        self._cpu = options.target.cpu

    def toolchain(self) -> object:
        cpu = self._cpu
        return cpu.arch, sorted(cpu.features), cpu.vector_bytes, host_system(), compiler_identity(cpu.arch)

    def loads_without_compiling(self) -> bool:
        return not self._cpu.runs_here or has_runtime_library()

    def pipeline(self, launch: PrimFunc) -> list[Pass]:
        if self._cpu.runs_here:
            prepare_runtime_library()
        from tilery.backends.cpu.pipeline import pipeline

        return pipeline(launch, self._cpu, debug_symbols=self._options.settings.debug_symbols)

    def emit(self, plan: Plan, definitions: Sequence[KernelDefinition]) -> Sources:
        from tilery.backends.cpu.device import emit_device
        from tilery.backends.cpu.host import emit_host

        merged = [position for group in self._options.aliases for position in group[1:]]
        return Sources(emit_device(definitions, self._cpu), emit_host(plan, definitions, self._cpu, merged))

    def build(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> bytes:
        from tilery.backends.cpu.toolchain import build_kernel

        compiler = find_c_compiler(self._cpu.arch)
        return build_kernel(compiler, self._cpu, sources, definitions, self._options.compile_flags)

    def load(self, artifact: Artifact) -> Executable:
        assert artifact.cpu is not None
        if not artifact.cpu.runs_here:
            return _ForAnotherCpu(artifact.plan.name, artifact.cpu)
        if artifact.is_exported:
            from tilery.backends.cpu.export.calling import load_export

            return load_export(artifact)
        debugged = artifact.options.settings.debug_symbols
        return (PrintingKernel if prints(artifact.kernel_source) else LoadedKernel)(
            artifact.plan, SharedLibrary(artifact.binary, artifact.plan.name, keep_file=debugged)
        )

    def package(self, artifact: Artifact) -> Package:
        from tilery.backends.cpu.export.building import package

        return package(artifact)


class _ForAnotherCpu:
    """A kernel whose source can be read here, but whose instructions this processor lacks."""

    def __init__(self, name: str, cpu: CpuModel) -> None:
        self._name = name
        self._cpu = cpu

    def run(self, inputs: Sequence[NDArray[Any]], new_array: NewArray) -> NoReturn:
        lacks = (
            self._cpu.arch
            if self._cpu.arch != host_arch()
            else ", ".join(sorted(self._cpu.features - host_features()))
        )
        raise TargetError(
            f"{self._name} was compiled for {lacks}, which this processor cannot run",
            hint='compile it for the target "cpu"',
        )

    def direct_call(self, foreign: ForeignArrays) -> None:
        return None
