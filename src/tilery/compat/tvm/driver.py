"""`tilery.tvm.compile`, and the modules that it gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tilery.kernel
from tilery.errors import ArgumentError
from tilery.ir import PrimFunc
from tilery.kernel import IRModule, Kernel
from tilery.targets.target import TargetLike


@dataclass(frozen=True)
class DeviceModule:
    kernel: Kernel

    def inspect_source(self, fmt: str = "") -> str:
        if fmt not in ("", "cu", "ptx"):
            raise ArgumentError(f"there is no source in the format {fmt!r}", hint='pass "cu" or "ptx"')
        return self.kernel.get_ptx() if fmt == "ptx" else self.kernel.kernel_source


@dataclass(frozen=True)
class Executable:
    """Call it, or `executable["main"]`, as you would its `kernel`. It is its own host module, `mod`."""

    kernel: Kernel
    name: str

    @property
    def mod(self) -> Executable:
        return self

    @property
    def imports(self) -> list[DeviceModule]:
        return [DeviceModule(self.kernel)]

    def inspect_source(self) -> str:
        return self.kernel.host_source

    def __call__(self, *arguments: Any) -> Any:
        return self.kernel(*arguments)

    def __getitem__(self, name: str) -> Kernel:
        if name not in ("main", self.name):
            raise KeyError(name)
        return self.kernel


def compile(
    mod: IRModule | PrimFunc, target: TargetLike = None, *, tir_pipeline: str | None = "default"
) -> Executable:
    """Compile a module's "main", or its only function. `tir_pipeline` has no effect."""
    compiled = tilery.kernel.compile(mod, target=target)
    return Executable(compiled, (mod.entry() if isinstance(mod, IRModule) else mod).name)
