"""Take each tile operation apart into loops, products and folds.

Whatever is irregular about a product or a fold (a slice, an operand in memory, a conversion) becomes a
copy to or from a fragment of its own. Where layouts agree, such a copy is from register to register.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import groupby

from tilery.backends.gpu.tiles.agenda import Agenda, upper_bounds
from tilery.backends.gpu.tiles.code import counters, located, only_if
from tilery.backends.gpu.tiles.homes import Homes, needs_instruction, operand_budget, runs_per_thread
from tilery.backends.gpu.tiles.multiply_add import MultiplyAdds
from tilery.backends.gpu.tiles.places import Place, Places
from tilery.backends.gpu.tiles.serial import as_parallel_loops, as_serial_loops, depth_of
from tilery.backends.gpu.tiles.unit import GemmPlan, MatrixUnit
from tilery.backends.gpu.tiles.work import Fold, Loop, Product, Team
from tilery.dtypes import DType
from tilery.ir import (
    AddressOf,
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Copy,
    DeclBuffer,
    Expr,
    Fill,
    Gemm,
    Node,
    Parallel,
    Print,
    Reduce,
    Region,
    Scan,
    Scope,
    Stmt,
    TileOp,
    build,
)
from tilery.ir.effects import accesses, own_accesses
from tilery.ir.intrinsics import identity
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import children, rewrite
from tilery.layout.threads import ThreadLayout
from tilery.passes.tile_loops import (
    accumulator_type,
    bind_loaded_operands,
    combine,
    element_at,
    fold_input,
    name_of,
)

_ALONE = Team(build.index(0), build.index(1))
_MOST_PIECES = 16


class Operations:
    def __init__(self, agenda: Agenda, places: Places, homes: Homes, unit: MatrixUnit | None) -> None:
        self._agenda, self._places, self._homes, self._unit = agenda, places, homes, unit
        self._layouts = agenda.fragments.layouts
        self._multiply_adds = MultiplyAdds(agenda.fragments)

    def visit(self, node: Stmt, place: Place) -> Body:
        return located(self._statement(node, place), node.span)

    def _statement(self, node: Stmt, place: Place) -> Body:
        match node:
            case Allocate(buffer):
                self._agenda.declare(buffer)
            case Bind(data, Call("reinterpret", (Call("map_shared_rank", (AddressOf(tile, at), _)),))):
                aligned = self._agenda.fragments.memory.aligned
                if tile.data in aligned and at == build.whole(tile).starts:
                    aligned.add(data)
            case DeclBuffer(buffer) if buffer.scope is Scope.FRAGMENT:
                return ()
            case Parallel():
                written = (each.buffer for each in accesses(node) if each.writes)
                name = next((buffer.name for buffer in written if not is_per_thread(buffer)), "values")
                return self._agenda.share_out(f"compute_{name}", node, place)
            case Print() if not place.variance.varies(node):
                return self._agenda.once("print", (node,), place)
            case BufferStore(buffer) if buffer.scope is Scope.FRAGMENT:
                return self._agenda.once(f"set_{buffer.name}", (node,), place)
        fetches, node = self._fetch_elements(node, place)
        return fetches + (self._operation(node, place) if isinstance(node, TileOp) else (node,))

    def _fetch_elements(self, node: Stmt, place: Place) -> tuple[Body, Stmt]:
        """Have the holder of each element of a fragment that `node` reads put it in a shared cell."""
        fetches: list[Stmt] = []

        def rule(load: Node) -> Node:
            if not isinstance(load, BufferLoad) or load.buffer.scope is not Scope.FRAGMENT:
                return load
            cell = self._agenda.new_tile(f"{load.buffer.name}_element", (1,), load.dtype, Scope.SHARED)
            store = BufferStore(cell.buffer, (build.index(0),), load, span=node.span)
            fetches.extend((cell, *self._agenda.once(f"get_{load.buffer.name}", (store,), place)))
            return BufferLoad(cell.buffer, store.indices)

        node = rewrite(node, rule)
        return tuple(fetches), node

    def _operation(self, op: TileOp, place: Place) -> Body:
        for access in own_accesses(op):
            home = self._homes.groups.get(access.buffer.data, place.site.group)
            if access.buffer.scope is Scope.FRAGMENT and home != place.site.group:
                holders, place = self._places.narrowed(home, place)
                return only_if([holders], self._operation(op, place))
        if isinstance(op, Copy) and needs_instruction(op):
            return self._target_copy(op, place)
        is_alone = runs_per_thread(op, place)
        if is_alone and not isinstance(op, Copy | Fill):
            return as_serial_loops(op)
        binds, op = bind_loaded_operands(op)
        for bind in binds:
            if isinstance(bind, Bind) and bind.var.dtype.is_integer:
                place.site.known.set_range(bind.var, place.site.known.bounds(bind.value))
        if is_alone:
            return binds + self._by_loops(op, place, Scope.LOCAL, _ALONE)
        if place.diverged or _is_empty(op):
            return binds + self._by_loops(op, place, Scope.SHARED)
        if isinstance(op, Gemm):
            return binds + self._gemm(op, place)
        if isinstance(op, Reduce | Scan) and (shape := upper_bounds(op.src.extents, place)):
            return binds + self._fold(op, shape, place)
        return binds + self._by_loops(op, place, Scope.FRAGMENT)

    def _by_loops(self, op: TileOp, place: Place, staging: Scope, team: Team | None = None) -> Body:
        def is_scalar(step: Stmt) -> bool:
            is_tile = isinstance(step, Allocate) and step.buffer.scope is not Scope.VAR
            return not (is_tile or isinstance(step, Parallel))

        steps, name = as_parallel_loops(op, staging), name_of(op)
        copy = op if isinstance(op, Copy) and len(steps) == 1 else None
        body: Body = ()
        for are_scalar, run in groupby(steps, is_scalar):
            for step in [Parallel((), (), tuple(run), span=op.span)] if are_scalar else run:
                if isinstance(step, Parallel):
                    body += self._agenda.share_out(name, step, place, team, copy)
                else:
                    body += self._statement(step, place)
        return body

    def _target_copy(self, op: Copy, place: Place) -> Body:
        binds, bound = bind_loaded_operands(replace(op, barrier=None))
        counting, team = self._agenda.census.take(place, op.span) if place.diverged else ((), None)
        loop = Loop(name_of(op), (), (), (), place, op.span, team, copy=replace(bound, barrier=op.barrier))
        return (*binds, *counting, self._agenda.add(loop))

    # Products

    def _gemm(self, op: Gemm, place: Place) -> Body:
        before: list[Stmt] = []

        def copied(region: Region, dtype: DType, layout: ThreadLayout | None, is_read: bool = True) -> Region:
            suffix, scope = ("registers", Scope.FRAGMENT) if layout else ("shared", Scope.SHARED)
            shape = build.static_ints(region.extents[-2:])
            tile = self._agenda.new_tile(f"{region.buffer.name}_{suffix}", shape, dtype, scope)
            if layout:
                self._layouts[tile.buffer] = layout
            copy = Copy(region, build.whole(tile.buffer), span=op.span)
            before.extend((tile, *(self._operation(copy, place) if is_read else ())))
            return copy.dst

        def in_shared(region: Region) -> Region:
            is_there = region.buffer.scope is Scope.SHARED
            return region if is_there else copied(region, region.buffer.dtype, None)

        name, c, dtype = name_of(op), op.c, accumulator_type(op.c.buffer.dtype)
        whole_rows = c.buffer.data in self._homes.whole_rows
        if (pieces := self._pieces(op, place, whole_rows)) > 1:
            return self._gemm_in_pieces(op, pieces, place)
        op = replace(op, b=in_shared(op.b))
        plan = self._claimed(op, place, whole_rows) if op.a.buffer.scope is Scope.FRAGMENT else None
        if plan is None or plan.a is None:
            op = replace(op, a=in_shared(op.a))
            given = self._layouts.get(c.buffer) if self._matrix(c) else None
            plan = self._claimed(op, place, whole_rows) or self._multiply_adds.plan(
                op, place, whole_rows, given
            )
        elif op.a.buffer.data is c.buffer.data or not self._seed(op.a, plan.a):
            op = replace(op, a=copied(op.a, op.a.buffer.dtype, plan.a))
        if dtype != c.buffer.dtype or not self._seed(c, plan.c):
            op = replace(op, c=copied(c, dtype, plan.c, is_read=op.clear != build.TRUE))
        product = self._agenda.add(Product(name, op, plan, place, must_finish=bool(before)))
        return (*before, product, *(() if op.c is c else self._operation(Copy(op.c, c, span=op.span), place)))

    def _pieces(self, op: Gemm, place: Place, whole_rows: bool) -> int:
        """In how many steps along K the operands that are not in shared memory can pass through it."""
        moved = [each for each in (op.a, op.b) if each.buffer.scope is not Scope.SHARED]
        if moved == [op.a] and op.a.buffer.scope is Scope.FRAGMENT:
            plan = self._claimed(op, place, whole_rows)
            moved = [] if plan and plan.a else moved
        sizes = [math.prod(build.static_ints(each.extents)) * each.buffer.dtype.bytes for each in moved]
        pieces, shortest = 1, 32 if self._unit else 4
        while max(sizes, default=0) > pieces * operand_budget(place.site.model):
            if op.is_async or pieces == _MOST_PIECES or depth_of(op) % (2 * pieces * shortest):
                break
            pieces *= 2
        return pieces

    def _gemm_in_pieces(self, op: Gemm, pieces: int, place: Place) -> Body:
        c, depth = op.c.buffer, depth_of(op) // pieces
        shape = build.static_ints(op.c.extents[-2:])
        tile = self._agenda.new_tile(f"{c.name}_sums", shape, accumulator_type(c.dtype), Scope.FRAGMENT)
        sums = build.whole(tile.buffer)
        if c.data in self._homes.whole_rows:
            self._homes.whole_rows.add(sums.buffer.data)

        def part(region: Region, axis: int, piece: int) -> Region:
            starts, extents = list(region.starts), list(region.extents)
            starts[axis], extents[axis] = build.call("add", starts[axis], piece * depth), build.index(depth)
            return Region(region.buffer, tuple(starts), tuple(extents))

        steps: list[TileOp] = [] if op.clear == build.TRUE else [Copy(op.c, sums, span=op.span)]
        for piece in range(pieces):
            a, b = part(op.a, -1 - op.transpose_a, piece), part(op.b, -2 + op.transpose_b, piece)
            steps.append(replace(op, a=a, b=b, c=sums, clear=build.FALSE if piece else op.clear))
        steps.append(Copy(sums, op.c, span=op.span))
        return (tile, *(node for step in steps for node in self._operation(step, place)))

    def _claimed(self, op: Gemm, place: Place, whole_rows: bool) -> GemmPlan | None:
        return self._unit.plan_gemm(op, place.site, whole_rows) if self._unit else None

    def _matrix(self, region: Region) -> Buffer | None:
        return self._agenda.whole_fragment(region) if len(region.starts) == 2 else None

    def _seed(self, region: Region, layout: ThreadLayout) -> bool:
        """Give `layout` to an operand, if it is a whole fragment that has no other."""
        fragment = self._matrix(region)
        return fragment is not None and self._layouts.setdefault(fragment, layout) == layout

    # Folds

    def _fold(self, op: Reduce | Scan, shape: tuple[int, ...], place: Place) -> Body:
        dtype = accumulator_type(op.dst.buffer.dtype)
        body: Body = ()
        source = self._agenda.whole_fragment(op.src)
        is_converted = source is None or isinstance(op, Scan)
        if source is None or (isinstance(op, Scan) and (op.src != op.dst or dtype != source.dtype)):
            tile = self._agenda.new_tile(f"{op.src.buffer.name}_values", shape, dtype, Scope.FRAGMENT)
            source = tile.buffer
            body = tile, *self._agenda.share_out(f"load_{op.src.buffer.name}", _loading(op, source), place)
        axes, result = list(range(len(shape))), source
        if isinstance(op, Reduce):
            axes.remove(op.axis)
            kept = [shape[axis] for axis in axes]
            tile = self._agenda.new_tile(f"{op.dst.buffer.name}_total", kept, dtype, Scope.FRAGMENT)
            body, result = (*body, tile), tile.buffer
        body += (self._agenda.add(Fold(name_of(op), op, source, result, place, is_converted)),)
        if result == self._agenda.whole_fragment(op.dst):
            return body
        return body + self._agenda.share_out(f"store_{op.dst.buffer.name}", _storing(op, result, axes), place)


def _loading(op: Reduce | Scan, values: Buffer) -> Parallel:
    """Fill `values` with the source, and with the identity beyond its run-time extents."""
    src, at = op.src, counters(len(values.shape))
    inside = build.all_of(
        build.call("lt", var, extent)
        for var, extent in zip(at, src.extents, strict=True)
        if build.as_int(extent) is None
    )
    value = fold_input(op, BufferLoad(src.buffer, element_at(src, range(len(at)), at)))
    value = build.select(inside, value, build.const(identity(op.op, values.dtype), values.dtype))
    return Parallel(at, values.shape, (BufferStore(values, at, value),), span=op.span)


def _storing(op: Reduce | Scan, result: Buffer, axes: list[int]) -> Parallel:
    """Store `result`, which has those `axes` of the source."""
    dst, at = op.dst, counters(len(axes))
    paired = [var for var, axis in zip(at, axes, strict=True) if axis in op.src.axes]
    indices = element_at(dst, dst.axes, paired)
    value: Expr = BufferLoad(result, at)
    if isinstance(op, Reduce) and not op.clear:
        value = combine(op.op, build.cast(BufferLoad(dst.buffer, indices), result.dtype), value)
    store = BufferStore(dst.buffer, indices, build.cast(value, dst.buffer.dtype))
    return Parallel(at, tuple(op.src.extents[axis] for axis in axes), (store,), span=op.span)


def _is_empty(op: TileOp) -> bool:
    regions = [child for child in children(op) if isinstance(child, Region)]
    return any(n is not None and n <= 0 for region in regions for n in map(build.as_int, region.extents))
