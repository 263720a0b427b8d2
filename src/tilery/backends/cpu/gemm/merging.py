"""Re-tiles a product for the CPU's caches, whatever tile it was written with."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import Any

from tilery.arith import Analyzer
from tilery.backends.cpu.gemm.blocking import panel_width, tallest_tile, vector_widths
from tilery.backends.cpu.gemm.product_loop import ProductLoop, as_product_loop
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    Copy,
    Expr,
    For,
    Gemm,
    If,
    Launch,
    Node,
    PrimFunc,
    Region,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import accesses
from tilery.ir.traversal import rewrite, substitute, walk
from tilery.passes.scoped import ScopedRewriter, analyzer_for
from tilery.passes.simplify import simplify
from tilery.schedules.cpu_gemm_sizes import deepest_step, fewest_cuts, merged_tile
from tilery.schedules.tiling import ceildiv, index, scaled
from tilery.settings import usable_cores
from tilery.targets.cpu import CpuModel

_ZERO = build.index(0)


def merge_products(func: PrimFunc, cpu: CpuModel) -> PrimFunc:
    """Merge neighbouring blocks and steps. B is packed once for all their rows, which pass it in strips.

    Before:  with T.Kernel(n, m) as (bx, by):
                 for k: T.copy(A[by, k], a); T.copy(B[k, bx], b); T.gemm(a, b, acc)
                 (the rest)
    After:   with T.Kernel(n / 2, m / 4):
                 for k in (an eighth as many):
                     T.copy(B[...], b)
                     for strip:
                         T.copy(A[...], a); T.gemm(a, b, sums[strip])
                         if k is the last: for each (bx, by) that this completes: (the rest)
    """
    if not any(isinstance(node, Gemm) for node in walk(func)):
        return func
    return _Merger(func, cpu).run(func)


class _Merger(ScopedRewriter):
    def __init__(self, func: PrimFunc, cpu: CpuModel) -> None:
        self._func, self._cpu = func, cpu

    def visit(self, node: Node, known: Analyzer) -> Any:
        if not isinstance(node, Launch):
            return self.descend(node, known) if isinstance(node, Stmt) else node
        if sum(isinstance(each, Gemm) for each in walk(node)) != 1:
            return node
        alone = simplify(replace(self._func, body=(node,)))
        match alone.body:
            case (Launch() as launch,) if product := as_product_loop(alone, analyzer_for(alone)):
                return _merged(launch, product, self._cpu)
        return node


class _Group:
    """Neighbours along a grid axis, of `size` elements each: `most` of them, or a run-time `length`."""

    def __init__(self, block: Var, blocks: Expr, size: int, most: int, length: Expr | None = None) -> None:
        self.block, self.size, self.most = block, size, most
        length = length or index(most)
        self.groups = Analyzer().simplify(ceildiv(blocks, length))
        self.number = build.var(f"{block.name}_group")
        self.first = _ZERO if self.groups == index(1) else scaled(self.number, length)
        self.count = build.call("min", build.call("sub", blocks, self.first), length)


def _merged(launch: Launch, product: ProductLoop, cpu: CpuModel) -> Launch:
    rows, columns = _groups(launch, product)
    merged = {group.block: group for group in (rows, columns)}
    axes = [
        (merged[var].number, merged[var].groups) if var in merged else (var, extent)
        for var, extent in zip(launch.block_vars, launch.grid, strict=True)
    ]
    block_vars, grid = zip(*axes, strict=True)
    return replace(launch, block_vars=block_vars, grid=grid, body=_group_body(product, rows, columns, cpu))


def _groups(launch: Launch, product: ProductLoop) -> tuple[_Group, _Group]:
    grid = dict(zip(launch.block_vars, launch.grid, strict=True))
    blocks = product.row_block or build.var("by"), product.column_block or build.var("bx")
    counts = [grid.pop(var, index(1)) for var in blocks]
    height, width = build.static_ints(product.gemm.c.extents)
    m, n = (
        None if (count := build.as_int(each)) is None else max(count, 1) * size
        for each, size in zip(counts, (height, width), strict=True)
    )
    batch = math.prod(max(build.as_int(extent) or 1, 1) for extent in grid.values())
    tile = merged_tile(m, n, batch, height, width)
    columns = _Group(blocks[1], counts[1], width, -(-tile[1] // width))
    most, length = -(-tile[0] // height), None
    if m is None and most > 1:  # A call with few rows takes fewer together, rather than leave cores idle.
        across, cores = reduce(scaled, grid.values(), columns.groups), usable_cores()
        if (count := build.as_int(across)) is None:
            length = ceildiv(scaled(counts[0], across), cores)
        elif (cuts := fewest_cuts(max(count, 1), cores)) > 1:
            length = ceildiv(counts[0], cuts)
    length = length and build.call("max", build.call("min", length, most), 1)
    return _Group(blocks[0], counts[0], height, most, length), columns


def _steps_together(product: ProductLoop, cpu: CpuModel) -> int:
    depth, width = (build.static_ints(region.extents)[1] for region in (product.gemm.a, product.gemm.c))
    steps = build.as_int(product.steps)
    most = max(deepest_step(steps and steps * depth, width, product.gemm.c.buffer.dtype, cpu) // depth, 1)
    if not product.is_contiguous:
        return 1
    if steps is None or steps < 1:
        return most
    if product.ends_in_padding:
        return -(-steps // -(-steps // most))
    return max(count for count in range(1, most + 1) if steps % count == 0)


def _group_body(product: ProductLoop, rows: _Group, columns: _Group, cpu: CpuModel) -> Body:
    gemm, together = product.gemm, _steps_together(product, cpu)
    acc, span = gemm.c.buffer, gemm.span
    width, depth = columns.most * columns.size, together * build.static_ints(gemm.a.extents)[1]
    height = tallest_tile(len(vector_widths(panel_width(width, acc.dtype, cpu), acc.dtype, cpu)), cpu)
    height = min(height, rows.most * rows.size)
    step, strip, down, across = map(build.var, (product.step.name, "strip", "down", "across"))
    top = scaled(strip, height)
    steps = build.call("max", ceildiv(product.steps, together), 1)
    corner = {rows.block: rows.first, columns.block: columns.first, product.step: scaled(step, together)}

    copy_a = _resized(substitute(product.copy_a, corner), (height, depth), top)
    # Only a copy packs B, so one follows whatever else fills it.
    source = substitute(product.copy_b or Copy(gemm.b, gemm.b, span=span), corner)
    copy_b = _resized(source, (width, depth) if gemm.transpose_b else (depth, width))
    compute_b = () if product.copy_b else substitute(product.fill_b, corner)
    strips = -(-rows.most * rows.size // height)
    sums = build.buffer(acc.name, (strips * height, width), acc.dtype, acc.scope)
    c = Region(sums, (top, _ZERO), (index(height), index(width)))
    multiply = replace(gemm, a=copy_a.dst, b=copy_b.dst, c=c, clear=build.call("eq", step, 0))

    part = Region(sums, (scaled(down, rows.size), scaled(across, columns.size)), gemm.c.extents)
    rest = substitute(
        _rest_of_block(product, part),
        {
            rows.block: build.call("add", rows.first, down),
            columns.block: build.call("add", columns.first, across),
        },
    )
    done, done_now = (
        build.call("floordiv", each, rows.size) for each in (top, scaled(strip, height, height))
    )
    finish = For(
        down, done, build.call("min", done_now, rows.count), (For(across, _ZERO, columns.count, rest),)
    )
    is_last = build.call("eq", step, build.call("sub", steps, 1))
    pass_rows = For(
        strip, _ZERO, build.call("min", ceildiv(scaled(rows.count, rows.size), height), strips),
        (copy_a, multiply, If(is_last, (finish,), span=span)), span=span,
    )  # fmt: skip
    tiles = copy_a.dst.buffer, *[gemm.b.buffer] * bool(compute_b), copy_b.dst.buffer, sums
    return (
        *(Allocate(tile, span=span) for tile in tiles),
        For(step, _ZERO, steps, (*compute_b, copy_b, pass_rows), span=span),
    )


def _rest_of_block(product: ProductLoop, sums: Region) -> Body:
    """All that a block does besides its product, which is in `sums`."""
    gemm = product.gemm
    uses = [each.node for each in accesses(product.after) if each.buffer == gemm.c.buffer]
    gone = [gemm.a.buffer, gemm.b.buffer]
    if len(uses) == 1 and isinstance(copy := uses[0], Copy) and copy.src == gemm.c:
        gone.append(gemm.c.buffer)
        after = rewrite(product.after, lambda node: replace(copy, src=sums) if node == copy else node)
    else:
        after = (Copy(sums, gemm.c, span=gemm.span), *product.after)
    kept = (node for node in product.before if not (isinstance(node, Allocate) and node.buffer in gone))
    return (*kept, *after)


def _resized(copy: Copy, shape: tuple[int, int], first_row: Expr = _ZERO) -> Copy:
    """The copy of a box of `shape` to a new tile."""
    old: Buffer = copy.dst.buffer
    starts, extents = list(copy.src.starts), list(copy.src.extents)
    for axis, size, offset in zip(copy.src.axes, shape, (first_row, _ZERO), strict=True):
        starts[axis], extents[axis] = build.call("add", starts[axis], offset), index(size)
    source = replace(copy.src, starts=tuple(starts), extents=tuple(extents))
    return replace(copy, src=source, dst=build.whole(build.buffer(old.name, shape, old.dtype, old.scope)))
