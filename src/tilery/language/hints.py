"""Calls that may make a kernel faster on some GPU, and that change no result."""

from __future__ import annotations

from dataclasses import replace

from tilery.language.diagnostics import builtin
from tilery.language.scalars import as_int, is_run_time, operand
from tilery.language.tracer import current


@builtin
def use_swizzle(panel_size: object, order: str = "row", enable: object = True) -> None:
    """Suggest running the blocks in panels of that many rows or columns of the grid."""
    tracer, size = current("T.use_swizzle"), as_int(panel_size) or 0
    if tracer.launch is not None and size > 0 and not is_run_time(enable) and enable:
        tracer.launch = replace(
            tracer.launch, panel_size=size, panel_order="row" if order == "row" else "column"
        )


@builtin
def assume(cond: object, msg: object = None) -> None:
    """Promise that a condition holds."""
    operand(cond, "the condition of T.assume")


@builtin
def evaluate(value: object) -> None:
    """Discard a value. Calls with effects take place where they are written."""


def ignored(*args: object, **kwargs: object) -> None:
    """A hint that no target acts on."""
