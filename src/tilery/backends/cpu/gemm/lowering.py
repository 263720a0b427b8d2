"""Each `Gemm` as loops over register tiles, around micro-kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tilery.arith import Analyzer
from tilery.backends.cpu import vectors
from tilery.backends.cpu.gemm.blocking import Run, panel_width, panels, row_runs, vector_widths
from tilery.backends.cpu.gemm.liveness import Limits, Liveness, nonzero_depth
from tilery.backends.cpu.gemm.operands import Matrix, Packed, Storage, compute_type
from tilery.backends.cpu.gemm.prefetch import prefetch_share, upcoming_regions
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Copy,
    Expr,
    For,
    Gemm,
    If,
    Node,
    PrimFunc,
    Region,
    Scope,
    Section,
    Stmt,
    build,
)
from tilery.ir.traversal import walk
from tilery.passes.guard_accesses import unproved_bounds
from tilery.passes.remarks import remark
from tilery.passes.scoped import ScopedRewriter, inside
from tilery.passes.tile_loops import bind_loaded_operands
from tilery.targets.cpu import CpuModel

_ZERO = build.index(0)
# With this few rows, B is read too seldom to repay packing.
_FEWEST_ROWS_TO_PACK = 16

# Gives the buffer and indices of B's element at a panel number, a depth and a column of that panel.
PanelElement = Callable[[Expr, Expr, int], tuple[Buffer, tuple[Expr, ...]]]


def lower_gemms(func: PrimFunc, cpu: CpuModel) -> PrimFunc:
    """Replace each `Gemm`, and store the tiles that only it reads as it wants them."""
    if not any(isinstance(node, Gemm) for node in walk(func)):
        return func
    return _Lowering(Storage(func, cpu), Liveness(func), cpu).run(func)


class _Lowering(ScopedRewriter):
    def __init__(self, storage: Storage, liveness: Liveness, cpu: CpuModel) -> None:
        self._storage = storage
        self._liveness = liveness
        self._cpu = cpu

    def visit(self, node: Node, known: Analyzer) -> Any:
        if isinstance(node, Gemm):
            return self._gemm(node, (), (), known)
        if isinstance(node, For):
            upcoming, known = upcoming_regions(node), inside(node, known)
            parts = (
                self._gemm(inner, node.body[:position], upcoming[position], known)
                if isinstance(inner, Gemm)
                else self.body((inner,), known)
                for position, inner in enumerate(node.body)
            )
            return replace(node, body=tuple(statement for part in parts for statement in part))
        return self._storage.rewrite_writer(self.descend(node, known)) if isinstance(node, Stmt) else node

    def _gemm(self, op: Gemm, earlier: Body, upcoming: Sequence[Region], known: Analyzer) -> Body:
        nonzero = nonzero_depth(op, earlier)
        binds, op = bind_loaded_operands(op)
        before, after = list(binds), []
        dtype = compute_type(op)
        rows, columns = Matrix(op.c).shape
        if not rows or not columns:
            return ()

        def usable(region: Region) -> Region | None:
            region = replace(region, buffer=self._storage.widened.get(region.buffer, region.buffer))
            last = tuple(
                build.call("add", start, build.call("sub", extent, 1))
                for start, extent in zip(region.starts, region.extents, strict=True)
            )
            is_inside = not any(
                unproved_bounds(region.buffer, corner, known) for corner in (region.starts, last)
            )
            return (
                region
                if is_inside and region.buffer.dtype == dtype and region.buffer.strides is None
                else None
            )

        def staged(region: Region, loads: bool = True) -> Region:
            region = replace(region, buffer=self._storage.widened.get(region.buffer, region.buffer))
            tile = build.buffer(f"{region.buffer.name}_{dtype}", region.extents[-2:], dtype, Scope.SHARED)
            remark(f"T.gemm copies {region.buffer.name} to a {dtype} tile at each call", op.span)
            before.extend(
                [Allocate(tile, span=op.span)] + [Copy(region, build.whole(tile), span=op.span)] * loads
            )
            return build.whole(tile)

        a = op.a.buffer.data is not op.c.buffer.data and usable(op.a)
        a_matrix = Matrix(a or staged(op.a), op.transpose_a)
        b_direct = None
        if rows < _FEWEST_ROWS_TO_PACK and not op.transpose_b and op.b.buffer.data is not op.c.buffer.data:
            b_direct = usable(op.b)
        b_element = self._panels_of_b(op, b_direct, before)
        c = usable(op.c)
        if c is None:
            c = staged(op.c, loads=op.clear != build.TRUE)
            after.append(Copy(c, op.c, span=op.span))
        depth: Expr = build.index(a_matrix.shape[1])
        if nonzero is not None:
            depth = build.call("min", nonzero, depth)
        product = _Product(a_matrix, b_element, Matrix(c), depth, op.clear, self._cpu)
        live = self._liveness.limits(op.c.buffer) if op.c == build.whole(op.c.buffer) else (None, None)
        section = Section(f"gemm_{op.c.buffer.name}", product.loops(live, upcoming), span=op.span)
        return (*before, section, *after)

    def _panels_of_b(self, op: Gemm, direct: Region | None, before: list[Stmt]) -> PanelElement:
        packed = self._storage.packed.get(op.b.buffer)
        if packed is None and direct is not None:
            matrix = Matrix(direct)
            width = panel_width(matrix.shape[1], compute_type(op), self._cpu)
            return lambda panel, k, j: (
                matrix.region.buffer,
                matrix.at(k, build.call("add", build.call("mul", panel, width), j)),
            )
        if packed is None:
            source = replace(op.b, buffer=self._storage.widened.get(op.b.buffer, op.b.buffer))
            packed = Packed.like(Matrix(source, op.transpose_b), compute_type(op), self._cpu)
            remark(f"T.gemm packs {op.b.buffer.name} at each call, since no whole T.copy can do so", op.span)
            axes = (len(source.starts) - 2, len(source.starts) - 1)
            before += [
                Allocate(packed.buffer, span=op.span),
                *packed.fill_from(source, axes, source.buffer.dtype, op),
            ]
        buffer = packed.buffer
        return lambda panel, k, j: (buffer, (panel, k, build.index(j)))


class _Product:
    """`c += a @ b` for operands that all have the dtype of the sums."""

    def __init__(
        self, a: Matrix, b: PanelElement, c: Matrix, depth: Expr, clear: Expr, cpu: CpuModel
    ) -> None:
        self._depth = depth
        self._a, self._b, self._c, self._clear, self._cpu = a, b, c, clear, cpu
        self._dtype = c.region.buffer.dtype
        self._width = panel_width(c.shape[1], self._dtype, cpu)

    def loops(self, live: Limits, upcoming: Sequence[Region]) -> Body:
        """A panel of B stays in the first-level cache while all rows of A pass by."""
        rows, columns = self._c.shape
        plan = [
            (run, row_runs(rows, len(vector_widths(run.size, self._dtype, self._cpu)), self._cpu))
            for run in panels(columns, self._width)
        ]
        steps = sum(run.count * each.count for run, heights in plan for each in heights)
        body: list[Stmt] = []
        taken = 0
        for run, heights in plan:
            panel = build.var("panel")
            first, per_panel = run.start // self._width, sum(each.count for each in heights)
            row_loops: list[Stmt] = []
            for height, earlier in zip(
                heights, accumulate([0, *(each.count for each in heights)]), strict=False
            ):
                tile = build.var("tile")
                step = _affine(taken + earlier - first * per_panel, (panel, per_panel), (tile, 1))
                fetches = (part for region in upcoming for part in prefetch_share(region, step, steps))
                kernel = self._micro_kernel(
                    _affine(height.start, (tile, height.size)), height.size, panel, run
                )
                row_loops.append(For(tile, _ZERO, _needed(height, live[0]), (*fetches, kernel)))
            body.append(
                For(
                    panel,
                    build.index(first),
                    build.call("add", _needed(run, live[1]), first),
                    tuple(row_loops),
                )
            )
            taken += run.count * per_panel
        return tuple(body)

    def _micro_kernel(self, top: Expr, height: int, panel: Expr, run: Run) -> Stmt:
        widths = vector_widths(run.size, self._dtype, self._cpu)
        starts = [0, *accumulate(widths)]
        sums = {
            (i, j): build.buffer(f"c{i}_{j}", (), self._dtype.with_lanes(lanes), Scope.VAR)
            for i in range(height)
            for j, lanes in enumerate(widths)
        }
        k = build.var("k")
        b_row = [
            Bind(
                build.var(f"b{j}", self._dtype.with_lanes(lanes)),
                vectors.load(*self._b(panel, k, starts[j]), lanes),
            )
            for j, lanes in enumerate(widths)
        ]
        step: list[Stmt] = [*b_row]
        for i in range(height):
            a = build.var(f"a{i}", self._dtype)
            step.append(Bind(a, BufferLoad(self._a.region.buffer, self._a.at(build.call("add", top, i), k))))
            for j, b in enumerate(b_row):
                product = build.call("mul", vectors.broadcast(a, widths[j]), b.var)
                step.append(
                    BufferStore(sums[i, j], (), build.call("add", BufferLoad(sums[i, j], ()), product))
                )

        # C is added at the end, so that its loads overlap with the next tile's products.
        def finish(adds: bool) -> Body:
            stores: list[Stmt] = []
            for (i, j), total in sums.items():
                indices = self._c.at(build.call("add", top, i), _affine(starts[j], (panel, self._width)))
                value: Expr = BufferLoad(total, ())
                if adds:
                    value = build.call("add", vectors.load(self._c.region.buffer, indices, widths[j]), value)
                stores.append(vectors.store(self._c.region.buffer, indices, value))
            return tuple(stores)

        zeros = (
            part for total in sums.values() for part in vectors.variable(total, build.const(0, total.dtype))
        )
        body = (*zeros, For(k, _ZERO, self._depth, tuple(step)), If(self._clear, finish(False), finish(True)))
        return Section(f"micro_kernel_{height}x{run.size}", body)


def _needed(run: Run, live: Expr | None) -> Expr:
    """How many tiles of `run` hold any of the first `live` elements."""
    if live is None:
        return build.index(run.count)
    tiles = build.call("floordiv", build.call("add", live, run.size - 1 - run.start), run.size)
    return build.call("min", tiles, run.count)


def _affine(constant: int, *terms: tuple[Expr, int]) -> Expr:
    total: Expr = build.index(constant)
    for term, factor in terms:
        total = build.call("add", total, build.call("mul", term, factor))
    return total
