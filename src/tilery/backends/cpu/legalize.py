"""The shared legalisation, as a CPU needs it."""

from __future__ import annotations

from typing import TypeVar

from tilery.arith import Analyzer
from tilery.ir import Body, PrimFunc, Scope
from tilery.ir.traversal import Tree
from tilery.passes.guard_accesses import guard_body
from tilery.passes.legalize import legalize_arithmetic, lower_private_atomics, refuse_types

_Tree = TypeVar("_Tree", bound=Tree)


def refuse_unsupported_types(tree: _Tree) -> _Tree:
    return refuse_types(
        tree,
        lambda dtype: dtype.lanes > 1 or (dtype.is_float and dtype.bits < 16),
        "CPU",
        "use float16, bfloat16, float32, float64, an integer type or bool",
    )


def legalize_host(body: Body) -> Body:
    """All that scalar code outside a launch needs before it is printed."""
    return guard_body(legalize_arithmetic(refuse_unsupported_types(body)), Analyzer())


def lower_block_atomics(func: PrimFunc) -> PrimFunc:
    """One worker runs the whole block, so on-chip memory needs no atomics."""
    return lower_private_atomics(func, set(Scope) - {Scope.GLOBAL})
