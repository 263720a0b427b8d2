"""Take each tile operation apart into loops, products and folds, which wait in slots for their layouts.

Whatever is irregular about a product or a fold (a slice, an operand in memory, a conversion) becomes a
copy to or from a fragment of its own. Where layouts agree, such a copy is from register to register.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from tilery.backends.gpu.groups import membership
from tilery.backends.gpu.tiles.census import Census
from tilery.backends.gpu.tiles.code import counters, located, only_if, unravel
from tilery.backends.gpu.tiles.homes import Homes, runs_per_thread
from tilery.backends.gpu.tiles.multiply_add import MultiplyAdds, as_dot_products
from tilery.backends.gpu.tiles.places import Place, Places
from tilery.backends.gpu.tiles.unit import GemmPlan, MatrixUnit
from tilery.backends.gpu.tiles.vectors import known_inside
from tilery.backends.gpu.tiles.work import Fold, Fragments, Loop, Product, Team, Work
from tilery.dtypes import DType, int64
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Copy,
    DeclBuffer,
    Expr,
    Fill,
    Gemm,
    Launch,
    Node,
    Parallel,
    Print,
    Reduce,
    Region,
    Scan,
    Scope,
    Stmt,
    TileOp,
    Var,
    build,
)
from tilery.ir.effects import accesses, own_accesses
from tilery.ir.intrinsics import has_effect, identity
from tilery.ir.nodes import CopyMode
from tilery.ir.traversal import children, rewrite, substitute, walk
from tilery.layout.threads import ThreadLayout
from tilery.passes.simplify import simplify_body
from tilery.passes.tile_loops import (
    accumulator_type,
    as_loops,
    bind_loaded_operands,
    combine,
    element_at,
    fold_input,
    name_of,
    serial_nest,
    staging_region,
)
from tilery.passes.variance import is_per_thread

_ZERO = build.index(0)
_ALONE = Team(_ZERO, build.index(1))
# A loop whose run-time extents are bounded by this many iterations takes the bounds, and a guard.
_LARGEST_BOUND = 1 << 16


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Slot(Stmt):
    """Stands for the code of one piece of work."""

    number: int


class Operations:
    def __init__(
        self, launch: Launch, places: Places, homes: Homes, fragments: Fragments, unit: MatrixUnit | None
    ) -> None:
        self.works: list[Work] = []
        self.census = Census(places.start)
        self._launch, self._places, self._homes, self._unit = launch, places, homes, unit
        self._fragments, self._multiply_adds = fragments, MultiplyAdds(fragments)
        self._allocated: dict[Var, Buffer] = {}

    def visit(self, node: Stmt, place: Place) -> Body:
        match node:
            case Allocate(buffer):
                self._allocated[buffer.data] = buffer
                self._fragments.aligned.add(buffer.data)
                return (node,)
            case DeclBuffer(buffer) if buffer.scope is Scope.FRAGMENT:
                return ()
            case Parallel():
                return located(self._shared_out(_name(node), node, place), node.span)
            case Print() if not place.variance.varies(node):
                return located(self._shared_out("print", node, place), node.span)
            case BufferStore(buffer) if buffer.scope is Scope.FRAGMENT:
                return located(self._shared_out(f"set_{buffer.name}", node, place), node.span)
        fetches, node = self._fetch_elements(node, place)
        if isinstance(node, TileOp):
            return located(fetches + self._operation(node, place), node.span)
        return (*located(fetches, node.span), node)

    def _fetch_elements(self, node: Stmt, place: Place) -> tuple[Body, Stmt]:
        """Have the holder of each element of a fragment that `node` reads put it in a shared cell."""
        fetches: list[Stmt] = []

        def rule(load: Node) -> Node:
            if not isinstance(load, BufferLoad) or load.buffer.scope is not Scope.FRAGMENT:
                return load
            cell = build.buffer(f"{load.buffer.name}_element", (1,), load.dtype, Scope.SHARED)
            fetch = self._shared_out(
                f"get_{load.buffer.name}", BufferStore(cell, (_ZERO,), load, span=node.span), place
            )
            fetches.extend((Allocate(cell), *fetch))
            return BufferLoad(cell, (_ZERO,))

        node = rewrite(node, rule)
        return tuple(fetches), node

    def _operation(self, op: TileOp, place: Place) -> Body:
        for access in own_accesses(op):
            home = self._homes.groups.get(access.buffer.data, place.site.group)
            if access.buffer.scope is Scope.FRAGMENT and home != place.site.group:
                holders = membership(home, self._launch)
                place = self._places.within(home, place.knowing(place.site.known.assuming(holders)))
                return only_if([holders], self._operation(op, place))
        if (
            isinstance(op, Copy)
            and not replace(op, mode=CopyMode.SYNC if op.mode is CopyMode.ASYNC else op.mode).is_plain
        ):
            return self._target_copy(op, place)
        is_alone = runs_per_thread(op, place)
        if is_alone and not isinstance(op, Copy | Fill):
            return _serial(op)
        binds, op = bind_loaded_operands(op)
        for bind in binds:
            assert isinstance(bind, Bind)
            if bind.var.dtype.is_integer:
                place.site.known.set_range(bind.var, place.site.known.bounds(bind.value))
        is_regular = not (place.diverged or is_alone or _is_empty(op))
        if is_regular and isinstance(op, Gemm):
            return binds + self._gemm(op, place)
        if is_regular and isinstance(op, Reduce | Scan) and (shape := _bounds(op.src.extents, place)):
            return binds + self._fold(op, shape, place)
        staging = Scope.LOCAL if is_alone else Scope.FRAGMENT if is_regular else Scope.SHARED
        steps = _as_loops(op, staging)
        copy = op if isinstance(op, Copy) and len(steps) == 1 else None
        if not isinstance(op, Copy | Fill | Gemm) and not any(
            isinstance(step, Parallel) for step in steps[-1:]
        ):
            # One line: its statements make up a single iteration.
            split = 2 if isinstance(steps[0], Allocate) and steps[0].buffer.scope is not Scope.VAR else 0
            steps = (*steps[:split], Parallel(counters(1), (build.index(1),), steps[split:], span=op.span))
        body = binds
        for step in steps:
            if isinstance(step, Allocate):
                body += self.visit(step, place)
            else:
                body += self._shared_out(name_of(op), step, place, _ALONE if is_alone else None, copy)
        return body

    def _target_copy(self, op: Copy, place: Place) -> Body:
        """A copy that only the target's own instructions can make."""
        binds, bound = bind_loaded_operands(replace(op, barrier=None))
        counting, team = self.census.take(place) if place.diverged else ((), None)
        loop = Loop(name_of(op), (), (), (), place, op.span, team, copy=replace(bound, barrier=op.barrier))
        return (*binds, *counting, self._slot(loop))

    def _slot(self, work: Work) -> Slot:
        self.works.append(work)
        return Slot(len(self.works) - 1)

    def _shared_out(
        self, name: str, node: Stmt, place: Place, team: Team | None = None, copy: Copy | None = None
    ) -> Body:
        """A `Parallel` loop, or any other statement as a single iteration."""
        variables, extents, body = (
            (node.vars, node.extents, node.body) if isinstance(node, Parallel) else ((), (), (node,))
        )
        if any(extent is not None and extent <= 0 for extent in map(build.as_int, extents)):
            return ()
        is_pinned = team is None and (
            place.variance.varies(node) or any(has_effect(inner) for inner in walk(body))
        )
        counting: Body = ()
        if team is None and place.diverged:
            counting, team = self.census.take(place)
        loop = Loop(
            name, variables, extents, rewrite(body, self._plainly), place, node.span, team, is_pinned, copy
        )
        if loop.shape is None and not is_pinned and (shape := _bounds(extents, place)):
            inside = [
                build.call("lt", var, build.cast(n, var.dtype))
                for var, n in zip(variables, extents, strict=True)
            ]
            bounds = tuple(build.const(n, var.dtype) for var, n in zip(variables, shape, strict=True))
            loop = replace(loop, extents=bounds, body=only_if(inside, loop.body))
        if is_pinned and loop.shape is not None and len(variables) != 1:
            number = build.var("n")
            at = unravel(number, [build.index(extent) for extent in loop.shape])
            body = substitute(
                loop.body, {var: build.cast(i, var.dtype) for var, i in zip(variables, at, strict=True)}
            )
            loop = replace(loop, vars=(number,), extents=(build.index(loop.size),), body=body)
        return (
            *counting,
            self._slot(replace(loop, body=simplify_body(loop.body, known_inside(loop).fork()))),
        )

    def _plainly(self, node: Node) -> Any:
        """In the body of a loop: no tile operation, and no view of a fragment."""
        if isinstance(node, TileOp):
            return rewrite(_serial(node), self._plainly)
        if isinstance(node, BufferLoad | BufferStore) and node.buffer.scope is Scope.FRAGMENT:
            base = self._allocated[node.buffer.data]
            if node.buffer.shape == base.shape:
                return replace(node, buffer=base)
            number = reduce(
                lambda total, axis: build.call(
                    "add", build.call("mul", total, axis[1]), build.cast(axis[0], int64)
                ),
                zip(node.indices, build.static_ints(node.buffer.shape), strict=True),
                build.cast(_ZERO, int64),
            )
            return replace(
                node, buffer=base, indices=unravel(number, [build.cast(n, int64) for n in base.shape])
            )
        return node

    def whole_fragment(self, region: Region) -> Buffer | None:
        buffer = region.buffer
        is_whole = all(build.as_int(start) == 0 for start in region.starts) and [
            *map(build.as_int, region.extents)
        ] == [*map(build.as_int, buffer.shape)]
        is_fragment = buffer.scope is Scope.FRAGMENT and self._allocated[buffer.data] == buffer
        return buffer if is_whole and is_fragment else None

    def _new(
        self, name: str, shape: Sequence[int], dtype: DType, scope: Scope, place: Place
    ) -> tuple[Body, Region]:
        buffer = build.buffer(name, shape, dtype, scope)
        return self.visit(Allocate(buffer), place), build.whole(buffer)

    def _gemm(self, op: Gemm, place: Place) -> Body:
        before: list[Stmt] = []

        def copied(region: Region, dtype: DType, layout: ThreadLayout | None, is_read: bool = True) -> Region:
            name = f"{region.buffer.name}_{'registers' if layout else 'shared'}"
            shape, scope = build.static_ints(region.extents[-2:]), Scope.FRAGMENT if layout else Scope.SHARED
            allocation, tile = self._new(name, shape, dtype, scope, place)
            if layout:
                self._fragments.layouts[tile.buffer] = layout
            before.extend(
                allocation + (self._operation(Copy(region, tile, span=op.span), place) if is_read else ())
            )
            return tile

        def in_shared(region: Region) -> Region:
            return (
                region if region.buffer.scope is Scope.SHARED else copied(region, region.buffer.dtype, None)
            )

        def is_laid_out(region: Region, layout: ThreadLayout) -> bool:
            fragment = self.whole_fragment(region) if len(region.starts) == 2 else None
            return fragment is not None and self._fragments.layouts.setdefault(fragment, layout) == layout

        whole_rows = op.c.buffer.data in self._homes.whole_rows

        def planned(op: Gemm) -> GemmPlan | None:
            return self._unit.plan_gemm(op, place.site, whole_rows) if self._unit else None

        op = replace(op, b=in_shared(op.b))
        plan = planned(op) if op.a.buffer.scope is Scope.FRAGMENT else None
        if plan is None or plan.a is None:
            op = replace(op, a=in_shared(op.a))
            given = (
                self._fragments.layouts.get(op.c.buffer)
                if len(op.c.starts) == 2 and self.whole_fragment(op.c)
                else None
            )
            plan = planned(op) or self._multiply_adds.plan(op, place, whole_rows, given)
        elif op.a.buffer.data is op.c.buffer.data or not is_laid_out(op.a, plan.a):
            op = replace(op, a=copied(op.a, op.a.buffer.dtype, plan.a))
        name, c, dtype = name_of(op), op.c, accumulator_type(op.c.buffer.dtype)
        if dtype != c.buffer.dtype or not is_laid_out(c, plan.c):
            op = replace(op, c=copied(c, dtype, plan.c, is_read=op.clear != build.TRUE))
        product = self._slot(Product(name, op, plan, place, must_finish=bool(before)))
        return (*before, product, *(() if op.c is c else self._operation(Copy(op.c, c, span=op.span), place)))

    def _fold(self, op: Reduce | Scan, shape: tuple[int, ...], place: Place) -> Body:
        name, src, dst, dtype = name_of(op), op.src, op.dst, accumulator_type(op.dst.buffer.dtype)
        body: Body = ()
        source = self.whole_fragment(src)
        is_converted = source is None or isinstance(op, Scan)
        if source is None or (isinstance(op, Scan) and (src != dst or dtype != source.dtype)):
            body, tile = self._new(f"{src.buffer.name}_values", shape, dtype, Scope.FRAGMENT, place)
            source, at = tile.buffer, counters(len(shape))
            inside = [
                build.call("lt", var, extent)
                for var, extent in zip(at, src.extents, strict=True)
                if build.as_int(extent) is None
            ]
            value = fold_input(op, BufferLoad(src.buffer, element_at(src, range(len(at)), at)))
            value = build.select(build.all_of(inside), value, build.const(identity(op.op, dtype), dtype))
            loading = Parallel(at, source.shape, (BufferStore(source, at, value),), span=op.span)
            body += self._shared_out(f"load_{src.buffer.name}", loading, place)
        axes, result = list(range(len(shape))), source
        if isinstance(op, Reduce):
            axes.remove(op.axis)
            allocation, tile = self._new(
                f"{dst.buffer.name}_total", [shape[axis] for axis in axes], dtype, Scope.FRAGMENT, place
            )
            body, result = body + allocation, tile.buffer
        body += (self._slot(Fold(name, op, source, result, place, is_converted)),)
        if result is self.whole_fragment(dst):
            return body
        at = counters(len(axes))
        indices = element_at(
            dst, dst.axes, [var for var, axis in zip(at, axes, strict=True) if axis in src.axes]
        )
        value = BufferLoad(result, at)
        if isinstance(op, Reduce) and not op.clear:
            value = combine(op.op, build.cast(BufferLoad(dst.buffer, indices), dtype), value)
        store = BufferStore(dst.buffer, indices, build.cast(value, dst.buffer.dtype))
        storing = Parallel(at, tuple(src.extents[axis] for axis in axes), (store,), span=op.span)
        return body + self._shared_out(f"store_{dst.buffer.name}", storing, place)


