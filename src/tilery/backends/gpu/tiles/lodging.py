"""Lets a large fragment stay in shared memory for just the statements that need it there."""

from __future__ import annotations

from dataclasses import replace

from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.tiles.homes import scratch_budget, uses_outside_registers
from tilery.backends.gpu.tiles.places import Places
from tilery.backends.gpu.touches import synchronizes_itself
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    Copy,
    DeclBuffer,
    For,
    Gemm,
    If,
    Node,
    PrimFunc,
    Scope,
    Stmt,
    While,
    build,
)
from tilery.ir.effects import memory_written
from tilery.ir.storage import static_bytes
from tilery.ir.traversal import free_vars, map_children, substitute, walk
from tilery.passes.remarks import remark
from tilery.passes.scoped import analyzer_for
from tilery.passes.simplify import escaping_jumps
from tilery.passes.variance import Variance


def lodge_fragments(func: PrimFunc, model: GpuModel) -> PrimFunc:
    """Elsewhere it is then in registers, and its shared memory is free for other tiles.

    Before:  T.gemm(A, B, C); D[tx] = C[tx, P[tx]]
    After:   T.gemm(A, B, C); S = T.alloc_shared(...); T.copy(C, S); D[tx] = S[tx, P[tx]]
    """
    launch = launch_of(func)
    if launch.thread_level or free_vars(launch.body).keys().isdisjoint(launch.thread_vars):
        return func
    nodes = list(walk(launch.body))
    sums = {node.c.buffer for node in nodes if isinstance(node, Gemm)}
    viewed = {node.buffer.data for node in nodes if isinstance(node, DeclBuffer)}
    fragments = [
        node.buffer
        for node in nodes
        if isinstance(node, Allocate)
        and node.buffer.scope is Scope.FRAGMENT
        and node.buffer.data not in viewed
        and (node.buffer in sums or (static_bytes(node.buffer) or 0) > scratch_budget(model))
    ]
    if not fragments or synchronizes_itself(launch):  # A copy would make its roles wait for each other.
        return func
    places = Places(launch, analyzer_for(func), model)
    body, forced = launch.body, uses_outside_registers(launch.body, places)
    for fragment in (each for each in fragments if each.data in forced):
        lodged = _lodged(body, fragment, forced[fragment.data], places.start.variance)
        if fragment.data not in (left := uses_outside_registers(lodged, places)):
            remark(
                f"{fragment.name} passes through shared memory, since each thread decides what it uses of it",
                forced[fragment.data][0].span,
            )
            body, forced = lodged, forced | left
    return with_launch(func, replace(launch, body=body))


def _lodged(body: Body, fragment: Buffer, uses: list[Stmt], variance: Variance) -> Body:
    def visit(node: Node) -> Node | Body:
        if not isinstance(node, Stmt) or not any(
            part in uses for part in walk(node) if isinstance(part, Stmt)
        ):
            return node
        if any(
            (isinstance(part, Gemm) and part.c.buffer == fragment) or part == Allocate(fragment)
            for part in walk(node)
        ):
            return map_children(node, visit) if _is_uniform(node, variance) else node
        if escaping_jumps(node):
            return node
        tile = build.buffer(f"{fragment.name}_shared", fragment.shape, fragment.dtype, Scope.SHARED)
        here, there = build.whole(fragment), build.whole(tile)
        return (
            Allocate(tile, span=node.span),
            Copy(here, there, span=node.span),
            substitute(node, {fragment: tile}),
            *[Copy(there, here, span=node.span)] * (fragment.data in memory_written(node)),
        )

    return map_children(body, visit)


def _is_uniform(node: Stmt, variance: Variance) -> bool:
    if isinstance(node, If):
        return not variance.varies(node.condition)
    return isinstance(node, For | While) and not variance.loop_diverges(node)
