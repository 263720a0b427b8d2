"""WGSL has no way to ask for unrolling, and the counter that naga adds to each loop keeps drivers from it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.ir import Body, Call, Cast, Const, For, If, LoopKind, Node, PrimFunc, Scope, Select, Var, build
from tilery.ir.effects import accesses
from tilery.ir.traversal import children, free_vars, fresh_copy, rewrite
from tilery.passes.simplify import escaping_jumps

# Past this many in the copies of one loop, a driver's time to compile grows faster than the kernel gains.
_MOST_ACCESSES = 256


def unroll_loops(func: PrimFunc) -> PrimFunc:
    """Write out the marked loops that index local arrays, from the innermost, so that those become registers.

    Before:  for i in T.unroll(2): R[i] = A[k + 4 * i]
    After:   R[0] = A[k]; R[1] = A[k + 4]
    """

    def unroll(node: Node) -> Any:
        match node:
            case For(var, Const(int(start)), Const(int(stop)), body, LoopKind.UNROLL):
                if _pays(var, body, stop - start) and not escaping_jumps(body):
                    copies = (_with_value(fresh_copy(body), var, value) for value in range(start, stop))
                    return tuple(statement for copy in copies for statement in copy)
        return node

    return replace(func, body=rewrite(func.body, unroll))


def _pays(var: Var, body: Body, count: int) -> bool:
    found = accesses(body)
    local = [each for each in found if each.buffer.scope is Scope.LOCAL]
    outside = sum(each.buffer.scope in (Scope.SHARED, Scope.GLOBAL) for each in found)
    # A local access takes a driver far less time to compile.
    return count * (outside + len(local) / 16) <= _MOST_ACCESSES and any(
        var in free_vars(each.indices or tuple(children(each.node))) for each in local
    )


def _with_value(body: Body, var: Var, value: int) -> Body:
    constant = build.const(value, var.dtype)

    def fold(node: Node) -> Any:
        match node:
            case Call("add" | "sub", (operand, Const(0))) | Call("add", (Const(0), operand)) if (
                node.dtype.is_integer
            ):
                return operand
            case Call():
                return build.fold(node)
            case Cast(Const() as operand):
                return build.cast(operand, node.dtype)
            case Select(Const() as condition, if_true, if_false):
                return build.select(condition, if_true, if_false)
            case If(Const(holds), then_body, else_body):
                return then_body if holds else else_body
        return constant if node is var else node

    return rewrite(body, fold)
