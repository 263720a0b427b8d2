"""Runs lists of passes. Everything that happens between two passes happens here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper

from tilery.errors import CompileError
from tilery.ir import PrimFunc
from tilery.ir.verifier import verify

Pass = Callable[[PrimFunc], PrimFunc]

# The key in `pass_configs` that verifies the IR after every pass.
VERIFY_PASSES = "tilery.verify_passes"

# What that key defaults to. The test suite turns it on.
verify_by_default = False


_watcher: ContextVar[Callable[[str, PrimFunc], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watching_passes(watch: Callable[[str, PrimFunc], None]) -> Iterator[None]:
    """Show `watch` the name and the output of each pass that runs meanwhile."""
    token = _watcher.set(watch)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def refusing_deep_nests(func: PrimFunc, stage: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise CompileError(
            f"{func.name} nests its statements and expressions too deeply for {stage}",
            hint="give parts of long expressions names, nest less, or raise sys.setrecursionlimit",
            span=func.span,
        ) from None


def run_passes(func: PrimFunc, passes: Iterable[Pass], *, verify_each: bool | None = None) -> PrimFunc:
    for step in passes:
        with refusing_deep_nests(func, f"the pass {name_of(step)}"):
            func = step(func)
        if watch := _watcher.get():
            watch(name_of(step), func)
        if verify_by_default if verify_each is None else verify_each:
            try:
                verify(func)
            except CompileError as error:
                error.add_note(f"found in the output of the pass {name_of(step)}")
                raise
    return func


def bound(step: Callable[..., PrimFunc], **arguments: object) -> Pass:
    """`step` as a pass, under its own name."""
    return update_wrapper(partial(step, **arguments), step)


def name_of(step: Pass) -> str:
    return str(getattr(getattr(step, "func", step), "__name__", type(step).__name__))
