"""Rewrite the operations that a CPU lacks in terms of those that it has."""

from __future__ import annotations

from typing import Any, TypeVar

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.cpu.printer import is_half
from tilery.dtypes import DType
from tilery.errors import CompileError, Span
from tilery.ir import (
    Atomic,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Expr,
    Node,
    PrimFunc,
    Scope,
    build,
)
from tilery.ir.intrinsics import INTRINSICS, Result
from tilery.ir.traversal import Tree, rewrite, walk
from tilery.passes.guard_accesses import guard_body

_Tree = TypeVar("_Tree", bound=Tree)
_ORDERINGS = ("lt", "le", "gt", "ge")


def refuse_unsupported_types(tree: _Tree) -> _Tree:
    span: Span | None = None
    for node in walk(tree):
        span = node.span or span
        if isinstance(node, Expr | Buffer) and (
            node.dtype.lanes > 1 or (node.dtype.is_float and node.dtype.bits < 16)
        ):
            raise CompileError(
                f"the CPU target does not support the dtype {node.dtype}",
                hint="use float16, bfloat16, float32, float64, an integer type or bool",
                span=span,
            )
    return tree


def legalize_arithmetic(tree: _Tree) -> _Tree:
    """Compute halves in float32, rounding after each operation.

    Before:  C[i] = A[i] + B[i]
    After:   C[i] = T.float16(T.float32(A[i]) + T.float32(B[i]))
    """
    return rewrite(tree, _legalize)


def legalize_host(body: Body) -> Body:
    """All that scalar code outside a launch needs before it is printed."""
    return guard_body(legalize_arithmetic(refuse_unsupported_types(body)), Analyzer())


def _legalize(node: Node) -> Any:
    match node:
        case Cast(value, dtype):
            return _convert(value, dtype)
        case Call("reinterpret", (value,), dtype) if "bool" in (dtype.kind, value.dtype.kind):
            return build.cast(value, dtype)
        case Call(op, args) if args and INTRINSICS[op].result is not Result.GIVEN:
            if is_half(args[0].dtype):
                wide = build.call(op, *(_convert(arg, dtypes.float32) for arg in args))
                return _convert(wide, node.dtype)
            # A vector holds true as -1, which would order before false.
            if args[0].dtype.kind == "bool" and op in _ORDERINGS:
                return build.call(op, *(build.cast(arg, dtypes.int32) for arg in args))
            return build.fold(node)
    return node


def _convert(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if is_half(value.dtype):
        return _convert(build.cast(value, dtypes.float32), dtype)
    if is_half(dtype) and value.dtype != dtypes.float32:
        if value.dtype.bits <= 16:
            value = build.cast(value, dtypes.float32)
        else:
            value = Call("round_to_odd", (build.cast(value, dtypes.float64),), dtypes.float32)
    return build.cast(value, dtype)


def lower_block_atomics(func: PrimFunc) -> PrimFunc:
    """Update on-chip memory with plain loads and stores, since one worker runs the whole block.

    Before:  T.atomic_add(S[i], v)
    After:   S[i] = S[i] + v
    """

    def rule(node: Node) -> Any:
        if not isinstance(node, Atomic) or node.buffer.scope is Scope.GLOBAL:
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
            BufferStore(node.buffer, indices, build.call(node.op, old, node.value), span=node.span),
        )

    return rewrite(func, rule)
