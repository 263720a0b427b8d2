"""The pass: find the homes of fragments, take operations apart, infer layouts, and write the code."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.tiles.code import for_each, located, only_if, section
from tilery.backends.gpu.tiles.folds import emit_fold
from tilery.backends.gpu.tiles.homes import find_homes
from tilery.backends.gpu.tiles.inference import infer_layouts
from tilery.backends.gpu.tiles.operations import Operations, Slot
from tilery.backends.gpu.tiles.places import Places
from tilery.backends.gpu.tiles.staging import emit_staged
from tilery.backends.gpu.tiles.unit import GemmOperands, MatrixUnit, Registers
from tilery.backends.gpu.tiles.work import Fold, Fragments, Loop, Product
from tilery.errors import CompileError
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    BufferStore,
    Node,
    PointerType,
    PrimFunc,
    Region,
    Scope,
    Stmt,
    Var,
    build,
)
from tilery.ir.nodes import CopyMode
from tilery.ir.traversal import map_children, substitute
from tilery.passes.scoped import analyzer_for
from tilery.passes.simplify import remove_unused


def lower_tiles(func: PrimFunc, model: GpuModel, matrix_unit: MatrixUnit | None = None) -> PrimFunc:
    """Leave the code of one thread, in sections between which it may need barriers.

    Before:  F = T.alloc_fragment((8, 64), T.float32); T.copy(A[0, 0], F)
    After:   F = T.alloc_local((4,), T.float32)
             with T.section("copy_A_to_F"): move(F[0], A[tx // 16, tx % 16 * 4], 16)
    """
    return _Lowering(func, model, matrix_unit).run()


class _Lowering:
    def __init__(self, func: PrimFunc, model: GpuModel, unit: MatrixUnit | None) -> None:
        self._func, self._unit = func, unit
        launch = launch_of(func)
        places = Places(launch, analyzer_for(func), model)
        homes = find_homes(launch.body, places, unit is not None)
        arrays = [param for param in func.params if isinstance(param, Buffer)]
        self._fragments = Fragments({each.data for n, each in enumerate(arrays) if n not in model.unaligned})
        self._operations = Operations(launch, places, homes, self._fragments, unit)
        body = substitute(launch.body, {data: _in_shared_memory(data) for data in homes.shared})
        self._body = places.rewrite(body, self._operations.visit)
        infer_layouts(self._operations.works, self._fragments)

    def run(self) -> PrimFunc:
        launch = launch_of(self._func)
        body = located(self._operations.census.setup(), launch.span) + map_children(self._body, self._fill_in)
        return remove_unused(with_launch(self._func, replace(launch, body=body)))

    def _fill_in(self, node: Node) -> Any:
        match node:
            case Allocate(buffer) if buffer.scope is Scope.FRAGMENT:
                is_used = buffer in self._fragments.layouts
                return replace(node, buffer=self._fragments.registers(buffer).buffer) if is_used else ()
            case Slot(number):
                match work := self._operations.works[number]:
                    case Loop():
                        return located(self._loop(work), node.span)
                    case Product():
                        return located(self._product(work), node.span)
                    case Fold():
                        return located(emit_fold(work, self._fragments), node.span)
        return map_children(node, self._fill_in) if isinstance(node, Stmt) else node

    def _operand(self, region: Region) -> Region | Registers | None:
        if region.buffer.scope is not Scope.FRAGMENT:
            return region
        is_whole = self._operations.whole_fragment(region) and region.buffer in self._fragments.layouts
        return self._fragments.registers(region.buffer) if is_whole else None

    def _loop(self, loop: Loop) -> Body:
        op, site = loop.copy, loop.place.site
        if op is None:
            return emit_staged(loop, self._fragments)
        is_special = op.mode is CopyMode.BULK or bool(op.multicast) or op.dst_block is not None
        src, dst = self._operand(op.src), self._operand(op.dst)
        if self._unit and src and dst and (is_special or not loop.team):
            code = self._unit.lower_copy(
                op, src, dst, site._replace(thread=loop.team.rank) if loop.team else site
            )
            if code is not None:
                return section(loop.name, code)
        if is_special:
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


def _in_shared_memory(data: Var) -> Var:
    assert isinstance(data.type, PointerType)
    return Var(data.name, PointerType(data.type.element, Scope.SHARED), span=data.span)
