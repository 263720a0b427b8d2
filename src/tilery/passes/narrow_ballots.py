"""Ballots in 32 bits, for the targets that emulate them."""

from __future__ import annotations

from typing import Any

from tilery import dtypes
from tilery.ir import (
    Bind,
    Call,
    Cast,
    Const,
    Expr,
    Node,
    PrimFunc,
    Var,
    build,
)
from tilery.ir.build import call
from tilery.ir.intrinsics import COMPARISONS
from tilery.ir.traversal import rewrite

_EXACT_ON_HALVES = COMPARISONS | {"shr", "bit_or", "bit_xor", "popcount"}


def narrow_ballots(func: PrimFunc) -> PrimFunc:
    """A ballot is a uint64 whose upper half is 0. Its common uses need no 64 bits, which WGSL lacks."""
    names: dict[Var, Expr] = {}

    def low(value: Expr) -> Expr | None:
        if isinstance(value, Const) and value.dtype == dtypes.uint64 and value.value < 1 << 32:
            return build.cast(value, dtypes.uint32)
        is_wide = isinstance(value, Cast) and (value.value.dtype, value.dtype) == (
            dtypes.uint32,
            dtypes.uint64,
        )
        return value.value if isinstance(value, Cast) and is_wide else None

    def rule(node: Node) -> Any:
        match node:
            case Var():
                return names.get(node, node)
            case Bind(var, Cast() as value) if (half := low(value)) is not None:
                names[var] = Cast(name := build.var(var.name, half.dtype), var.dtype)
                return Bind(name, half, span=node.span)
            case Cast(value) if (half := low(value)) is not None:
                return build.cast(half, node.dtype)
            case Call("bit_and", args) if any(map(low, args)):
                halves = [low(arg) or build.cast(arg, dtypes.uint32) for arg in args]
                return build.cast(call("bit_and", *halves), node.dtype)
            case Call("shr", (value, Cast(count))) if (
                half := low(value)
            ) is not None and count.dtype.bits <= 32:
                return build.cast(call("shr", half, build.cast(count, dtypes.uint32)), node.dtype)
            case Call(op, args) if op in _EXACT_ON_HALVES and all(map(low, args)):
                return build.cast(call(op, *filter(None, map(low, args))), node.dtype)
        return node

    return rewrite(func, rule)
