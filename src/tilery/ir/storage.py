"""The arrays that hold buffers of vectors and of 4-bit elements."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import build
from tilery.ir.nodes import Buffer, Expr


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
