"""WGSL has no way to ask for unrolling, and the counter that naga adds to each loop keeps drivers from it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.ir import Call, Cast, Const, For, If, LoopKind, Node, PrimFunc, Select, Stmt, build
from tilery.ir.traversal import fresh_copy, rewrite, walk
from tilery.passes.simplify import escaping_jumps

# Past this, a driver's time to compile grows faster than a kernel gains.
_MOST_STATEMENTS = 512


def unroll_loops(func: PrimFunc) -> PrimFunc:
    """Write out the loops that are marked for it, from the innermost, so that local arrays become registers.

    Before:  for i in T.unroll(2): R[i] = A[k + 4 * i]
    After:   R[0] = A[k]; R[1] = A[k + 4]
    """
    return replace(func, body=rewrite(func.body, _unrolled))


def _unrolled(node: Node) -> Any:
    match node:
        case For(var, Const(int(start)), Const(int(stop)), body, LoopKind.UNROLL) if not escaping_jumps(body):
            if (stop - start) * sum(isinstance(part, Stmt) for part in walk(body)) <= _MOST_STATEMENTS:
                copies = (_with_value(fresh_copy(body), var, value) for value in range(start, stop))
                return tuple(statement for copy in copies for statement in copy)
    return node


def _with_value(body: Any, var: Any, value: int) -> Any:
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
