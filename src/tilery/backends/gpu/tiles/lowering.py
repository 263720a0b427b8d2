"""The pass: find the homes of fragments, take operations apart, infer layouts, and write the code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.tiles.agenda import Agenda, Slot
from tilery.backends.gpu.tiles.code import for_each, located, only_if, section
from tilery.backends.gpu.tiles.folds import emit_fold
from tilery.backends.gpu.tiles.homes import Placement, find_homes, needs_instruction
from tilery.backends.gpu.tiles.inference import infer_layouts
from tilery.backends.gpu.tiles.operations import Operations
from tilery.backends.gpu.tiles.places import Places
from tilery.backends.gpu.tiles.staging import emit_staged
from tilery.backends.gpu.tiles.unit import GemmOperands, MatrixUnit, Registers
from tilery.backends.gpu.tiles.vectors import widen_vectorized_loops
from tilery.backends.gpu.tiles.work import Fold, Fragments, Loop, Memory, Product
from tilery.errors import CompileError
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    BufferStore,
    Node,
    PrimFunc,
    Region,
    Scope,
    Stmt,
    build,
)
from tilery.ir.effects import memory_written
from tilery.ir.storage import in_shared_memory
from tilery.ir.traversal import map_children, substitute
from tilery.passes.scoped import analyzer_for
from tilery.passes.simplify import remove_unused

_placements: ContextVar[list[Placement] | None] = ContextVar("placements", default=None)


def lower_tiles(func: PrimFunc, model: GpuModel, matrix_unit: MatrixUnit | None = None) -> PrimFunc:
    """Leave the code of one thread, in sections between which it may need barriers.

    Before:  F = T.alloc_fragment((8, 64), T.float32); T.copy(A[0, 0], F)
    After:   F = T.alloc_local((4,), T.float32)
             with T.section("copy_A_to_F"): move(F[0], A[tx // 16, tx % 16 * 4], 16)
    """
    launch = launch_of(func)
    places = Places(launch, analyzer_for(func), model)
    homes = find_homes(launch.body, places, matrix_unit is not None)
    body = substitute(launch.body, {data: in_shared_memory(data) for data in homes.shared})

    arrays = [param.data for param in func.params if isinstance(param, Buffer)]
    aligned = {data for position, data in enumerate(arrays) if position not in model.unaligned}
    fragments = Fragments(Memory(aligned, read_only=set(arrays) - memory_written(launch)))
    agenda = Agenda(places.start, fragments)
    body = places.rewrite(body, Operations(agenda, places, homes, matrix_unit).visit)
    infer_layouts(agenda.works, fragments)
    if (placements := _placements.get()) is not None:
        placements += homes.placements(fragments.layouts)

    body = located(agenda.census.setup(), launch.span) + map_children(
        body, _Writer(agenda, matrix_unit).visit
    )
    func = with_launch(func, replace(launch, body=body))
    return remove_unused(widen_vectorized_loops(func, model.vector_bytes, fragments.memory))


@contextmanager
def collect_placements() -> Iterator[list[Placement]]:
    """Where each fragment goes, in the launches that are lowered meanwhile."""
    found: list[Placement] = []
    token = _placements.set(found)
    try:
        yield found
    finally:
        _placements.reset(token)


class _Writer:
    def __init__(self, agenda: Agenda, unit: MatrixUnit | None) -> None:
        self._agenda, self._fragments, self._unit = agenda, agenda.fragments, unit

    def visit(self, node: Node) -> Any:
        match node:
            case Allocate(buffer) if buffer.scope is Scope.FRAGMENT:
                is_used = buffer in self._fragments.layouts
                return replace(node, buffer=self._fragments.registers(buffer).buffer) if is_used else ()
            case Slot(number):
                match work := self._agenda.works[number]:
                    case Loop():
                        return located(self._loop(work), node.span)
                    case Product():
                        return located(self._product(work), node.span)
                    case Fold():
                        return located(emit_fold(work, self._fragments), node.span)
        return map_children(node, self.visit) if isinstance(node, Stmt) else node

    def _operand(self, region: Region) -> Region | Registers | None:
        if region.buffer.scope is not Scope.FRAGMENT:
            return region
        is_whole = self._agenda.whole_fragment(region) and region.buffer in self._fragments.layouts
        return self._fragments.registers(region.buffer) if is_whole else None

    def _loop(self, loop: Loop) -> Body:
        op, site = loop.copy, loop.place.site
        if op is None:
            return emit_staged(loop, self._fragments)
        src, dst = self._operand(op.src), self._operand(op.dst)
        if self._unit and src and dst and (needs_instruction(op) or not loop.team):
            site = site._replace(thread=loop.team.rank) if loop.team else site
            if (code := self._unit.lower_copy(op, src, dst, site)) is not None:
                return section(loop.name, code)
        if needs_instruction(op):
            raise CompileError(
                f"{site.model.name} cannot make this bulk or cluster copy of {op.src.buffer.name}",
                hint="use T.copy",
                span=op.span,
            )
        return emit_staged(loop, self._fragments)

    def _product(self, product: Product) -> Body:
        op, plan = product.op, product.plan
        a = self._fragments.registers(op.a.buffer) if op.a.buffer.scope is Scope.FRAGMENT else op.a
        c = self._fragments.registers(op.c.buffer)
        clearing: Body = ()
        if not plan.clears and op.clear != build.FALSE:
            zero = build.const(0, c.buffer.dtype)
            zeros = for_each("r", c.layout.register_count, lambda r: (BufferStore(c.buffer, (r,), zero),))
            clearing = only_if([op.clear], zeros)
        operands = GemmOperands(a, op.b, c, op.clear if plan.clears else build.FALSE, product.must_finish)
        return section(product.name, clearing + plan.emit(operands))
