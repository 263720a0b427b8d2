"""OpenCL behind the back-end protocol. The device's driver compiles the source, at the first call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilery.abi import KernelDefinition
from tilery.backends import Sources
from tilery.backends.gpu.host.views import Place
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.portable import PortableBackend
from tilery.drivers import opencl
from tilery.ir import PrimFunc
from tilery.passes.runner import Pass

if TYPE_CHECKING:
    from tilery.backends.opencl.driver import OpenClDriver
    from tilery.backends.opencl.printer import OpenClPrinter


class OpenClBackend(PortableBackend):
    source_suffix = ".cl"
    passes_origins = True

    def warp_size(self) -> int:
        return 1

    def _has_doubles(self) -> bool:
        return not opencl.devices() or bool(opencl.find_device().double_fp_config)

    def toolchain(self) -> object:
        return self.model(), self._has_doubles()

    def refusals(self) -> list[Pass]:
        from tilery.backends.gpu.refusals import refuse_dtypes
        from tilery.passes.runner import bound

        hint = "this device lacks cl_khr_fp64: use float32"
        refuse = bound(refuse_dtypes, target="opencl", is_refused="float64".__eq__, hint=hint)
        return [] if self._has_doubles() else [refuse]

    def passes(self, launch: PrimFunc, model: GpuModel) -> list[Pass]:
        from tilery.backends.opencl.barriers import close_branches

        return [*super().passes(launch, model), close_branches]

    def printer(self) -> OpenClPrinter:
        from tilery.backends.opencl.printer import OpenClPrinter

        return OpenClPrinter(self.model())

    def compile(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> dict[str, bytes]:
        """A mistake in an edit should show at once."""
        if sources.edited_file is not None and opencl.devices():
            entries = tuple(map(self.entry, definitions))
            self.driver(None).kernels(
                sources.kernel, entries, self.options.compile_flags, sources.edited_file
            )
        return {}

    def driver(self, place: Place | None) -> OpenClDriver:
        device = opencl.find_device()
        from tilery.backends.opencl.driver import driver_of

        return driver_of(device)
