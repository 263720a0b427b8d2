"""Rewrite the scalar operations that compiled targets lack in terms of those that they have."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, TypeVar

from tilery import dtypes
from tilery.dtypes import DType, is_narrow_float
from tilery.ir import Atomic, Bind, BufferLoad, BufferStore, Call, Cast, Expr, Node, Scope, build
from tilery.ir.atomics import updated
from tilery.ir.intrinsics import INTRINSICS, Result
from tilery.ir.traversal import Tree, rewrite, walk

_Tree = TypeVar("_Tree", bound=Tree)
_ORDERINGS = ("lt", "le", "gt", "ge")


def legalize_arithmetic(tree: _Tree) -> _Tree:
    """Compute narrow floats in float32, rounding after each operation.

    Before:  C[i] = A[i] + B[i]
    After:   C[i] = T.float16(T.float32(A[i]) + T.float32(B[i]))
    """
    return rewrite(tree, _legalize)


def _legalize(node: Node) -> Any:
    match node:
        case Cast(value, dtype):
            return _convert(value, dtype)
        case Call("reinterpret", (value,)) if "bool" in (node.dtype.kind, value.dtype.kind):
            return build.cast(value, node.dtype)
        case Call(op, args) if args and INTRINSICS[op].result is not Result.GIVEN:
            if is_narrow_float(args[0].dtype):
                wide = build.call(op, *(_convert(arg, dtypes.float32) for arg in args))
                return _convert(wide, node.dtype)
            # A vector holds true as -1, which would order before false.
            if args[0].dtype.kind == "bool" and op in _ORDERINGS:
                return build.call(op, *(build.cast(arg, dtypes.int32) for arg in args))
            return build.fold(node)
    return node


def _convert(value: Expr, dtype: DType) -> Expr:
    source = value.dtype
    if source == dtype:
        return value
    if is_narrow_float(source):
        return _convert(build.cast(value, dtypes.float32), dtype)
    if is_narrow_float(dtype) and source != dtypes.float32:
        # An integer that float32 rounds is beyond the range of the floats with a narrower exponent.
        if source.bits <= 16 or (source.is_integer and dtype.max_value < 2**24):
            value = build.cast(value, dtypes.float32)
        else:
            value = Call("round_to_odd", (build.cast(value, dtypes.float64),), dtypes.float32)
    return build.cast(value, dtype)


def lower_private_atomics(tree: _Tree, scopes: Container[Scope]) -> _Tree:
    """Update memory of these scopes, which one worker has to itself, with plain loads and stores.

    Before:  T.atomic_add(S[i], v)
    After:   S[i] = S[i] + v
    """

    def rule(node: Node) -> Any:
        if not isinstance(node, Atomic) or node.buffer.scope not in scopes:
            return node
        binds: list[Bind] = []

        def once(name: str, value: Expr) -> Expr:
            if not any(isinstance(each, BufferLoad) for each in walk(value)):
                return value
            binds.append(Bind(build.var(name, value.dtype), value, span=node.span))
            return binds[-1].var

        indices = tuple(once("index", index) for index in node.indices)
        old: Expr = BufferLoad(node.buffer, indices)
        if node.previous is not None:
            binds.append(Bind(node.previous, old, span=node.span))
            old = node.previous
        return (
            *binds,
            BufferStore(node.buffer, indices, updated(node.op, old, node.value), span=node.span),
        )

    return rewrite(tree, rule)
