"""Calls that may make a kernel faster on some GPU, and that change no result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilery.ir import Scope
from tilery.language.buffers import Array
from tilery.language.diagnostics import builtin, describe, mistake, unsupported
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
def annotate_layout(layout_map: Mapping[object, object]) -> None:
    """Suggest layouts for on-chip buffers."""
    if not isinstance(layout_map, Mapping) or not all(isinstance(key, Array) for key in layout_map):
        raise mistake(
            f"T.annotate_layout takes a dict of buffers, but got {describe(layout_map)}",
            "write T.annotate_layout({tile: layout})",
        )
    for array in layout_map:
        if isinstance(array, Array) and array.buffer.scope is Scope.GLOBAL:
            raise unsupported(
                f"T.annotate_layout on the global tensor {array.name}, which would permute its storage,",
                "remove that layout from every kernel that uses the tensor",
            )


@builtin
def assume(cond: object, msg: object = None) -> None:
    """Promise that a condition holds."""
    operand(cond, "the condition of T.assume")


@builtin
def import_source(source: str | None = None) -> None:
    if source is not None:
        raise unsupported("T.import_source with source text", "write the function as a @T.macro")


@builtin
def evaluate(value: object) -> None:
    """Discard a value. Calls with effects take place where they are written."""


def ignored(*args: object, **kwargs: object) -> None:
    """A hint that no target acts on."""
