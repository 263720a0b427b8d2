"""Gives a start to tiles that a kernel reads before it writes them."""

from __future__ import annotations

from tilery.ir import Allocate, Const, Fill, Gemm, Node, PrimFunc, Scope, Var, build
from tilery.ir.effects import own_accesses
from tilery.ir.traversal import post_order_visit, rewrite


def clear_unwritten_tiles(func: PrimFunc) -> PrimFunc:
    """Clear each tile whose first use is a read.

    That is a fault, which the interpreter reports. But published kernels have it and work, since a GPU's
    fresh registers tend to be harmless, whereas a worker's scratch holds an earlier block's data.

    Before:  top = T.alloc_fragment(...); T.reduce_max(x, top, clear=False)
    After:   top = T.alloc_fragment(...); T.clear(top); T.reduce_max(x, top, clear=False)
    """
    is_read_first: dict[Var, bool] = {}

    def note(node: Node) -> None:
        for access in own_accesses(node):
            # `clear_accum=k == 0` is taken at its word.
            may_clear = isinstance(node, Gemm) and access.writes and not isinstance(node.clear, Const)
            is_read_first.setdefault(access.buffer.data, access.reads and not may_clear)

    def rule(node: Node) -> Node | tuple[Node, ...]:
        if not isinstance(node, Allocate) or node.buffer.scope is Scope.GLOBAL:
            return node
        if not is_read_first.get(node.buffer.data):
            return node
        return node, Fill(build.whole(node.buffer), build.const(0, node.buffer.dtype), span=node.span)

    post_order_visit(func.body, note)
    return rewrite(func, rule)
