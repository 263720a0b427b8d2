"""Tiles that only `T.gemm` reads are stored as it wants them, so the copy that fills one packs it."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from tilery.arith import Analyzer
from tilery.backends.cpu.gemm.blocking import panel_width, panels
from tilery.dtypes import DType
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Copy,
    Expr,
    Fill,
    Gemm,
    Node,
    PrimFunc,
    Region,
    Scope,
    Section,
    Var,
    build,
)
from tilery.ir.effects import Access, accesses
from tilery.ir.traversal import rewrite, walk
from tilery.passes.guard_accesses import unproved_bounds
from tilery.passes.tile_loops import accumulator_type, as_loops, bind_loaded_operands, element_at, serial_nest
from tilery.targets.cpu import CpuModel

# Panels compete for the same places in the cache, so each is given several lines at a time.
_ROWS_TOGETHER = 8


@dataclass(frozen=True, slots=True)
class Matrix:
    """The last two axes of a region, perhaps transposed."""

    region: Region
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = build.static_ints(self.region.extents[-2:])
        return (columns, rows) if self.transposed else (rows, columns)

    def at(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        rank = len(self.region.starts)
        return element_at(
            self.region, (rank - 2, rank - 1), (column, row) if self.transposed else (row, column)
        )


@dataclass(frozen=True, slots=True)
class Packed:
    """A (K, N) matrix as panels of columns, each contiguous: `buffer[n // width, k, n % width]`."""

    buffer: Buffer
    columns: int
    transposed: bool  # how the tile that it stands for is indexed

    @staticmethod
    def like(matrix: Matrix, dtype: DType, cpu: CpuModel) -> Packed:
        depth, columns = matrix.shape
        width = max(panel_width(columns, dtype, cpu), 1)
        shape = (-(-columns // width), depth, width)
        buffer = build.buffer(f"{matrix.region.buffer.name}_packed", shape, dtype, Scope.SHARED)
        return Packed(buffer, columns, matrix.transposed)

    def fill_from(self, source: Region, axes: tuple[int, ...], through: DType, op: Node) -> Body:
        """Pack the two `axes` of `source`, rounding to `through` on the way."""
        _, depth, width = build.static_ints(self.buffer.shape)
        loops: Body = ()
        together = math.gcd(depth, _ROWS_TOGETHER)
        for run in panels(self.columns, width):
            panel, rows, row, j = map(build.var, ("panel", "rows", "k", "j"))
            k = row if self.transposed else build.call("add", build.call("mul", rows, together), row)
            number = build.call("add", panel, run.start // width)
            column = build.call("add", build.call("mul", number, width), j)
            load = BufferLoad(
                source.buffer, element_at(source, axes, (column, k) if self.transposed else (k, column))
            )
            value = build.cast(build.cast(load, through), self.buffer.dtype)
            store = BufferStore(self.buffer, (number, k, j), value, span=op.span)
            # Follow the source's rows, which are what comes from afar.
            if self.transposed:
                nest = {panel: run.count, j: run.size, row: depth}
            else:
                nest = {rows: depth // together, panel: run.count, row: together, j: run.size}
            loops += serial_nest(tuple(nest), [*map(build.index, nest.values())], (store,), op.span)
        return (Section(f"pack_{source.buffer.name}", loops, span=op.span),)


def compute_type(op: Gemm) -> DType:
    return accumulator_type(op.c.buffer.dtype)


def is_inside(region: Region, known: Analyzer) -> bool:
    last = tuple(
        build.call("add", start, build.call("sub", extent, 1))
        for start, extent in zip(region.starts, region.extents, strict=True)
    )
    return not any(unproved_bounds(region.buffer, corner, known) for corner in (region.starts, last))


def is_one_panel(region: Region, dtype: DType, cpu: CpuModel) -> bool:
    """Whether its rows are whole rows of its buffer, and no wider than a micro-kernel."""
    (columns,) = build.static_ints(region.extents[-1:])
    return region.buffer.shape[-1] == build.index(columns) and columns <= cpu.panel_lanes(dtype)


class Storage:
    """The tiles that are stored in another dtype (`widened`) or as panels (`packed`)."""

    def __init__(self, func: PrimFunc, cpu: CpuModel) -> None:
        self.widened: dict[Buffer, Buffer] = {}
        self.packed: dict[Buffer, Packed] = {}
        by_memory: defaultdict[Var, list[Access]] = defaultdict(list)
        for access in accesses(func):
            by_memory[access.buffer.data].append(access)
        for node in walk(func):
            if isinstance(node, Allocate) and node.buffer.scope in (Scope.SHARED, Scope.FRAGMENT):
                self._choose(node.buffer, by_memory[node.buffer.data], cpu)

    def _choose(self, tile: Buffer, uses: list[Access], cpu: CpuModel) -> None:
        gemms = [access.node for access in uses if isinstance(access.node, Gemm)]
        writers = [access.node for access in uses if not isinstance(access.node, Gemm)]
        only_feeds_gemms = all(
            access.buffer == tile
            and (not access.writes if isinstance(access.node, Gemm) else not access.reads)
            for access in uses
        )
        if not only_feeds_gemms or len({compute_type(gemm) for gemm in gemms}) != 1:
            return
        dtype, whole = compute_type(gemms[0]), build.whole(tile)
        if (
            len(whole.axes) == 2
            and whole.axes[0] == len(tile.shape) - 2
            and all(gemm.b == whole and gemm.a.buffer != tile for gemm in gemms)
            and len({gemm.transpose_b for gemm in gemms}) == 1
            and all(isinstance(writer, Copy | Fill) and writer.dst == whole for writer in writers)
        ):
            self.packed[tile] = Packed.like(Matrix(whole, gemms[0].transpose_b), dtype, cpu)
        elif dtype != tile.dtype and all(isinstance(writer, Copy | Fill | BufferStore) for writer in writers):
            self.widened[tile] = build.buffer(tile.name, tile.shape, dtype, tile.scope)

    def rewrite_writer(self, node: Node) -> Node | Body:
        """`node`, if it allocates or writes one of these tiles, for the tile's new form."""
        match node:
            case Allocate(tile) if tile in self.packed:
                return replace(node, buffer=self.packed[tile].buffer)
            case Allocate(tile) if tile in self.widened:
                return replace(node, buffer=self.widened[tile])
            case Copy(dst=Region(tile)) if tile in self.packed:
                binds, copy = bind_loaded_operands(node)
                return binds + self.packed[tile].fill_from(copy.src, copy.src.axes, tile.dtype, node)
            case Fill(Region(tile), value) if tile in self.packed:
                return Fill(
                    build.whole(self.packed[tile].buffer), build.cast(value, tile.dtype), span=node.span
                )
            case Copy(dst=Region(tile)) | Fill(Region(tile)) if tile in self.widened:
                return rewrite(as_loops(node), self.rewrite_writer)
            case BufferStore(tile, _, value) if tile in self.widened:
                return replace(
                    node, buffer=self.widened[tile], value=build.cast(value, self.widened[tile].dtype)
                )
        return node
