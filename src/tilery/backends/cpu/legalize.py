"""The shared legalisation, as a CPU needs it."""

from __future__ import annotations

from tilery.arith import Analyzer
from tilery.ir import Body, PrimFunc, Scope
from tilery.passes.guard_accesses import guard_body
from tilery.passes.legalize import legalize_arithmetic, lower_private_atomics


def legalize_host(body: Body) -> Body:
    """All that scalar code outside a launch needs before it is printed."""
    return guard_body(legalize_arithmetic(body), Analyzer())


def lower_block_atomics(func: PrimFunc) -> PrimFunc:
    """One worker runs the whole block, so on-chip memory needs no atomics."""
    return lower_private_atomics(func, set(Scope) - {Scope.GLOBAL})
