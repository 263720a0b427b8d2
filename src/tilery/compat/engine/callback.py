"""`tilery.engine.callback`: functions of `(code, target)` that rewrite source before it is compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilery.compiler.editing.callbacks import Callback, register_callback

__all__ = [
    "register_c_postproc",
    "register_c_postproc_callback",
    "register_cuda_postproc",
    "register_cuda_postproc_callback",
    "register_hip_postproc",
    "register_hip_postproc_callback",
    "register_metal_postproc",
    "register_metal_postproc_callback",
]


def _forms(kind: str) -> tuple[Callable[..., None], Callable[..., Any]]:
    def register(func: Callback | None, override: bool = True) -> None:
        """Rewrite the source of every kernel that is compiled from now on. None stops that."""
        register_callback(kind, func, override=override)

    def decorator(func: Callback | bool | None = None, override: bool = True) -> Any:
        """Register the function that this decorates, with or without parentheses."""
        if func is None or isinstance(func, bool):
            return lambda function: decorator(function, override if func is None else bool(func))
        register(func, override)
        return func

    return register, decorator


register_c_postproc, register_c_postproc_callback = _forms("cpu")
register_cuda_postproc, register_cuda_postproc_callback = _forms("cuda")
register_hip_postproc, register_hip_postproc_callback = _forms("hip")
register_metal_postproc, register_metal_postproc_callback = _forms("metal")
