"""Process-wide functions that rewrite generated source, one for each kind of target."""

from __future__ import annotations

from collections.abc import Callable

from tilery.errors import ArgumentError, CompileError
from tilery.targets import Target

Callback = Callable[[str, Target], str]

_callbacks: dict[str, Callback] = {}


def register_callback(kind: str, callback: Callback | None, *, override: bool = True) -> None:
    """None removes the callback of `kind`."""
    if callback is None:
        _callbacks.pop(kind, None)
    elif not callable(callback):
        raise ArgumentError(
            f"a post-processing callback must be a function, but is of type {type(callback).__name__}",
            hint="pass a function of (code, target) that returns the new code",
        )
    elif kind in _callbacks and not override:
        raise ArgumentError(
            f"the {kind} target has a post-processing callback already",
            hint="pass override=True to replace it",
        )
    else:
        _callbacks[kind] = callback


def post_processed(source: str, target: Target) -> str:
    callback = _callbacks.get(target.kind.removesuffix("-sim"))
    result = source if callback is None else callback(source, target)
    if not isinstance(result, str):
        raise CompileError(
            f"the post-processing callback {getattr(callback, '__name__', callback)} must return the source "
            f"as a str, but returned {'None' if result is None else type(result).__name__}",
            hint="end it with `return code`",
        )
    return result
