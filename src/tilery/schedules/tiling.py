"""What rules build their tile programs from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tilery.arith import Analyzer, simplify
from tilery.dtypes import DType
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Expr,
    For,
    If,
    Launch,
    LoopKind,
    Parallel,
    Scope,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import Access, accesses
from tilery.ir.traversal import Tree, free_vars, fresh_copy, substitute
from tilery.passes.strides import stride
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import ZERO, Axes, Axis, Fused, Stage, uses

Index = Expr | int
Point = dict[Var, Expr]

# Stands for a run-time extent where a size must be chosen.
TYPICAL_EXTENT = 4096
_MOST_BLOCKS_IN_Y_OR_Z = 65535


@dataclass(frozen=True)
class Choice:
    """What a rule makes of some work."""

    rule: str
    values: dict[str, Any]
    body: Body


def index(value: Index) -> Expr:
    return build.index(value) if isinstance(value, int) else value


def scaled(counter: Expr, step: Index, offset: Index = 0) -> Expr:
    return build.call("add", build.call("mul", counter, step), offset)


def ceildiv(a: Expr, b: Index) -> Expr:
    return build.call("floordiv", build.call("add", a, build.call("sub", index(b), 1)), b)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@dataclass(frozen=True)
class Space:
    """Axes that are counted through as one, the last fastest."""

    axes: Axes

    @property
    def extent(self) -> Expr:
        return reduce(lambda a, b: build.call("mul", a, b), (each.extent for each in self.axes), index(1))

    @property
    def size(self) -> int | None:
        return build.as_int(self.extent)

    @property
    def estimate(self) -> int:
        return math.prod(TYPICAL_EXTENT if axis.size is None else axis.size for axis in self.axes)

    def at(self, position: Expr) -> Point:
        point: Point = {}
        for axis in reversed(self.axes):
            is_first = axis is self.axes[0]
            point[axis.var] = position if is_first else build.call("floormod", position, axis.extent)
            position = build.call("floordiv", position, axis.extent)
        return point


@dataclass(frozen=True)
class Tiles:
    """A space, cut into tiles of `size` positions, of which `counter` is the current one."""

    space: Space
    size: int
    counter: Var

    @staticmethod
    def of(axes: Iterable[Axis], size: int, name: str) -> Tiles:
        return Tiles(Space(tuple(axes)), size, build.var(name))

    @property
    def count(self) -> Expr:
        return ceildiv(self.space.extent, self.size)

    @property
    def length(self) -> Expr:
        """How much of the current tile lies in the space."""
        rest = build.call("sub", self.space.extent, scaled(self.counter, self.size))
        return index(self.size) if self._is_even else build.call("min", rest, self.size)

    @property
    def _is_even(self) -> bool:
        return self.size == 1 or (self.space.size or 1) % self.size == 0

    def at(self, offset: Index) -> Point:
        return self.space.at(scaled(self.counter, self.size, offset))

    def nearest(self, offset: Index) -> Point:
        """As `at`, but the last point for any offset past the end."""
        position, last = scaled(self.counter, self.size, offset), build.call("sub", self.space.extent, 1)
        return self.space.at(position if self._is_even else build.call("min", position, last))

    def holds(self, offset: Index) -> Expr:
        position = scaled(self.counter, self.size, offset)
        return build.TRUE if self._is_even else build.call("lt", position, self.space.extent)


def launch(grid: Sequence[Tiles], body: Body, machine: Machine, threads: int | None = None) -> Launch:
    """A block for each combination of tiles. Those of the first space are the fastest."""
    single = {tiles.counter: ZERO for tiles in grid if tiles.count == index(1)}
    axes = [Axis(tiles.counter, tiles.count) for tiles in grid if tiles.counter not in single]
    fits = all(axis.size is not None and axis.size <= _MOST_BLOCKS_IN_Y_OR_Z for axis in axes[1:])
    if not 1 <= len(axes) <= 3 or (machine.is_gpu and not fits):
        space, block = Space(tuple(reversed(axes))), build.var("bx")
        body, axes = substitute(body, space.at(block)), [Axis(block, space.extent)]
    return fresh_copy(
        Launch(
            tuple(axis.var for axis in axes),
            tuple(simplify(axis.extent) for axis in axes),
            tuple(build.var(name) for name in ("tx", "ty", "tz")),
            (threads or machine.threads, 1, 1),
            substitute(body, single),
        )
    )


def tile(name: str, shape: Sequence[int], dtype: DType, scope: Scope = Scope.SHARED) -> Buffer:
    return build.buffer(name, shape, dtype, scope)


def variable(name: str, value: Expr) -> tuple[BufferLoad, Body]:
    buffer = build.buffer(name, (), value.dtype, Scope.VAR)
    return BufferLoad(buffer, ()), (Allocate(buffer), BufferStore(buffer, (), value))


def element(buffer: Buffer, *indices: Index) -> BufferLoad:
    return BufferLoad(buffer, tuple(map(index, indices)))


def store(cell: BufferLoad, value: Expr) -> Stmt:
    return BufferStore(cell.buffer, cell.indices, build.cast(value, cell.dtype))


def update(cell: BufferLoad, op: str, value: Expr) -> Stmt:
    return store(cell, build.call(op, cell, value))


def loop(counter: Var, extent: Index, body: Body, kind: LoopKind = LoopKind.SERIAL) -> Body:
    return (For(counter, ZERO, index(extent), body, kind),)


def loops(axes: Axes, body: Body) -> Body:
    for axis in reversed(axes):
        body = loop(axis.var, axis.extent, body)
    return fresh_copy(body)


def parallel(extents: Mapping[Var, Index], body: Body) -> Body:
    return (fresh_copy(Parallel(tuple(extents), tuple(map(index, extents.values())), body)),)


def when(conditions: Iterable[Expr], body: Body) -> Body:
    condition = build.all_of(conditions)
    return body if condition == build.TRUE else (If(condition, body),)


def stores_of(stages: Sequence[Stage]) -> Body:
    """The stores of one point. All values are read before any is stored."""
    binds: list[Stmt] = []

    def named(name: str, value: Expr) -> Expr:
        if len(stages) == 1 or not accesses(value):
            return value
        binds.append(Bind(var := build.var(name, value.dtype), value))
        return var

    stores: Body = ()
    for stage in stages:
        target = stage.store
        value = named(f"{target.buffer.name}_value", target.value)
        write = BufferStore(target.buffer, target.indices, value, span=target.span)
        stores += when([named("stores", stage.guard)], (write,))
    return (*binds, *stores)


def at_point(work: Fused, point: Point) -> Body:
    """All of `work` at one point, which also gives the results of its folds."""
    binds = tuple(step for step in work.steps if isinstance(step, Bind))
    return fresh_copy(substitute((*binds, *stores_of(work.stores)), point))


def main_access(tree: Tree, axes: Axes) -> Access | None:
    """The access that moves the most memory: along the most of `axes`, and then in the largest array."""

    def weight(access: Access) -> tuple[int, int]:
        used = free_vars(access.indices or ())
        sizes = (build.as_int(size) or TYPICAL_EXTENT for size in access.buffer.shape)
        return sum(axis.var in used for axis in axes), math.prod(sizes) * access.buffer.dtype.bytes

    return max((each for each in accesses(tree) if uses(each.indices or (), axes)), key=weight, default=None)


def in_memory_order(axes: Axes, access: Access | None) -> Axes:
    """`axes`, with that along which `access` moves least at the end."""
    if access is None:
        return axes
    known = Analyzer()
    positions = list(enumerate(access.indices or ()))

    def rank(axis: Axis) -> tuple[float, int]:
        last = max((at for at, each in positions if uses(each, [axis])), default=-1)
        return -(stride(access, axis.var, known) or math.inf), last

    return tuple(sorted(axes, key=rank))


def fastest_axis(tree: Tree, axes: Axes) -> Axis | None:
    access = main_access(tree, axes)
    return in_memory_order(axes, access)[-1] if access else None
