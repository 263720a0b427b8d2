"""Statements that only some threads or iterations run, but whose names all of them need."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import Allocate, Atomic, Bind, Body, BufferLoad, BufferStore, Expr, If, Scope, build


def masked_result(node: Atomic | Bind, mask: Expr) -> Body:
    """Run `node` only where `mask` holds. Elsewhere the name that it binds is 0."""
    var, span = node.previous if isinstance(node, Atomic) else node.var, node.span
    assert var is not None
    result, inner = build.buffer(f"{var.name}_result", (), var.dtype, Scope.VAR), replace(var)
    renamed = replace(node, previous=inner) if isinstance(node, Atomic) else replace(node, var=inner)
    taken = renamed, BufferStore(result, (), inner, span=span)
    return (
        Allocate(result, span=span),
        BufferStore(result, (), build.const(0, var.dtype), span=span),
        *(taken if mask == build.TRUE else [If(mask, taken, span=span)]),
        Bind(var, BufferLoad(result, ()), span=span),
    )
