"""`T.Pipelined` as several stages of asynchronous copies."""

from __future__ import annotations

from dataclasses import replace

from tilery import dtypes
from tilery.arith.analyzer import reads_memory
from tilery.backends.cuda.tiles.code import instruction
from tilery.backends.cuda.tiles.gathers import asynchronous_gather
from tilery.backends.cuda.tiles.lookahead import Lookahead, rewrite_pipelined
from tilery.backends.cuda.tiles.stages import StagedTiles
from tilery.backends.gpu.groups import launch_of
from tilery.backends.gpu.model import GpuModel
from tilery.ir import (
    Bind,
    Body,
    Buffer,
    Copy,
    CopyMode,
    Evaluate,
    Expr,
    For,
    If,
    LoopKind,
    Node,
    Parallel,
    PrimFunc,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import accesses, memory_written
from tilery.ir.traversal import fresh_copy, rewrite, substitute
from tilery.passes.scoped import analyzer_for, inside, throughout
from tilery.passes.simplify import escaping_jumps, simplify


def pipeline_copies(func: PrimFunc, model: GpuModel) -> PrimFunc:
    """Begin the copies of a pipelined loop `stages - 1` iterations early, each into a stage of its tile.

    Before:  for k in T.Pipelined(n, num_stages=3): T.copy(A[k], S); use(S)
    After:   for k in T.unroll(2):
                 if k < n: T.async_copy(A[k], S[k])
                 T.ptx_commit_group()
             for k in T.serial(n):
                 T.ptx_wait_group(1)
                 if k + 2 < n: T.async_copy(A[k + 2], S[(k + 2) % 3])
                 T.ptx_commit_group()
                 use(S[k % 3])
             T.ptx_wait_group(0)

    The one barrier that follows the wait both publishes this stage and frees the one before it.
    """
    launch = launch_of(func)
    known = throughout(launch.body, inside(launch, analyzer_for(func)))
    arrays = (param for param in func.params if isinstance(param, Buffer))
    aligned = {array.data for place, array in enumerate(arrays) if place not in model.unaligned}

    def asynchronous(node: Node) -> Node:
        if isinstance(node, Parallel):
            return asynchronous_gather(node, known, model.vector_bytes, aligned)
        return replace(node, mode=CopyMode.ASYNC) if isinstance(node, Copy) else node

    def rule(found: Lookahead) -> Body | None:
        found = replace(found, producer=rewrite(found.producer, asynchronous))
        return _in_stages(found) if found.stages > 1 else _in_one_stage(found) if found.consumer else None

    pipelined = rewrite_pipelined(func, model.max_shared_bytes, rule)
    return func if pipelined == func else simplify(pipelined)


def _in_one_stage(found: Lookahead) -> Body:
    """An iteration begins all of its copies, and waits for each just before it needs it."""
    span, tiles = found.loop.span, StagedTiles(found)
    producer, consumer = (
        tiles.at(half, build.index(0)) for half in (fresh_copy(found.producer), found.consumer)
    )
    body: list[Stmt] = []
    pending: list[set[Var]] = []
    for node in producer:
        body.append(node)
        if written := memory_written(node):
            body.append(replace(instruction("async_commit"), span=span))
            pending.append(written)
    for place, node in enumerate(consumer, 1):
        used = {access.buffer.data for access in accesses(node)}
        is_last = place == len(consumer) or escaping_jumps(node)
        needed = [count for count, tiles in enumerate(pending, 1) if is_last or tiles & used]
        if needed:
            del pending[: needed[-1]]
            body.append(replace(instruction("async_wait", len(pending)), span=span))
        body.append(node)
    return (
        *tiles.declarations,
        replace(found.loop, body=tuple(body), kind=LoopKind.SERIAL, stages=0),
    )


def _in_stages(found: Lookahead) -> Body:
    loop, distance, tiles = found.loop, found.stages - 1, StagedTiles(found)
    span = loop.span
    setup: list[Bind] = []

    def once(name: str, bound: Expr) -> Expr:
        if not reads_memory(bound):
            return bound
        setup.append(Bind(build.var(name, bound.dtype), bound, span=span))
        return setup[-1].var

    def effect(op: str, *args: int) -> Evaluate:
        return replace(instruction(op, *args), span=span)

    def stage(step: Expr) -> Expr:
        return build.call("floormod", build.cast(build.call("sub", step, start), dtypes.int64), found.stages)

    def begin(step: Expr) -> Body:
        copies = tiles.at(substitute(fresh_copy(found.producer), {loop.var: step}), stage(step))
        # An empty group counts too, so that the wait always leaves the same number pending.
        return If(build.call("lt", step, stop), copies, span=span), effect("async_commit")

    start, stop = once("start", loop.start), once("stop", loop.stop)
    early = build.var(loop.var.name, loop.var.dtype)
    ends = build.const(0, early.dtype), build.const(distance, early.dtype)
    body = (
        effect("async_wait", distance - 1),
        *begin(build.call("add", loop.var, distance)),
        *tiles.at(found.consumer, stage(loop.var)),
    )
    return (
        *setup,
        *tiles.declarations,
        For(early, *ends, begin(build.call("add", start, early)), LoopKind.UNROLL, span=span),
        For(loop.var, start, stop, body, span=span),
        effect("async_wait", 0),
    )
