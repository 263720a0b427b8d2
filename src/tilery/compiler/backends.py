"""Which back end serves which kind of target. Each is imported on first use."""

from __future__ import annotations

from tilery.abi import CompileOptions
from tilery.backends import Backend
from tilery.errors import TargetError


def backend_for(options: CompileOptions) -> Backend:
    kind = options.target.kind
    if kind == "cpu":
        from tilery.backends.cpu.backend import CpuBackend

        return CpuBackend(options)
    if kind == "interpreter":
        from tilery.backends.interpreter.backend import InterpreterBackend

        return InterpreterBackend(options)
    raise TargetError(
        f"Tilery has no back end for the {kind} target",
        hint='compile for "cpu" or "interpreter", or leave the target out',
    )
