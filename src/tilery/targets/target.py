"""`Target`: where a kernel runs, and what that place can do."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from tilery import settings
from tilery.errors import TargetError
from tilery.targets.cpu import INSTRUCTION_SETS, CpuModel, host_cpu
from tilery.targets.limits import resolve_limit
from tilery.targets.spec import Spec, format_spec, parse_spec

_enclosing: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


class Target:
    """A kind with options, from a string such as "cuda -arch=sm_90a" or from a dict.

    "auto" and None are the target of the enclosing `with`, else TILERY_TARGET, else the CPU.
    """

    __slots__ = ("_spec",)
    _spec: Spec

    def __init__(self, spec: TargetLike = "auto") -> None:
        if isinstance(spec, Target):
            self._spec = spec._spec
        elif spec is None or spec == "auto":
            self._spec = _automatic()
        else:
            self._spec = parse_spec(spec)

    @staticmethod
    def current() -> Target | None:
        """The target of the innermost `with` in this thread."""
        stack = _enclosing.get()
        return stack[-1] if stack else None

    @property
    def kind(self) -> str:
        return self._spec.kind

    @property
    def is_gpu(self) -> bool:
        return self._spec.is_gpu

    @property
    def options(self) -> dict[str, int | str]:
        return dict(self._spec.options)

    @property
    def arch(self) -> str | None:
        """The GPU architecture that the spec names, or the CPU's."""
        arch = self.cpu.arch if self.kind == "cpu" else self._spec.options.get("arch")
        return None if arch is None else str(arch)

    @property
    def cpu(self) -> CpuModel:
        if self.kind != "cpu":
            raise TargetError(f"the {self.kind} target has no CPU model")
        options = self._spec.options
        model = INSTRUCTION_SETS[str(options["isa"])] if "isa" in options else host_cpu()
        return replace(model, vector_bytes=int(options.get("vector_bytes", model.vector_bytes)))

    @property
    def max_shared_memory_per_block(self) -> int:
        """In bytes."""
        return self._limit("max_shared_memory_per_block")

    @property
    def max_threads_per_block(self) -> int:
        return self._limit("max_threads_per_block")

    @property
    def warp_size(self) -> int:
        return self._limit("warp_size")

    def _limit(self, name: str) -> int:
        if not self.is_gpu:
            raise TargetError(f"{name} is a limit of GPUs, and the {self.kind} target is no GPU")
        return resolve_limit(name, self.kind, self._spec.options)

    def __enter__(self) -> Target:
        _enclosing.set((*_enclosing.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _enclosing.set(_enclosing.get()[:-1])

    def __str__(self) -> str:
        return format_spec(self._spec)

    def __repr__(self) -> str:
        return f"Target({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Target | str) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Target, ({"kind": self.kind, "gpu": self.is_gpu, **self._spec.options},)


TargetLike = Target | str | Mapping[str, Any] | None


def _automatic() -> Spec:
    enclosing = Target.current()
    if enclosing is not None:
        return enclosing._spec
    chosen = settings.default_target()
    try:
        return parse_spec("cpu" if chosen in (None, "auto") else chosen)
    except TargetError as error:
        raise TargetError(f"TILERY_TARGET: {error.message}", hint=error.hint) from None
