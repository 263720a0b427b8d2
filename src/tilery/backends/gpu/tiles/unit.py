"""How a target takes over products and copies for which it has instructions."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from tilery.arith import Analyzer
from tilery.backends.gpu.groups import Group
from tilery.backends.gpu.model import GpuModel
from tilery.ir import Body, Buffer, Copy, Expr, Gemm, Region
from tilery.layout.threads import ThreadLayout


class Site(NamedTuple):
    """Where an operation stands. Every thread of `group` reaches it, and they agree on its operands."""

    group: Group
    thread: Expr  # counts from 0 within the group
    known: Analyzer
    model: GpuModel


class Registers(NamedTuple):
    """A whole fragment: a local array with one axis, of `layout.register_count` elements."""

    buffer: Buffer
    layout: ThreadLayout


class GemmOperands(NamedTuple):
    a: Region | Registers
    b: Region
    c: Registers  # float32, where the user's accumulator is a narrower float
    clear: Expr  # false, unless the plan `clears`
    must_finish: bool  # whether the code that follows touches `a` or `c` without the program's own wait


class GemmPlan(NamedTuple):
    c: ThreadLayout  # over (M, N)
    a: ThreadLayout | None  # over the last two axes of A as it is stored, to take it from registers
    emit: Callable[[GemmOperands], Body]
    clears: bool = False


class MatrixUnit(Protocol):
    def plan_gemm(self, op: Gemm, site: Site, whole_rows: bool) -> GemmPlan | None:
        """Claim `op`, or leave it to multiply-adds. It may be asked more than once.

        B is in shared memory, and A is there or is a fragment. If it is a fragment and there is no plan
        with a layout for it, A is copied to shared memory and the unit is asked again. `whole_rows` says
        that it pays for each row of C to stay within one warp.
        """

    def lower_copy(
        self, op: Copy, src: Region | Registers, dst: Region | Registers, site: Site
    ) -> Body | None:
        """The code for `op`, or None for the usual loads and stores. A region is never of a fragment."""
