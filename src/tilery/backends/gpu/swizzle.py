"""Where a shared tile keeps its elements, so that both its rows and its columns spread over the banks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilery import dtypes
from tilery.ir import AddressOf, Buffer, Call, Copy, CopyMode, Expr, Gemm, Scope, Var, build
from tilery.ir.effects import accesses
from tilery.ir.traversal import Tree, walk

LINE_BYTES = 128  # one word of each bank
CHUNK_BYTES = 16  # the widest access of a thread

# Applies an operator, by its name in the IR, to indices or to arrays of them.
Apply = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Swizzle:
    """Rows are cut into spans, and spans into granules. Granule g moves to `g ^ (row // period % granules)`.

    With `panel_rows`, each matrix of that many rows is stored as panels, one span wide, one after another.
    """

    row_bytes: int
    span_bytes: int
    granule_bytes: int
    period: int
    panel_rows: int = 0

    @classmethod
    def described(cls, tile: Buffer) -> Swizzle | None:
        """What tensor maps and matrix descriptors call a swizzle of 32, 64 or 128 bytes, if it fits."""
        if len(tile.shape) < 2:
            return None
        rows, columns = build.static_ints(tile.shape[-2:])
        row_bytes = columns * tile.dtype.bytes
        span = math.gcd(row_bytes, LINE_BYTES)
        if span < 2 * CHUNK_BYTES or rows % 8 or not rows * columns:
            return None
        return cls(row_bytes, span, CHUNK_BYTES, LINE_BYTES // span, rows)

    @property
    def panel_bytes(self) -> int:
        return self.panel_rows * self.span_bytes

    @property
    def repeat_bytes(self) -> int:
        """Hardware takes the pattern from the address, so a described tile starts at a multiple of this."""
        return 8 * self.span_bytes

    def place(self, offset: Any, size_bytes: int, apply: Apply = build.call) -> Any:
        """Where the element at a row-major `offset` is. Both count elements of `size_bytes`."""

        def split(value: Any, divisor: int) -> tuple[Any, Any]:
            return apply("floordiv", value, divisor), apply("floormod", value, divisor)

        def joined(high: Any, factor: int, low: Any) -> Any:
            return apply("add", apply("mul", high, factor), low)

        width, granule = self.row_bytes // size_bytes, self.granule_bytes // size_bytes
        granules, spans = self.span_bytes // self.granule_bytes, self.row_bytes // self.span_bytes
        row, column = split(offset, width)
        number, element = split(column, granule)
        span, number = split(number, granules)
        number = apply("bit_xor", number, split(split(row, self.period)[0], granules)[1])
        if self.panel_rows:
            matrix, row = split(row, self.panel_rows)
            line = joined(joined(matrix, spans, span), self.panel_rows, row)
        else:
            line = joined(row, spans, span)
        return joined(joined(line, granules, number), granule, element)


def described_address(address: AddressOf) -> Expr:
    """For an instruction that needs the tile to have `Swizzle.described`. `swizzle_tiles` sees to that."""
    return Call("described", (address,), dtypes.uint64)


def undescribable_memory(tree: Tree) -> set[Var]:
    """Of a tile program: the shared memory that is reached by address, that products and bulk copies see as
    matrices of two shapes, or that no product reads and bulk copies move a few rows of."""
    found: set[Var] = set()
    multiplied: set[Var] = set()
    by_rows: set[Var] = set()
    seen: dict[Var, Swizzle | None] = {}
    # An aligned move stays within one chunk, so it can follow any swizzle.
    moves = (node for node in walk(tree) if isinstance(node, Call) and node.op == "move_async")
    moved = {id(call.args[0]) for call in moves}
    for node, tile, *_ in accesses(tree):
        if tile.scope is not Scope.SHARED or id(node) in moved:
            continue
        if isinstance(node, AddressOf) or (isinstance(node, Copy) and node.dst_block is not None):
            found.add(tile.data)
        elif isinstance(node, Gemm) or (isinstance(node, Copy) and node.mode is CopyMode.BULK):
            swizzle = Swizzle.described(tile)
            if seen.setdefault(tile.data, swizzle) != swizzle:
                found.add(tile.data)
            if isinstance(node, Gemm):
                multiplied.add(tile.data)
            elif swizzle and swizzle.span_bytes == LINE_BYTES:
                rows = (node.src if node.src.buffer == tile else node.dst).extents[-2]
                by_rows.update([tile.data] * bool((build.as_int(rows) or 0) % 8))
    return found | (by_rows - multiplied)
