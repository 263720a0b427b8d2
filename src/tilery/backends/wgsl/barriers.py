"""Barriers as WGSL wants them: under provably uniform conditions, and one for each kind of memory."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.dtypes import int32
from tilery.ir import (
    AddressOf,
    Allocate,
    Bind,
    Body,
    Break,
    Buffer,
    BufferStore,
    Call,
    Evaluate,
    Expr,
    For,
    If,
    Launch,
    Node,
    PrimFunc,
    Scope,
    Section,
    Stmt,
    While,
    build,
)
from tilery.ir.effects import memory_read, memory_written
from tilery.ir.traversal import Tree, rewrite, walk
from tilery.passes.simplify import escaping_jumps
from tilery.passes.variance import Variance


def _is_barrier(node: Node) -> bool:
    return isinstance(node, Evaluate) and node.call.op == "sync_threads"


def _holds_barrier(tree: Tree) -> bool:
    return any(map(_is_barrier, walk(tree)))


def fence_global_memory(func: PrimFunc) -> PrimFunc:
    """Have a barrier order global memory too, where one tensor is written on one side and used on the other.

    Before:  B[tx] = 1; T.sync_threads(); C[tx] = B[0]
    After:   B[tx] = 1; sync_global(); T.sync_threads(); C[tx] = B[0]

    A block of one thread needs no barrier.
    """
    launch = launch_of(func)
    if launch.threads == (1, 1, 1):
        return with_launch(func, rewrite(launch, lambda node: () if _is_barrier(node) else node))
    tensors = {param.data for param in func.params if isinstance(param, Buffer)}
    writes = [memory_written(node) & tensors for node in launch.body]
    uses = [written | memory_read(node) for node, written in zip(launch.body, writes, strict=True)]
    fence = Evaluate(Call("sync_global", (), int32))
    body: list[Stmt] = []
    for at, node in enumerate(launch.body):
        needs_fence = _holds_barrier(node) and any(
            set().union(*earlier[: at + 1]) & set().union(*later[at:])
            for earlier, later in ((writes, uses), (uses, writes))
        )
        body += (
            rewrite((node,), lambda part: (fence, part) if _is_barrier(part) else part)
            if needs_fence
            else (node,)
        )
    return with_launch(func, replace(launch, body=tuple(body)))


def prove_uniformity(func: PrimFunc) -> PrimFunc:
    """Pass through shared memory each condition around a barrier that is uniform, but not by WGSL's rules.

    Before:  if S[0] > 0: T.sync_threads()
    After:   if tx == 0: agreed[0] = S[0] > 0
             if load_uniform(agreed[0]): T.sync_threads()
    """
    launch = launch_of(func)
    if not _holds_barrier(launch):
        return func
    prover = _Prover(launch)
    body = prover.body(launch.body, in_loop=False, barrier_follows=False)
    return with_launch(func, replace(launch, body=(Allocate(prover.cell), *body))) if prover.is_used else func


class _Doubts(Variance):
    """WGSL trusts no memory that can be written, and our helpers for floats read some."""

    def __init__(self, launch: Launch) -> None:
        self._written = memory_written(launch)
        super().__init__(launch)

    def varies(self, tree: Tree) -> bool:
        return super().varies(tree) or any(
            (isinstance(node, Expr) and node.dtype.is_float)
            or (isinstance(node, Buffer) and node.scope is not Scope.VAR and node.data in self._written)
            for node in walk(tree)
        )


class _Prover:
    def __init__(self, launch: Launch) -> None:
        self.cell = build.buffer("agreed", (1,), int32, Scope.SHARED)
        self.is_used = False
        self._doubts = _Doubts(launch)
        indices: list[Expr] = [
            var for var, extent in zip(launch.thread_vars, launch.threads, strict=True) if extent > 1
        ]
        self._is_first = build.call("eq", reduce(lambda a, b: build.call("bit_or", a, b), indices), 0)

    def body(self, body: Body, in_loop: bool, barrier_follows: bool) -> Body:
        """The flags say that the innermost loop holds a barrier, and that its iteration has one left."""
        done: list[Stmt] = []
        for node in reversed(body):
            done[:0] = self._statement(node, in_loop, barrier_follows)
            barrier_follows = barrier_follows or _holds_barrier(node)
        return tuple(done)

    def _statement(self, node: Stmt, in_loop: bool, barrier_follows: bool) -> Body:
        jumps = escaping_jumps(node) if in_loop else []
        if not (_holds_barrier(node) or any(barrier_follows or isinstance(jump, Break) for jump in jumps)):
            return (node,)
        before: list[Stmt] = []
        match node:
            case Section(_, body):
                node = replace(node, body=self.body(body, in_loop, barrier_follows))
            case If(condition, then_body, else_body):
                arms: Any = (self.body(arm, in_loop, barrier_follows) for arm in (then_body, else_body))
                node = If(self._agreed(condition, before), *arms, span=node.span)
            case For(_, start, stop, body):
                start, stop = self._agreed(start, before), self._agreed(stop, before)
                node = replace(node, start=start, stop=stop, body=self.body(body, True, False))
            case While(condition, body):
                condition, body = self._agreed(condition, before), self.body(body, True, False)
                if before:
                    condition, body = (
                        build.TRUE,
                        (*before, If(build.call("not", condition), (Break(),)), *body),
                    )
                return (While(condition, body, span=node.span),)
        return (*before, node)

    def _agreed(self, value: Expr, before: list[Stmt]) -> Expr:
        if not self._doubts.varies(value):
            return value
        self.is_used = True
        first, agreed = (build.const(0, int32),), build.var("agreed", int32)
        before.append(If(self._is_first, (BufferStore(self.cell, first, build.cast(value, int32)),)))
        before.append(Bind(agreed, Call("load_uniform", (AddressOf(self.cell, first),), int32)))
        return build.cast(agreed, value.dtype)
