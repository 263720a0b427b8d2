"""Shorthand for vector IR. With one lane, each of these is the scalar form."""

from __future__ import annotations

from collections.abc import Iterable

from tilery import dtypes
from tilery.ir import (
    AddressOf,
    Allocate,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Const,
    Evaluate,
    Expr,
    Node,
    Stmt,
    build,
)

CACHE_LINE_BYTES = 64


def broadcast(value: Expr, lanes: int) -> Expr:
    if value.dtype.lanes == lanes:
        return value
    dtype = value.dtype.with_lanes(lanes)
    return Const(value.value, dtype) if isinstance(value, Const) else Call("broadcast", (value,), dtype)


def from_lanes(values: Iterable[Expr]) -> Expr:
    lanes = tuple(values)
    return Call("vector", lanes, lanes[0].dtype.with_lanes(len(lanes)))


def lane(vector: Expr, position: int) -> Expr:
    if isinstance(vector, Call) and vector.op in ("vector", "broadcast"):
        return vector.args[position if vector.op == "vector" else 0]
    return Call("lane", (vector, build.index(position)), vector.dtype.element)


def shuffle(a: Expr, b: Expr, positions: Iterable[int]) -> Expr:
    picked = tuple(map(build.index, positions))
    return Call("shuffle", (a, b, *picked), a.dtype.with_lanes(len(picked)))


def load(buffer: Buffer, indices: tuple[Expr, ...], lanes: int, mask: Expr | None = None) -> Expr:
    """`lanes` neighbouring elements, from the one at `indices`. Masked lanes are not touched."""
    if lanes == 1:
        return BufferLoad(buffer, indices)
    dtype = buffer.dtype.with_lanes(lanes)
    stored = dtypes.uint8.with_lanes(lanes) if dtype.kind == "bool" else dtype
    address = AddressOf(buffer, indices)
    loaded = (
        Call("load", (address,), stored) if mask is None else Call("load_masked", (address, mask), stored)
    )
    return build.cast(loaded, dtype)


def store(buffer: Buffer, indices: tuple[Expr, ...], value: Expr, mask: Expr | None = None) -> Stmt:
    if value.dtype.lanes == 1:
        return BufferStore(buffer, indices, value)
    if value.dtype.kind == "bool":
        value = build.cast(value, dtypes.uint8.with_lanes(value.dtype.lanes))
    operands = AddressOf(buffer, indices, writes=True), value
    if mask is None:
        return Evaluate(Call("store", operands, dtypes.bool_))
    return Evaluate(Call("store_masked", (*operands, mask), dtypes.bool_))


def prefetch(buffer: Buffer, indices: tuple[Expr, ...]) -> Stmt:
    """The element need not exist."""
    return Evaluate(Call("prefetch", (AddressOf(buffer, indices),), dtypes.bool_))


def is_prefetch(node: Node) -> bool:
    return isinstance(node, Evaluate) and node.call.op == "prefetch"


def any_lane(mask: Expr) -> Expr:
    return Call("any", (mask,), dtypes.bool_)


def variable(buffer: Buffer, value: Expr) -> Body:
    return Allocate(buffer), BufferStore(buffer, (), value)
