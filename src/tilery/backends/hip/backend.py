"""HIP behind the back-end protocol. With no hipRTC a kernel has its source, and cannot run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilery.abi import KernelDefinition
from tilery.backends import Sources
from tilery.backends.gpu.host.diagnostics import missing_entry
from tilery.backends.gpu.host.program import Program
from tilery.backends.gpu.host.resources import Resources
from tilery.backends.gpu.host.streams import StreamDriver
from tilery.backends.gpu.host.views import Place
from tilery.backends.gpu.portable import PortableBackend
from tilery.drivers import hip, rocm
from tilery.errors import TargetError
from tilery.targets.limits import ARCHITECTURES

if TYPE_CHECKING:
    from tilery.backends.hip.printer import HipPrinter

# What is compiled for where neither the target nor a device names an architecture.
DEFAULT_ARCH = "gfx90a"


class HipBackend(PortableBackend):
    source_suffix = ".hip"

    @property
    def arch(self) -> str:
        return self.target.arch or DEFAULT_ARCH

    def warp_size(self) -> int:
        """That of the code's architecture, whatever device is attached."""
        return ARCHITECTURES[self.arch].warp_size if self.arch in ARCHITECTURES else super().warp_size()

    def toolchain(self) -> object:
        library = rocm.find_library("hiprtc")
        return self.arch, self.model(), library and (library.resolve().name, library.stat().st_size)

    def printer(self) -> HipPrinter:
        from tilery.backends.hip.printer import HipPrinter

        return HipPrinter(self.model())

    def compile(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> dict[str, bytes]:
        from tilery.backends.hip.toolchain import build_code, has_kernel

        if (library := rocm.find_library("hiprtc")) is None:
            return {}
        code = build_code(library, sources.kernel, self.arch, self.options.compile_flags, sources.edited_file)
        for symbol in map(self.symbol, definitions):
            if not has_kernel(code, symbol):
                raise missing_entry(symbol, sources.edited_file)
        return {"code": code, "arch": self.arch.encode()}

    def resources(self, program: Program) -> Resources | None:
        from tilery.backends.hip.toolchain import largest

        if (code := program.parts.get("code")) is None:
            return None
        return Resources(
            registers=largest(code, ".vgpr_count"),
            spill_bytes=4 * largest(code, ".vgpr_spill_count"),
            shared_bytes=max((entry.shared_bytes for entry in program.entries), default=0),
            stack_bytes=largest(code, ".private_segment_fixed_size"),
        )

    def driver(self, place: Place | None) -> HipDriver:
        api = hip.api()
        return (
            _driver(api, place.ordinal, place.stream()) if place else _driver(api, api.current_ordinal(), 0)
        )


class HipDriver(StreamDriver):
    def image(self, program: Program) -> bytes:
        if "code" not in program.parts:
            raise TargetError(
                "this kernel has only its source, since hipRTC was not found", hint=rocm.INSTALL_HINT
            )
        if (arch := program.parts["arch"].decode()) != self.info.arch:
            raise TargetError(
                f"this kernel was compiled for {arch}, which {self.name} ({self.info.arch}) cannot run",
                hint=f'compile it with target="hip -arch={self.info.arch}"',
            )
        return program.parts["code"]


_driver = functools.lru_cache(256)(HipDriver)
