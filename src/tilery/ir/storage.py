"""How a buffer lies in memory: whose it is, its size, and where each element is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilery.dtypes import int64
from tilery.ir import build
from tilery.ir.nodes import Buffer, Const, Expr, PointerType, Scope, Var


def is_per_thread(buffer: Buffer) -> bool:
    return buffer.scope in (Scope.LOCAL, Scope.VAR)


def in_scope(data: Var, scope: Scope) -> Var:
    assert isinstance(data.type, PointerType)
    return Var(data.name, PointerType(data.type.element, scope), span=data.span)


def in_shared_memory(data: Var) -> Var:
    return in_scope(data, Scope.SHARED)


def static_bytes(buffer: Buffer) -> int | None:
    """The size of a contiguous buffer of constant shape."""
    if buffer.strides is not None or not all(isinstance(extent, Const) for extent in buffer.shape):
        return None
    return (math.prod(build.static_ints(buffer.shape)) * buffer.dtype.bits * buffer.dtype.lanes + 7) // 8


def element_strides(buffer: Buffer) -> list[Expr]:
    """In int64, those of a contiguous buffer too."""
    if buffer.strides is not None:
        return [build.cast(stride, int64) for stride in buffer.strides]
    strides: list[Expr] = [build.index(1)]
    for extent in reversed(buffer.shape[1:]):
        strides.insert(0, build.call("mul", strides[0], build.cast(extent, int64)))
    return strides[: len(buffer.shape)]


def element_offset(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """How many elements past the buffer's start an element lies, in int64 and not simplified."""
    offset: Expr = build.index(0)
    for axis, index in enumerate(indices):
        index = build.cast(index, int64)
        if buffer.strides is None:
            offset = build.call(
                "add", build.call("mul", offset, build.cast(buffer.shape[axis], int64)), index
            )
        else:
            offset = build.call("add", offset, build.call("mul", index, buffer.strides[axis]))
    return offset


def as_stored(buffer: Buffer) -> Buffer:
    """The same memory in a dtype that arrays have. Lanes are a last axis, and nibbles pair up along one."""
    dtype, shape, strides = buffer.dtype, buffer.shape, buffer.strides
    if dtype.lanes > 1:
        shape = (*shape, build.index(dtype.lanes))
        if strides is not None:
            strides = (*(build.call("mul", step, dtype.lanes) for step in strides), build.index(1))
    elif dtype.bits < 8 and shape:
        shape = (*shape[:-1], _half(build.call("add", shape[-1], 1)))
        strides = strides and (*map(_half, strides[:-1]), strides[-1])
    return replace(buffer, dtype=dtype.stored_as, shape=shape, strides=strides)


def _half(size: Expr) -> Expr:
    return build.call("floordiv", size, 2)
