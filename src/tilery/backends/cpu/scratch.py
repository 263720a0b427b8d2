"""Where the tiles of a block lie in its worker's scratch memory."""

from __future__ import annotations

from tilery.abi import KernelDefinition
from tilery.backends.cpu.fibers import text as fiber_text
from tilery.backends.cpu.vectors import CACHE_LINE_BYTES
from tilery.ir import Allocate, Buffer, Expr, PrimFunc, Var, build
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import walk

# A per-thread array up to this size is a C array, which the compiler can keep in registers.
_LARGEST_STACK_ARRAY_BYTES = 512


def scratch_bytes(definition: KernelDefinition) -> Expr:
    """In terms of the launch's arguments."""
    return place_tiles(definition.body)[1]


def tiles_of(definition: KernelDefinition) -> list[tuple[str, int | None, int | None]]:
    """The name, the offset and the size in bytes of each tile in scratch memory, where they are constant."""
    if fiber_text.team_of(definition.body):
        return []  # Its scratch memory moves as a whole.
    offsets = place_tiles(definition.body)[0]
    buffers = (node.buffer for node in walk(definition.body) if isinstance(node, Allocate))
    return [
        (buffer.name, build.as_int(offsets[buffer.data]), build.as_int(_size_bytes(buffer)))
        for buffer in buffers
        if buffer.data in offsets
    ]


def place_tiles(func: PrimFunc) -> tuple[dict[Var, Expr], Expr]:
    """Where each tile lies in a worker's scratch memory, and how much of that there must be."""
    offsets: dict[Var, Expr] = {}
    end: Expr = build.index(0)
    for node in walk(func):
        if isinstance(node, Allocate) and not _is_on_stack(node.buffer):
            offsets[node.buffer.data] = end
            padded = build.call("add", _size_bytes(node.buffer), CACHE_LINE_BYTES - 1)
            end = build.call("add", end, build.call("bit_and", padded, -CACHE_LINE_BYTES))
    return offsets, end


def _is_on_stack(buffer: Buffer) -> bool:
    return (
        is_per_thread(buffer)
        and build.call("le", _size_bytes(buffer), _LARGEST_STACK_ARRAY_BYTES) == build.TRUE
    )


def _size_bytes(buffer: Buffer) -> Expr:
    element = (
        4 * buffer.dtype.lanes
        if buffer.dtype.kind == "bool" and buffer.dtype.lanes > 1
        else buffer.dtype.bytes
    )
    size: Expr = build.index(element)
    for extent in buffer.shape:
        size = build.call("mul", build.cast(extent, size.dtype), size)
    return size
