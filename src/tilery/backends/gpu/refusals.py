"""What a target cannot do, said by name."""

from __future__ import annotations

from collections.abc import Callable

from tilery.dtypes import DType
from tilery.errors import CompileError, Span
from tilery.ir import Buffer, Expr, PrimFunc
from tilery.ir.traversal import walk
from tilery.ir.waits import is_grid_barrier, waits_for_blocks

# Ends the message of the assertion that precedes each tensor at a raw address.
ADDRESS_CHECK = "must be at an address that is a multiple of 16"


class RefusalError(CompileError):
    """A right program that this target cannot run. `feature` is a dtype, or the name of an operation."""

    def __init__(self, feature: str, target: str, *, hint: str, span: Span | None = None) -> None:
        super().__init__(f"the {target} target does not support {feature}", hint=hint, span=span)
        self.feature = feature


def refuse_grid_waits(func: PrimFunc, target: str) -> PrimFunc:
    """Only CUDA promises that a block which another waits for will run."""
    if (wait := waits_for_blocks(func)) is not None:
        feature = "T.sync_grid" if is_grid_barrier(wait) else "loops that poll global memory"
        hint = "its blocks may run one after another: split the work into several T.Kernel blocks"
        raise RefusalError(feature, target, hint=hint, span=wait.span)
    return func


def refuse_dtypes(func: PrimFunc, target: str, is_refused: Callable[[DType], bool], hint: str) -> PrimFunc:
    """Looks at memory and at floats. Whether an index needs its int64 shows only after `narrow_indices`."""
    span = func.span
    for node in walk(func):
        span = node.span or span
        is_data = isinstance(node, Buffer) or (isinstance(node, Expr) and node.dtype.is_float)
        if is_data and isinstance(node, Buffer | Expr) and is_refused(node.dtype):
            raise RefusalError(str(node.dtype), target, hint=hint, span=span)
    return func