def _name(loop: Parallel) -> str:
    written = (access.buffer for access in accesses(loop) if access.writes)
    return f"compute_{next((buffer.name for buffer in written if not is_per_thread(buffer)), 'values')}"


def _is_empty(op: TileOp) -> bool:
    regions = [child for child in children(op) if isinstance(child, Region)]
    return any(n is not None and n <= 0 for region in regions for n in map(build.as_int, region.extents))


def _bounds(extents: Sequence[Expr], place: Place) -> tuple[int, ...] | None:
    shape = tuple(max(place.site.known.bounds(extent)[1], 1) for extent in extents)
    is_static = all(build.as_int(extent) is not None for extent in extents)
    return shape if is_static or math.prod(shape) <= _LARGEST_BOUND else None


def _as_loops(op: TileOp, staging: Scope) -> Body:
    if not isinstance(op, Gemm):
        return as_loops(op, staging)
    body, op = bind_loaded_operands(op)
    for name in "ab":
        operand = getattr(op, name)
        if operand.buffer.data is op.c.buffer.data:
            tile = staging_region(operand, staging)
            body += (Allocate(tile.buffer), *as_loops(Copy(operand, tile, span=op.span)))
            op = replace(op, **{name: tile})
    return (*body, as_dot_products(op))


def _serial(op: TileOp) -> Body:
    """`op` as one thread runs it alone."""

    def rule(node: Node) -> Any:
        return (
            serial_nest(node.vars, node.extents, node.body, node.span) if isinstance(node, Parallel) else node
        )

    return located(rewrite(_as_loops(op, Scope.LOCAL), rule), op.span)
