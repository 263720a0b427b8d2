"""Gives each `Gemm` operands that its micro-kernels can read, and tells them what to skip and to fetch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilery.arith import Analyzer
from tilery.backends.cpu.gemm.blocking import panel_width
from tilery.backends.cpu.gemm.in_place import read_panels_in_place
from tilery.backends.cpu.gemm.liveness import Liveness, nonzero_depth
from tilery.backends.cpu.gemm.micro_kernels import PanelElement, Product
from tilery.backends.cpu.gemm.operands import Matrix, Packed, Storage, compute_type, is_inside, is_one_panel
from tilery.backends.cpu.gemm.prefetch import (
    Upcoming,
    upcoming_regions,
    upcoming_results,
)
from tilery.ir import (
    Allocate,
    Body,
    Copy,
    Expr,
    For,
    Gemm,
    Node,
    PrimFunc,
    Region,
    Scope,
    Section,
    Stmt,
    build,
)
from tilery.ir.traversal import walk
from tilery.passes.remarks import remark
from tilery.passes.scoped import ScopedRewriter, inside
from tilery.passes.tile_loops import bind_loaded_operands
from tilery.targets.cpu import CpuModel

# With this few rows, B is read too seldom to repay packing.
_FEWEST_ROWS_TO_PACK = 16


def lower_gemms(func: PrimFunc, cpu: CpuModel) -> PrimFunc:
    """Replace each `Gemm`, and store the tiles that only it reads as it wants them."""
    if not any(isinstance(node, Gemm) for node in walk(func)):
        return func
    func = read_panels_in_place(func, cpu)
    return _Lowering(Storage(func, cpu), Liveness(func), cpu).run(func)


class _Lowering(ScopedRewriter):
    def __init__(self, storage: Storage, liveness: Liveness, cpu: CpuModel) -> None:
        self._storage = storage
        self._liveness = liveness
        self._cpu = cpu

    def visit(self, node: Node, known: Analyzer) -> Any:
        if isinstance(node, Gemm):
            return self._gemm(node, (), (), (), known)
        if isinstance(node, For):
            return self._loop(node, (), (), (), known)
        return self._storage.rewrite_writer(self.descend(node, known)) if isinstance(node, Stmt) else node

    def _loop(
        self, loop: For, around: tuple[For, ...], earlier: Body, later: Sequence[Upcoming], known: Analyzer
    ) -> For:
        upcoming, known = upcoming_regions(loop, later), inside(loop, known)
        body: list[Stmt] = []
        for position, node in enumerate(loop.body):
            if position not in upcoming:
                body += self.body((node,), known)
                continue
            # The loop stands for its own earlier iterations.
            preceding = (*earlier, loop, *loop.body[:position])
            if isinstance(node, For):
                body.append(self._loop(node, (*around, loop), preceding, upcoming[position], known))
            elif isinstance(node, Gemm):
                body += self._gemm(node, (*around, loop), preceding, upcoming[position], known)
        return replace(loop, body=tuple(body))

    def _gemm(
        self, op: Gemm, around: tuple[For, ...], earlier: Body, upcoming: Sequence[Upcoming], known: Analyzer
    ) -> Body:
        upcoming = [*upcoming, *upcoming_results(self._liveness.destinations(op.c), op.c, around)]
        nonzero = nonzero_depth(op, earlier)
        binds, op = bind_loaded_operands(op)
        before, after = list(binds), []
        dtype = compute_type(op)
        rows, columns = Matrix(op.c).shape
        if not rows or not columns:
            return ()

        def usable(region: Region) -> Region | None:
            region = replace(region, buffer=self._storage.widened.get(region.buffer, region.buffer))
            is_plain = region.buffer.dtype == dtype and region.buffer.strides is None
            return region if is_plain and is_inside(region, known) else None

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
        needs_no_packing = rows < _FEWEST_ROWS_TO_PACK or is_one_panel(op.b, dtype, self._cpu)
        if needs_no_packing and not op.transpose_b and op.b.buffer.data is not op.c.buffer.data:
            b_direct = usable(op.b)
        b_element = self._panels_of_b(op, b_direct, before)
        c = usable(op.c)
        if c is None:
            c = staged(op.c, loads=op.clear != build.TRUE)
            after.append(Copy(c, op.c, span=op.span))
        depth: Expr = build.index(a_matrix.shape[1])
        if nonzero is not None:
            depth = build.call("min", nonzero, depth)
        product = Product(a_matrix, b_element, Matrix(c), depth, op.clear, upcoming, self._cpu)
        live = self._liveness.limits(op.c)
        section = Section(f"gemm_{op.c.buffer.name}", product.loops(live), span=op.span)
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
