"""`Target`: where a kernel runs, and what that place can do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from tilery import settings
from tilery.drivers.devices import attached
from tilery.errors import TargetError
from tilery.targets.cpu import INSTRUCTION_SETS, CpuModel, host_cpu
from tilery.targets.limits import resolve_limit
from tilery.targets.spec import Spec, format_spec, parse_spec

_enclosing: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())

# Kinds that are taken for "auto", each with what tells the user so. `tilery.compat.install` adds to it.
absent_kinds: dict[str, Callable[[], None]] = {}


class Target:
    """A kind with options, from a string such as "cuda -arch=sm_90a" or from a dict.

    "auto" and None are the target of the enclosing `with`, else TILERY_TARGET, else an attached CUDA
    device, else the CPU.
    """

    __slots__ = ("_spec", "is_guess")
    _spec: Spec
    is_guess: bool  # whether nobody chose it, so that a kernel for it follows its arrays to other devices

    def __init__(self, spec: TargetLike = "auto") -> None:
        if isinstance(spec, Target):
            self._spec, self.is_guess = spec._spec, spec.is_guess
        elif spec is None or spec == "auto":
            self._spec, self.is_guess = _automatic()
        else:
            self._spec, self.is_guess = parse_spec(spec), False
            if self.kind in absent_kinds:
                absent_kinds[self.kind]()
                self._spec = _in_place_of(self._spec)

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
        """The GPU architecture that the spec names, else the attached device's; or the CPU's."""
        arch = self.cpu.arch if self.kind == "cpu" else self._spec.options.get("arch")
        if arch is None and (device := attached(self.kind)):
            return device.arch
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

    @property
    def num_processors(self) -> int:
        """How many blocks a persistent kernel should launch: multiprocessors, or the CPU's threads."""
        if self.kind == "cpu":
            return settings.num_threads()
        if device := attached(self.kind):
            return device.processors
        # With no device to ask: few where blocks are simulated, else those of an A100.
        return 4 if self.kind in ("interpreter", "cuda-sim") else 108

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


def _in_place_of(absent: Spec) -> Spec:
    """The simulator keeps the architecture that was asked for."""
    spec = _automatic()[0]
    return spec._replace(options=spec.options | absent.options) if "cuda" in spec.kind else spec


def is_unchosen() -> bool:
    """`Target("auto").is_guess`, without the search for a device, which takes longer than a small kernel."""
    enclosing = Target.current()
    return settings.default_target() in (None, "auto") if enclosing is None else enclosing.is_guess


def _automatic() -> tuple[Spec, bool]:
    enclosing = Target.current()
    if enclosing is not None:
        return enclosing._spec, enclosing.is_guess
    chosen = settings.default_target()
    if chosen in (None, "auto"):
        return parse_spec("cuda" if attached("cuda") else "cpu"), True
    try:
        return parse_spec(chosen), False
    except TargetError as error:
        raise TargetError(f"TILERY_TARGET: {error.message}", hint=error.hint) from None
