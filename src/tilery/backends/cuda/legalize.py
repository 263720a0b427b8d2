"""Picks the PTX instructions for the intrinsics that all GPU targets share."""

from __future__ import annotations

from typing import Any

from tilery import dtypes
from tilery.ir import Call, Const, Expr, Node, PrimFunc, build
from tilery.ir.traversal import rewrite

_RENAMED = {"async_commit": "cp_async_commit", "async_wait": "cp_async_wait", "sync_named": "bar_sync"}


def select_instructions(func: PrimFunc) -> PrimFunc:
    """Before:  move_async(to, source, 16, valid)
    After:   cp_async_padded(to, source, 16 if valid else 0, 16, "cg")
    """

    def rule(node: Node) -> Any:
        match node:
            case Call("move_async", (to, source, size, valid)):
                form = (size, _int(build.as_int(size) == 16))
                if isinstance(valid, Const) and valid.value:
                    return Call("cp_async", (to, source, *form), node.type, span=node.span)
                copied = build.select(valid, build.cast(size, dtypes.int32), _int(0))
                return Call("cp_async_padded", (to, source, copied, *form), node.type, span=node.span)
            case Call(op, args) if op in _RENAMED:
                return Call(_RENAMED[op], args, node.type, span=node.span)
        return node

    return rewrite(func, rule)


def _int(value: int) -> Expr:
    return build.const(int(value), dtypes.int32)
