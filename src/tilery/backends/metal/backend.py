"""Metal behind the back-end protocol. The system compiles the source, at the first call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilery.abi import KernelDefinition
from tilery.backends import Sources
from tilery.backends.gpu.host.views import Place
from tilery.backends.gpu.portable import PortableBackend
from tilery.backends.metal import driver
from tilery.errors import TargetError
from tilery.ir import Atomic, PrimFunc
from tilery.ir.traversal import walk
from tilery.passes.runner import Pass

if TYPE_CHECKING:
    from tilery.backends.metal.printer import MetalPrinter


class MetalBackend(PortableBackend):
    source_suffix = ".metal"

    def warp_size(self) -> int:
        return driver.SIMD_WIDTH

    def refusals(self) -> list[Pass]:
        return [refuse_wide_types]

    def printer(self) -> MetalPrinter:
        from tilery.backends.metal.printer import MetalPrinter

        return MetalPrinter(self.model())

    def compile(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> dict[str, bytes]:
        """A mistake in an edit should show at once."""
        if sources.edited_file is not None:
            try:
                found = self.driver(None)
            except TargetError:
                return {}
            found.functions(sources.kernel, tuple(map(self.entry, definitions)), sources.edited_file)
        return {}

    def driver(self, place: Place | None) -> driver.MetalDriver:
        return driver.metal_driver()


def refuse_wide_types(func: PrimFunc) -> PrimFunc:
    from tilery.backends.gpu.refusals import RefusalError, refuse_dtypes

    for node in walk(func):
        if isinstance(node, Atomic) and node.buffer.dtype.is_integer and node.buffer.dtype.bits == 64:
            raise RefusalError(f"{node.buffer.dtype} atomics", "metal", hint="use int32", span=node.span)
    return refuse_dtypes(func, "metal", "float64".__eq__, "use float32")
