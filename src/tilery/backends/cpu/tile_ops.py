"""Lower tile operations and `Parallel` nests to serial loops, each in a section of its own."""

from __future__ import annotations

from typing import Any

from tilery.arith import Analyzer
from tilery.ir import (
    Body,
    Node,
    Parallel,
    PrimFunc,
    Scope,
    Section,
    Stmt,
)
from tilery.ir.effects import accesses
from tilery.passes.scoped import ScopedRewriter, inside
from tilery.passes.strides import cheapest_last
from tilery.passes.tile_loops import ElementOp, as_loops, name_of, serial_nest


def lower_tile_ops(func: PrimFunc) -> PrimFunc:
    """Before:  T.copy(A[r, 0], S)
    After:   with T.section("copy_A_to_S"): for i: for j: S[i, j] = A[r + i, j]
    """
    return _Lowering().run(func)


class _Lowering(ScopedRewriter):
    def visit(self, node: Node, known: Analyzer) -> Any:
        if isinstance(node, ElementOp):
            return tuple(
                part for loop in as_loops(node) for part in self._outlined(name_of(node), loop, known)
            )
        if isinstance(node, Parallel):
            written = (access.buffer for access in accesses(node) if access.writes)
            name = next((buffer.name for buffer in written if buffer.scope is not Scope.VAR), "values")
            return self._outlined(f"compute_{name}", node, known)
        return self.descend(node, known) if isinstance(node, Stmt) else node

    def _outlined(self, name: str, node: Stmt, known: Analyzer) -> Body:
        if not isinstance(node, Parallel):
            return (node,)
        extents = dict(zip(node.vars, node.extents, strict=True))
        order = cheapest_last(node.vars, accesses(node.body), inside(node, known))
        nest = serial_nest(order, [extents[var] for var in order], node.body, node.span)
        return (Section(name, nest, span=node.span),)
