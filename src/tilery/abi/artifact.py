"""Everything that a compilation produces. It is plain data: no handle, path or closure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tilery.abi.definition import KernelDefinition, KernelSettings
from tilery.abi.plan import Plan
from tilery.ir.nodes import PrimFunc
from tilery.targets import CpuModel, Target

if TYPE_CHECKING:
    from tilery.abi.signature import Signature


@dataclass(frozen=True, slots=True)
class CompileOptions:
    """With the program, these decide the kernel."""

    target: Target
    out_idx: tuple[int, ...] = ()  # not negative
    settings: KernelSettings = field(default_factory=KernelSettings)
    pass_configs: Mapping[str, Any] = field(default_factory=dict)
    compile_flags: tuple[str, ...] = ()
    # Groups of positions that receive one array. The first of each stands for the others.
    aliases: tuple[tuple[int, ...], ...] = ()
    signature: Signature | None = None  # of a program that came from index notation
    unaligned: tuple[str, ...] = ()  # names of the arrays that a GPU kernel must not assume to be aligned


@dataclass(frozen=True, slots=True)
class Artifact:
    func: PrimFunc  # as the front end made it
    options: CompileOptions
    plan: Plan
    definitions: Sequence[KernelDefinition]
    kernel_source: str
    host_source: str
    binary: bytes = field(default=b"", repr=False)
    cpu: CpuModel | None = None  # the processor that `binary` needs, since the target "cpu" names none
    remarks: tuple[str, ...] = ()
    edited_file: str | None = None  # what messages call `kernel_source`, if it is the user's and not ours
    is_exported: bool = field(default=False, repr=False)  # whether `binary` has a runtime of its own


class LazyDefinitions(Sequence[KernelDefinition]):
    """Definitions that are made on first use, since running a stored binary needs no lowered IR."""

    def __init__(self, make: Callable[[], Sequence[KernelDefinition]]) -> None:
        self._make = make

    @cached_property
    def _made(self) -> tuple[KernelDefinition, ...]:
        return tuple(self._make())

    def __getitem__(self, index: Any) -> Any:
        return self._made[index]

    def __len__(self) -> int:
        return len(self._made)

    def __repr__(self) -> str:
        return repr(self._made)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._made,)
