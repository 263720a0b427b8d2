"""Turn `tfloat32` into the float32 that it is stored as."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.dtypes import float32, tfloat32
from tilery.ir import Buffer, Call, Cast, Const, Gemm, Node, PointerType, PrimFunc, PrimType, Var
from tilery.ir.traversal import rewrite, walk


def erase_tfloat32(func: PrimFunc) -> PrimFunc:
    """All that is left of the dtype is each product's permission to drop bits.

    Before:  A = T.alloc_shared((64, 64), T.tfloat32); T.gemm(A, A, C)
    After:   A = T.alloc_shared((64, 64), T.float32); T.ir.gemm(A, A, C, allows_tf32=True)
    """
    if not any(getattr(node, "dtype", None) == tfloat32 for node in walk(func)):
        return func
    variables: dict[Var, Var] = {}

    def erased(kind: Any) -> Any:
        if isinstance(kind, PointerType):
            return replace(kind, element=erased(kind.element))
        if isinstance(kind, PrimType):
            return PrimType(erased(kind.dtype))
        return float32 if kind == tfloat32 else kind

    def permit(node: Node) -> Node:
        if isinstance(node, Gemm) and tfloat32 in (node.a.buffer.dtype, node.b.buffer.dtype):
            return replace(node, allows_tf32=True)
        return node

    def erase(node: Any) -> Any:
        match node:
            case Var() if erased(node.type) != node.type:
                return variables.setdefault(node, replace(node, type=erased(node.type)))
            case Buffer():
                return replace(node, data=erase(node.data), dtype=erased(node.dtype))
            case Cast(value) if value.dtype == erased(node.dtype):
                return value
            case Const() | Call() | Cast():
                return replace(node, type=erased(node.type))
        return node

    return rewrite(rewrite(func, permit), erase)
