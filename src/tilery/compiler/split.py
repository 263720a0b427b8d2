"""Splits a function into a launch plan and one function for each launch."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from tilery.abi.plan import AllocateOutput, Dispatch, Plan
from tilery.compiler.sizes import plan_size_checks
from tilery.errors import CompileError
from tilery.ir import (
    Allocate,
    Assert,
    Atomic,
    Bind,
    Body,
    Break,
    Buffer,
    BufferLoad,
    Continue,
    DeclBuffer,
    Expr,
    For,
    If,
    Launch,
    Node,
    PrimFunc,
    Section,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.effects import memory_written
from tilery.ir.traversal import Tree, free_vars, substitute, walk

# A host value of more nodes than this is computed once and passed, rather than again in each block.
_MAX_INLINED_NODES = 32


def split_host(func: PrimFunc, outputs: tuple[int, ...]) -> tuple[Plan, list[PrimFunc]]:
    """The plan, and the function of each launch. `func` has had its indices widened.

    A launch's function takes global buffers, then scalars. Its body declares the views that it uses and
    then holds the `Launch`. Statements outside any `T.Kernel` that write memory become launches of one
    thread, so that the host never stores.
    """
    checks = plan_size_checks(func, outputs)
    body = func.body if _count_launches(func.body) else (_single_thread(func.body),)
    splitter = _Splitter(func)
    steps = splitter.body(body)
    tensors = {position: param for position, param in enumerate(func.params) if isinstance(param, Buffer)}
    allocations = tuple(AllocateOutput(tensors[position], position) for position in outputs)
    memory = memory_written(func.body)
    written = frozenset(position for position, param in tensors.items() if param.data in memory)
    params = (*func.params, *splitter.outputs)
    outputs += tuple(range(len(func.params), len(params)))
    used = {node.data for node in walk(func.body) if isinstance(node, Buffer)}
    untouched = frozenset(
        at for at, param in tensors.items() if param.strides is None and param.data not in used
    )
    return Plan(
        func.name, params, outputs, written, checks, allocations + steps, untouched
    ), splitter.launches


def _count_launches(tree: Tree) -> int:
    return sum(isinstance(node, Launch) for node in walk(tree))


def _loads(tree: Tree) -> bool:
    return any(isinstance(node, BufferLoad) for node in walk(tree))


def _single_thread(body: Body) -> Launch:
    threads = tuple(build.var(name) for name in ("tx", "ty", "tz"))
    span = body[0].span if body else None
    return Launch((build.var("block"),), (build.index(1),), threads, (1, 1, 1), body, span=span)


def _jumps_out(statement: Stmt) -> bool:
    if isinstance(statement, If):
        return any(map(_jumps_out, statement.then_body + statement.else_body))
    return isinstance(statement, Break | Continue)


def _runs_on_host(statement: Stmt) -> bool:
    if isinstance(statement, Bind | Assert | Allocate | DeclBuffer) or _jumps_out(statement):
        return True
    if isinstance(statement, If) and all(map(_runs_on_host, statement.then_body + statement.else_body)):
        return True
    return any(isinstance(node, Launch | Allocate) for node in walk(statement))


class _Splitter:
    def __init__(self, func: PrimFunc) -> None:
        self.launches: list[PrimFunc] = []
        self.outputs: list[Buffer] = []  # those that the body allocates, which follow the parameters
        self._func = func
        self._has_one_launch = _count_launches(func.body) <= 1
        self._inlines = not any(isinstance(node, Launch) and node.trusted for node in walk(func.body))
        self._owners = {param.data: param for param in func.params if isinstance(param, Buffer)}
        self._views: list[DeclBuffer] = []
        self._replacements: dict[Any, Any] = {}

    def body(self, body: Body) -> Body:
        steps: list[Stmt] = []
        for on_host, group in itertools.groupby(body, _runs_on_host):
            for statement in group if on_host else [self._wrapped(tuple(group), body)]:
                steps += self._statement(statement)
        return tuple(steps)

    def _wrapped(self, statements: Body, around: Body) -> Launch:
        for statement in statements:
            if isinstance(statement, Atomic) and statement.previous is not None:
                elsewhere = tuple(other for other in around if other not in statements)
                if statement.previous in free_vars(elsewhere):
                    raise CompileError(
                        "the previous value of an atomic operation outside T.Kernel cannot be passed on",
                        hint="move the operation into the T.Kernel that uses the value",
                        span=statement.span,
                    )
        return _single_thread(statements)

    def _here(self, tree: Any) -> Any:
        return substitute(tree, self._replacements)

    def _statement(self, node: Stmt) -> list[Stmt]:
        match node:
            case Launch():
                return self._launch(self._here(node))
            case Bind(var, value):
                value = self._here(value)
                # The launch's simplifier can then relate the value to the sizes that it comes from.
                if (
                    var.dtype.is_integer
                    and self._inlines
                    and not _loads(value)
                    and len(list(walk(value))) <= _MAX_INLINED_NODES
                ):
                    self._replacements[var] = value
                    return []
                return [replace(node, value=value)]
            case Allocate() | DeclBuffer():
                return self._declare(node)
            case If(condition, then_body, else_body):
                return [If(self._here(condition), self.body(then_body), self.body(else_body), span=node.span)]
            case For(_, start, stop, body):
                return [replace(node, start=self._here(start), stop=self._here(stop), body=self.body(body))]
            case While(condition, body):
                return [While(self._here(condition), self.body(body), span=node.span)]
            case Section(_, body):
                return list(self.body(body))
        return [self._here(node)]

    def _read_once(self, sizes: tuple[Expr, ...], name: str, steps: list[Stmt]) -> tuple[Expr, ...]:
        """Name the sizes that are loaded from memory, which later launches may change."""
        named = {size: build.var(name, size.dtype) for size in sizes if _loads(size)}
        steps += [Bind(var, size) for size, var in named.items()]
        return tuple(named.get(size, size) for size in sizes)

    def _declare(self, node: Allocate | DeclBuffer) -> list[Stmt]:
        steps: list[Stmt] = []
        buffer: Buffer = self._here(node.buffer)
        # Bindings go by name, and a macro may allocate under the same one twice.
        is_taken = isinstance(node, Allocate) and buffer.name in (each.name for each in self._owners.values())
        buffer = replace(
            buffer,
            name=f"{buffer.name}_{len(self._owners)}" if is_taken else buffer.name,
            shape=self._read_once(buffer.shape, f"{buffer.name}_size", steps),
            strides=buffer.strides and self._read_once(buffer.strides, f"{buffer.name}_stride", steps),
        )
        self._replacements[node.buffer] = buffer
        node = replace(node, buffer=buffer)
        if isinstance(node, Allocate):
            self._owners[buffer.data] = buffer
        else:
            self._views.append(node)
        is_valid = build.all_of(build.call("ge", size, 0) for size in buffer.shape + (buffer.strides or ()))
        if is_valid != build.TRUE:
            steps.append(Assert(is_valid, f"{buffer.name} has a negative size", span=node.span))
        if isinstance(node, Allocate) and node.is_output:
            self.outputs.append(buffer)
            return [*steps, AllocateOutput(buffer, len(self._func.params) + len(self.outputs) - 1)]
        return [*steps, node]

    def _launch(self, launch: Launch) -> list[Stmt]:
        steps: list[Stmt] = []
        launch = replace(launch, grid=self._read_once(launch.grid, "blocks", steps))
        used = {node for node in walk(launch) if isinstance(node, Buffer)}
        views = tuple(view for view in self._views if view.buffer in used)
        free = free_vars((*views, launch))

        # A function's only launch keeps the function's whole signature.
        wanted: dict[Node, None] = dict.fromkeys(self._func.params if self._has_one_launch else ())
        buffers = [owner for owner in self._owners.values() if owner.data in free or owner in wanted]
        in_meta = {size for buffer in buffers for size in buffer.shape + (buffer.strides or ())}
        needed = free | free_vars(tuple(buffers))
        declared = [param for param in self._func.params if isinstance(param, Var)]
        scalars = [param for param in declared if param in wanted or param in needed]
        scalars += [
            var for var in needed if var not in self._owners and var not in in_meta and var not in declared
        ]

        params: tuple[Buffer | Var, ...] = (*buffers, *scalars)
        self.launches.append(PrimFunc(self._func.name, params, (*views, launch), span=self._func.span))
        return [*steps, Dispatch(len(self.launches) - 1, params, launch.grid, span=launch.span)]
