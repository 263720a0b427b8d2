"""Rewrites that leave a function without `T.Kernel` fewer ways to say the same thing."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import (
    Allocate,
    Atomic,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    PrimFunc,
    Scope,
    Stmt,
    build,
)
from tilery.ir.effects import memory_read
from tilery.ir.traversal import defined_vars, free_vars, rewrite, substitute, walk
from tilery.passes.tile_loops import serial_nest, serially


def with_serial_loops(func: PrimFunc) -> PrimFunc:
    """Independence is proved, and not taken from `T.Parallel`."""
    return replace(func, body=serially(func.body))


def with_sizes_written_out(func: PrimFunc) -> PrimFunc:
    """Before:  half = n // 2; S = T.alloc_buffer((half,))
    After:   S = T.alloc_buffer((n // 2,))
    """
    while True:
        sizes = free_vars(tuple(node for node in walk(func.body) if isinstance(node, Buffer)))
        binds = (node for node in walk(func.body) if isinstance(node, Bind) and node.var in sizes)
        bind = next((each for each in binds if each.var.dtype == "int64" and not memory_read(each)), None)
        if bind is None:
            return func
        body = rewrite(func.body, lambda node, gone=bind: () if node == gone else node)  # type: ignore[misc]
        func = replace(func, body=substitute(body, {bind.var: bind.value}))


def split_off_tensors(body: Body) -> tuple[Body, Body]:
    """The allocations of global memory whose sizes `body` does not compute, and the rest of it."""
    inner = {var for node in walk(body) for var in defined_vars(node)}
    tensors = tuple(
        node
        for node in walk(body)
        if isinstance(node, Allocate)
        and node.buffer.scope is Scope.GLOBAL
        and inner.isdisjoint(free_vars(node.buffer.shape))
    )
    return tensors, rewrite(body, lambda node: () if isinstance(node, Allocate) and node in tensors else node)


def with_named_atomics(body: Body) -> Body:
    """The old value of an atomic reaches the host through memory."""
    done: list[Stmt] = []
    for node in body:
        if isinstance(node, Atomic) and node.previous is not None:
            held = build.buffer(node.previous.name, (), node.previous.dtype, Scope.GLOBAL)
            old = build.var(node.previous.name, node.previous.dtype)
            both = (replace(node, previous=old), BufferStore(held, (), old))
            done += [
                Allocate(held),
                *serial_nest([build.var("once")], [build.index(1)], both, node.span),
                Bind(node.previous, BufferLoad(held, ())),
            ]
        else:
            done.append(node)
    return tuple(done)
