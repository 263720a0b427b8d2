"""`T.Pipelined` as several stages of asynchronous copies."""

from __future__ import annotations

from dataclasses import replace

from tilery import dtypes
from tilery.arith.analyzer import reads_memory
from tilery.backends.cuda.tiles.code import instruction
from tilery.backends.cuda.tiles.lookahead import Lookahead, rewrite_pipelined
from tilery.backends.cuda.tiles.stages import StagedTiles
from tilery.backends.gpu.model import GpuModel
from tilery.ir import Bind, Body, Copy, CopyMode, Evaluate, Expr, For, If, LoopKind, PrimFunc, build
from tilery.ir.traversal import fresh_copy, rewrite, substitute
from tilery.passes.simplify import simplify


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
    pipelined = rewrite_pipelined(func, model.max_shared_bytes, _pipeline)
    return func if pipelined == func else simplify(pipelined)


def _pipeline(found: Lookahead) -> Body:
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
        copies = tiles.at(substitute(fresh_copy(producer), {loop.var: step}), stage(step))
        # An empty group counts too, so that the wait always leaves the same number pending.
        return If(build.call("lt", step, stop), copies, span=span), effect("async_commit")

    start, stop = once("start", loop.start), once("stop", loop.stop)
    producer = rewrite(
        found.producer, lambda node: replace(node, mode=CopyMode.ASYNC) if isinstance(node, Copy) else node
    )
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
