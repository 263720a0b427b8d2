"""The three kinds of work that tile operations come down to, and what they share in a launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tilery.arith import Analyzer
from tilery.backends.gpu.tiles.places import Place
from tilery.backends.gpu.tiles.unit import GemmPlan, Registers
from tilery.backends.gpu.tiles.uses import Use, uses_in
from tilery.errors import Span
from tilery.ir import Body, Buffer, Copy, CopyMode, Expr, Gemm, Reduce, Scan, Scope, Var, build
from tilery.ir.traversal import substitute
from tilery.layout.threads import ThreadLayout


class Team(NamedTuple):
    """The threads that share a loop."""

    rank: Expr
    size: Expr


@dataclass(eq=False)
class Loop:
    """Independent iterations, of which there may be just one, with no variable."""

    name: str
    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Body
    place: Place
    span: Span | None
    team: Team | None = None  # if it is not the group
    is_pinned: bool = False  # iteration n must run on thread n % count
    copy: Copy | None = None  # that it stands for
    layout: ThreadLayout | None = None  # of the iterations; without one, threads take them in turn

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        is_static = all(build.as_int(extent) is not None for extent in self.extents)
        return build.static_ints(self.extents) if is_static else None

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def is_async(self) -> bool:
        return self.copy is not None and self.copy.mode is CopyMode.ASYNC

    @cached_property
    def known(self) -> Analyzer:
        """What holds in the body."""
        known = self.place.site.known
        for var, extent in zip(self.vars, self.extents, strict=True):
            known = known.in_loop(var, build.const(0, var.dtype), build.cast(extent, var.dtype))
        return known

    def at(self, index: Sequence[Expr], body: Body) -> Body:
        """`body` for the iteration `index`."""
        pairs = zip(self.vars, index, strict=True)
        return substitute(body, {var: build.cast(value, var.dtype) for var, value in pairs})

    @cached_property
    def uses(self) -> dict[Buffer, list[Use]]:
        """The accesses to each fragment."""
        return uses_in(self.body, self.vars, self.shape, self.place.unrolled)


@dataclass(eq=False)
class Product:
    """A product into a whole fragment, whose operands have the layouts that `plan` asks for."""

    name: str
    op: Gemm
    plan: GemmPlan
    place: Place
    must_finish: bool


@dataclass(eq=False)
class Fold:
    """A reduction of all of `src` into `dst`, which it lays out, or a scan of `src` in place."""

    name: str
    op: Reduce | Scan
    src: Buffer
    dst: Buffer
    place: Place
    is_converted: bool  # whether `src` already holds what the accumulator takes in


Work = Loop | Product | Fold


class Memory(NamedTuple):
    """What is known of the memory of a launch, by its `data`."""

    aligned: set[Var]  # starts at a multiple of 16 bytes
    read_only: set[Var]


@dataclass
class Fragments:
    """The fragments that live in registers."""

    memory: Memory
    layouts: dict[Buffer, ThreadLayout] = field(default_factory=dict)
    _arrays: dict[Buffer, Buffer] = field(default_factory=dict)

    def registers(self, fragment: Buffer) -> Registers:
        layout = self.layouts[fragment]
        if fragment not in self._arrays:
            array = build.buffer(fragment.name, (layout.register_count,), fragment.dtype, Scope.LOCAL)
            self._arrays[fragment] = array
            self.memory.aligned.add(array.data)
        return Registers(self._arrays[fragment], layout)
