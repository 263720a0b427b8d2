"""Tile operations as plain loops: the fallback that is right for any operands and any threads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.backends.gpu.tiles.code import counters, located
from tilery.dtypes import int64
from tilery.ir import (
    Allocate,
    Body,
    BufferLoad,
    BufferStore,
    Copy,
    Expr,
    Gemm,
    Node,
    Parallel,
    Region,
    Scope,
    TileOp,
    build,
)
from tilery.ir.traversal import rewrite
from tilery.passes.tile_loops import (
    accumulator_type,
    as_loops,
    bind_loaded_operands,
    element_at,
    serial_nest,
    staging_region,
)


def as_parallel_loops(op: TileOp, staging: Scope) -> Body:
    """One iteration for each element or line of the result. Overlapping operands go to `staging` first."""
    if not isinstance(op, Gemm):
        return as_loops(op, staging)
    body, op = bind_loaded_operands(op)
    operands = []
    for operand in (op.a, op.b):
        overlaps = operand.buffer.data is op.c.buffer.data
        operands.append(staging_region(operand, staging) if overlaps else operand)
        if overlaps:
            body += (Allocate(operands[-1].buffer), *as_loops(Copy(operand, operands[-1], span=op.span)))
    return (*body, _dot_products(replace(op, a=operands[0], b=operands[1])))


def as_serial_loops(op: TileOp) -> Body:
    """`op` as one thread runs it alone."""

    def rule(node: Node) -> Any:
        if isinstance(node, Parallel):
            return serial_nest(node.vars, node.extents, node.body, node.span)
        return node

    return located(rewrite(as_parallel_loops(op, Scope.LOCAL), rule), op.span)


def depth_of(op: Gemm) -> int:
    return build.static_ints(op.a.extents[-2:])[not op.transpose_a]


def matrix_element(region: Region, transpose: bool, row: Expr, column: Expr) -> BufferLoad:
    last = len(region.starts) - 1
    region = replace(region, starts=tuple(build.cast(start, int64) for start in region.starts))
    axes = (last, last - 1) if transpose else (last - 1, last)
    return BufferLoad(region.buffer, element_at(region, axes, (row, column)))


def _dot_products(op: Gemm) -> Parallel:
    i, j, k = counters(3)
    dtype = accumulator_type(op.c.buffer.dtype)
    total = build.buffer("total", (), dtype, Scope.VAR)
    so_far, c = BufferLoad(total, ()), matrix_element(op.c, False, i, j)
    a, b = matrix_element(op.a, op.transpose_a, i, k), matrix_element(op.b, op.transpose_b, k, j)
    added = build.call("add", so_far, build.call("mul", build.cast(a, dtype), build.cast(b, dtype)))
    body = (
        Allocate(total),
        BufferStore(total, (), build.select(op.clear, build.const(0, dtype), build.cast(c, dtype))),
        *serial_nest([k], [build.index(depth_of(op))], (BufferStore(total, (), added),), None),
        BufferStore(c.buffer, c.indices, build.cast(so_far, c.dtype)),
    )
    extents = tuple(build.cast(extent, int64) for extent in op.c.extents[-2:])
    return Parallel((i, j), extents, body, span=op.span)
