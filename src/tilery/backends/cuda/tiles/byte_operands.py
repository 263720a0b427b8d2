"""Loads a B of bytes whose first axis is K, although `ldmatrix` transposes only pairs of bytes.

Two transposed matrices give a thread four terms of two neighbouring columns, and `prmt` sorts those into a
word for each column. So one instruction multiplies the even columns, and the next the odd ones.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.cuda.tiles.code import WORD_BYTES, instruction, register, repeated, total
from tilery.backends.cuda.tiles.matrix_moves import ROW_BYTES, is_multiple
from tilery.backends.cuda.tiles.warp_grid import COLUMNS, WarpGrid
from tilery.backends.gpu.tiles.unit import Site
from tilery.ir import (
    AddressOf,
    Allocate,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    DeclBuffer,
    Expr,
    Region,
    Scope,
    build,
)
from tilery.ir.warps import WARP_SIZE

_DEPTH = 32
# For even and for odd columns: the order of the bytes in the first two lanes of four, and in the others.
_ORDERS = ((0x6420, 0x2064), (0x7531, 0x3175))


def can_interleave(tile: Region, grid: WarpGrid, known: Analyzer) -> bool:
    is_aligned = all(is_multiple(edge, ROW_BYTES, known) for edge in (tile.starts[-1], tile.buffer.shape[-1]))
    return is_aligned and not grid.product.k % _DEPTH and not grid.product.n % (ROW_BYTES * grid.across)


def load_interleaved(tile: Region, grid: WarpGrid, step: Expr, site: Site) -> tuple[Body, Buffer]:
    """The code for one step along K, and the registers that it fills."""

    def digit(stride: int, size: int) -> Expr:
        return build.call("floormod", build.call("floordiv", site.thread, stride), size)

    name, count = tile.buffer.name, 2 * grid.column_steps
    operand = build.buffer(f"{name}_part", (count * WORD_BYTES,), tile.buffer.dtype, Scope.LOCAL)
    words = replace(operand, dtype=dtypes.uint32, shape=(build.index(count),))
    # Half of the lanes get their terms the other way round, so that a matrix's rows differ modulo 8.
    pair_of_terms = build.call("bit_xor", digit(8, 2), digit(4, 2))
    row = total(
        tile.starts[-2], (step, _DEPTH), (digit(16, 2), 16), (digit(2, 4), 4), (pair_of_terms, 2), digit(1, 2)
    )
    is_in_order = build.call("eq", digit(2, 2), 0)
    first_column = total(
        tile.starts[-1], (digit(WARP_SIZE * grid.down, grid.across), COLUMNS * grid.column_steps)
    )

    def load(pair: Expr, known: Analyzer) -> Body:
        mixed = build.buffer("mixed", (4,), dtypes.uint32, Scope.LOCAL)
        place = (
            *tile.starts[:-2],
            known.simplify(row),
            known.simplify(total(first_column, (pair, ROW_BYTES))),
        )
        target = register(mixed, build.index(0), known, writes=True)
        body: Body = (
            Allocate(mixed),
            instruction("ldmatrix", target, AddressOf(tile.buffer, place), 4, True),
        )
        for parity, orders in enumerate(_ORDERS):
            order = build.select(is_in_order, *(build.const(each, dtypes.uint32) for each in orders))
            for half in range(2):
                both = (BufferLoad(mixed, (build.index(2 * half + n),)) for n in range(2))
                word = known.simplify(total((pair, 4), 2 * parity + half))
                body += (BufferStore(words, (word,), Call("prmt", (*both, order), dtypes.uint32)),)
        return body

    loads = repeated("pair", grid.column_steps // 2, site.known, load)
    return (Allocate(operand), DeclBuffer(words), *loads), operand


def on_interleaved_sums(
    c: Buffer, number: Expr, known: Analyzer, update: Callable[[Buffer, Expr], Body]
) -> Body:
    """`update` an array from an index on, which has the four sums of the instruction of that `number`."""
    sums = build.buffer("sums", (4,), c.dtype, Scope.LOCAL)
    first = total((build.call("floordiv", number, 2), 8), build.call("floormod", number, 2))

    def gather(n: Expr, known: Analyzer) -> Body:
        return (BufferStore(sums, (n,), BufferLoad(c, (known.simplify(total(first, (n, 2))),))),)

    def scatter(n: Expr, known: Analyzer) -> Body:
        return (BufferStore(c, (known.simplify(total(first, (n, 2))),), BufferLoad(sums, (n,))),)

    before, after = repeated("n", 4, known, gather), repeated("n", 4, known, scatter)
    return (Allocate(sums), *before, *update(sums, build.index(0)), *after)
