"""Where per-thread memory lives once threads are loop iterations: inside one, or in an array of copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilery.ir import (
    Allocate,
    Atomic,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    DeclBuffer,
    Expr,
    For,
    If,
    Node,
    Parallel,
    PointerType,
    Scope,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.effects import memory_read
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import defined_vars, free_vars, map_children, rewrite, substitute, walk
from tilery.passes.simplify import escaping_jumps


def privatize(body: Body) -> Body:
    """Give each `Parallel` iteration its own copy of per-thread memory that carries nothing in or out.

    Before:  v = T.alloc_var(...); for i in T.Parallel(n): v = A[i]; B[i] = v * v
    After:   for i in T.Parallel(n): v = T.alloc_var(...); v = A[i]; B[i] = v * v
    """
    viewed = {node.buffer.data for node in walk(body) if isinstance(node, DeclBuffer)}
    loops = [node for node in walk(body) if isinstance(node, Parallel)]
    inner = {node.buffer.data for loop in loops for node in walk(loop) if isinstance(node, Allocate)}
    read_outside = memory_read(
        rewrite(body, lambda node: replace(node, body=()) if isinstance(node, Parallel) else node)
    )
    uses = [(loop, free_vars(loop)) for loop in loops]
    private = {
        buffer.data: buffer
        for buffer in (node.buffer for node in walk(body) if isinstance(node, Allocate))
        if is_per_thread(buffer)
        and not any(buffer.data in group for group in (viewed, inner, read_outside))
        and not any(buffer.data in used and _scan(loop.body, buffer)[0] for loop, used in uses)
    }

    def rule(node: Node) -> Any:
        if not isinstance(node, Parallel):
            return node
        buffers = [private[var] for var in free_vars(node) if var in private]
        loop = replace(node, body=(*(Allocate(buffer, span=node.span) for buffer in buffers), *node.body))
        return substitute(loop, {buffer.data: replace(buffer.data) for buffer in buffers})

    return rewrite(body, rule) if private else body


def _scan(body: Body, buffer: Buffer) -> tuple[bool, bool]:
    """Whether `body` may read what `buffer` held before it, and whether it overwrites all of that."""
    for node in body:
        if isinstance(node, If):
            branches = [_scan(branch, buffer) for branch in (node.then_body, node.else_body)]
            reads = buffer.data in memory_read(node.condition) or any(branch[0] for branch in branches)
            overwrites = all(branch[1] for branch in branches)
        elif isinstance(node, For | While):
            reads = buffer.data in memory_read(replace(node, body=())) or _scan(node.body, buffer)[0]
            overwrites = _fills(node, buffer, ())
        else:
            reads, overwrites = buffer.data in memory_read(node), _fills(node, buffer, ())
        if reads or overwrites:
            return reads, overwrites
    return False, False


def _fills(node: Stmt, buffer: Buffer, loops: tuple[For, ...]) -> bool:
    if isinstance(node, For):
        return not escaping_jumps(node.body) and any(
            _fills(inner, buffer, (*loops, node)) for inner in node.body
        )
    if not isinstance(node, BufferStore) or node.buffer != buffer:
        return False
    swept = [
        (index, size)
        for index, size in zip(node.indices, buffer.shape, strict=True)
        if size != build.index(1)
    ]
    ranges = {(loop.var, loop.stop) for loop in loops if loop.start == build.index(0)}
    return len(swept) == len(loops) == len(ranges) and ranges == set(swept)


def place_per_thread(
    body: Body, varying: set[Var], is_thread_loop: Callable[[Node], bool], threads: Sequence[tuple[Var, Expr]]
) -> Body:
    """Make varying names and memory survive from one thread loop to the next.

    Every thread loop counts with the variables of `threads`, the contiguous one last.
    """
    body = _names_to_memory(body, varying, is_thread_loop)
    body = privatize(_sink_allocations(body, varying))
    inner = {
        var
        for loop in walk(body)
        if is_thread_loop(loop)
        for node in walk(loop)
        for var in defined_vars(node)
    }
    copies: dict[Var, Var] = {}
    for node in walk(body):
        if isinstance(node, Allocate) and node.buffer.data in varying - inner:
            data = node.buffer.data
            assert isinstance(data.type, PointerType)
            copies[data] = Var(data.name, replace(data.type, storage_scope=Scope.LOCAL))
    counters, extents = (tuple(column) for column in zip(*threads, strict=True))

    def rule(node: Node) -> Node:
        if (
            isinstance(node, BufferLoad | BufferStore | Atomic | Allocate | DeclBuffer)
            and node.buffer.data in copies
        ):
            data = node.buffer.data
            buffer = replace(node.buffer, data=copies[data], shape=extents + node.buffer.shape)
            if isinstance(node, Allocate | DeclBuffer):
                return replace(node, buffer=buffer)
            return replace(node, buffer=buffer, indices=counters + node.indices)
        return node

    return rewrite(body, rule)


def _names_to_memory(body: Body, varying: set[Var], is_thread_loop: Callable[[Node], bool]) -> Body:
    """Turn each name that one thread loop binds and another uses into a variable in memory."""
    loops = [node for node in walk(body) if is_thread_loop(node)]
    wanted = {var for loop in loops for var in free_vars(loop)}
    homes: dict[Var, Buffer] = {}

    def rule(node: Node) -> Any:
        if not is_thread_loop(node):
            return map_children(node, rule) if isinstance(node, Stmt) else node
        node = substitute(node, {var: BufferLoad(home, ()) for var, home in homes.items()})
        if not isinstance(node, Parallel):
            return node
        statements: list[Stmt] = []
        allocations: list[Stmt] = []
        for statement in node.body:
            statements.append(statement)
            for var in defined_vars(statement):
                if isinstance(statement, Bind | Atomic) and var in wanted:
                    home = homes[var] = build.buffer(var.name, (), var.dtype, Scope.VAR)
                    varying.add(home.data)
                    allocations.append(Allocate(home, span=statement.span))
                    statements.append(BufferStore(home, (), var, span=statement.span))
        return (*allocations, replace(node, body=tuple(statements)))

    return map_children(body, rule)


def _sink_allocations(body: Body, varying: set[Var]) -> Body:
    """Move an allocation into the thread loop beside it, if that is its only user."""
    users: defaultdict[Var, list[Stmt]] = defaultdict(list)
    for node in body:
        if not isinstance(node, Allocate):
            for var in free_vars(node):
                users[var].append(node)
    sunk: defaultdict[int, list[Stmt]] = defaultdict(list)
    result: list[Stmt] = []
    for node in body:
        if isinstance(node, Allocate) and node.buffer.data in varying:
            first, *others = users[node.buffer.data] or [node]
            if isinstance(first, Parallel) and not others:
                sunk[id(first)].append(node)
                continue
        if isinstance(node, Parallel):
            node = replace(node, body=(*sunk[id(node)], *node.body))
        elif isinstance(node, For | While):
            node = replace(node, body=_sink_allocations(node.body, varying))
        elif isinstance(node, If):
            branches = (_sink_allocations(branch, varying) for branch in (node.then_body, node.else_body))
            node = If(node.condition, *branches, span=node.span)
        result.append(node)
    return tuple(result)
