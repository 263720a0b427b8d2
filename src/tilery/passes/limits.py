"""Keeps what a kernel asks for within the limits of docs/limits.md, before any work is spent on it."""

from __future__ import annotations

import math
from dataclasses import replace

from tilery.errors import CompileError
from tilery.ir import Allocate, Buffer, For, Launch, LoopKind, Node, PrimFunc, Scope, Stmt, build
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import children, map_children, walk
from tilery.passes.remarks import remark

MAX_THREADS = 1 << 16
MAX_TILE_BYTES = 1 << 32  # of one block
MAX_THREAD_BYTES = 512 << 10  # of one thread of a GPU; it is CUDA's limit
MAX_FRAGMENT_ELEMENTS = 1 << 20  # on a GPU, where layouts are checked element by element
MAX_UNROLLED_STATEMENTS = 4096


def check_limits(func: PrimFunc) -> PrimFunc:
    for launch in walk(func):
        if not isinstance(launch, Launch) or launch.trusted:
            continue
        if (threads := math.prod(launch.threads)) > MAX_THREADS:
            raise CompileError(
                f"this kernel has {threads} threads in a block, but the limit on any target is {MAX_THREADS}",
                hint="pass fewer as threads= to T.Kernel, and use more blocks",
                span=launch.span,
            )
        sizes = {tile: _bytes(tile) * (threads if is_per_thread(tile) else 1) for tile in _tiles(launch)}
        _check_total(sizes, MAX_TILE_BYTES, "of tiles in a block", "any target")
    return func


def check_thread_memory(launch: Launch, target_name: str) -> None:
    """A GPU deals a fragment out among the threads, and keeps each share beside the thread's own arrays."""
    threads = math.prod(launch.threads)
    sizes = {
        tile: _bytes(tile) // (1 if is_per_thread(tile) else threads)
        for tile in _tiles(launch)
        if tile.scope is not Scope.SHARED
    }
    _check_total(sizes, MAX_THREAD_BYTES, "of fragments and local arrays in a thread", target_name)
    for tile in sizes:
        if (count := _bytes(tile) // tile.dtype.bytes) > MAX_FRAGMENT_ELEMENTS:
            raise CompileError(
                f"a fragment has at most {MAX_FRAGMENT_ELEMENTS} elements on {target_name}, "
                f"but {tile.name} has {count}",
                hint="loop over smaller tiles",
                span=tile.span,
            )


def _tiles(launch: Launch) -> list[Buffer]:
    return [node.buffer for node in walk(launch.body) if isinstance(node, Allocate)]


def _bytes(tile: Buffer) -> int:
    return math.prod(build.as_int(size) or 0 for size in tile.shape) * tile.dtype.bytes


def _check_total(sizes: dict[Buffer, int], limit: int, what: str, where: str) -> None:
    if (total := sum(sizes.values())) > limit:
        largest = max(sizes, key=sizes.__getitem__)
        raise CompileError(
            f"this kernel has {total} bytes {what}, but the limit on {where} is {limit}; "
            f"{largest.name} takes {sizes[largest]}",
            hint="loop over smaller tiles, or keep the data in a tensor from T.alloc_global",
            span=largest.span,
        )


def limit_unrolling(func: PrimFunc) -> PrimFunc:
    """Keep as loops the outer ones of those that a device compiler would take minutes to unroll.

    Before:  for i in T.unroll(1000): for j in T.unroll(30): total += A[i + j]
    After:   for i in T.serial(1000): for j in T.unroll(30): total += A[i + j]
    """
    written_out: dict[int, int] = {}  # statements, by the id of a node of the result

    def visit(node: Node) -> Node:
        if not isinstance(node, Stmt):
            return node
        node = map_children(node, visit)
        count = sum(written_out[id(child)] for child in children(node) if isinstance(child, Stmt)) or 1
        if isinstance(node, For) and node.kind is LoopKind.UNROLL:
            trips = max((build.as_int(node.stop) or 0) - (build.as_int(node.start) or 0), 1)
            if trips * count <= MAX_UNROLLED_STATEMENTS:
                count *= trips
            else:
                message = f"this loop is not unrolled: it would exceed {MAX_UNROLLED_STATEMENTS} statements"
                remark(message, node.span)
                node = replace(node, kind=LoopKind.SERIAL)
        written_out[id(node)] = count
        return node

    return replace(func, body=map_children(func.body, visit))
