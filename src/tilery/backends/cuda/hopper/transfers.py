"""Lowers bulk copies, multicasts and copies between blocks to what one thread issues."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.arith.analyzer import reads_memory
from tilery.backends.cuda.hopper.boxes import TILE_ALIGNMENT, UNIT_BYTES, Boxes, mappable_arrays
from tilery.backends.cuda.tiles.code import instruction, repeated, total
from tilery.backends.cuda.tiles.matrix_moves import bounds_checks, is_multiple
from tilery.backends.cuda.tiles.tile_flow import Obstacle
from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.swizzle import undescribable_memory
from tilery.backends.gpu.tiles.code import located, only_if, section
from tilery.backends.gpu.tiles.homes import needs_instruction
from tilery.backends.gpu.tiles.places import Place, Places
from tilery.errors import CompileError
from tilery.ir import (
    AddressOf,
    Allocate,
    Bind,
    Body,
    Call,
    Copy,
    CopyMode,
    DeclBuffer,
    Expr,
    For,
    If,
    Launch,
    Node,
    PrimFunc,
    Region,
    Stmt,
    Var,
    build,
)
from tilery.ir.clusters import block_rank
from tilery.ir.storage import element_strides
from tilery.ir.traversal import defined_vars, free_vars, rewrite, substitute, walk
from tilery.passes.remarks import remark
from tilery.passes.scoped import analyzer_for
from tilery.passes.tile_loops import name_of

_CLUSTER, _SOURCES = 1, 1  # as the instructions' rows number their words


def lower_transfers(func: PrimFunc, model: GpuModel) -> PrimFunc:
    """What TMA cannot take is copied by the threads, at once, with a remark.

    Before:  T.tma_copy(A[64 * k, 0], S, barrier=bar)                # S is 64 x 128 halves
    After:   if tx == 0:
                 mbarrier_expect(bar, 16384)
                 for box in T.unroll(2): tensor_load_2d(S[0, 64 * box], A_map, 64 * box, 64 * k, bar)
    """
    launch = launch_of(func)
    nodes = list(walk(launch))
    body = launch.body
    if any(isinstance(node, Copy) and needs_instruction(node) for node in nodes):
        lowerer = _Lowerer(func, model)
        body = Places(launch, analyzer_for(func), model).rewrite(body, lowerer.visit)
        body = rewrite(body, lowerer.aligned)
        if lowerer.stores:  # A block's tiles must outlive the stores that read them.
            body += located((instruction("bulk_wait", 0, _SOURCES),), launch.span)
    if not launch.thread_level and any(map(_reaches_other_blocks, nodes)):
        body = _while_all_blocks_live(body, launch)
    return func if body is launch.body else with_launch(func, replace(launch, body=body))


def _reaches_other_blocks(node: Node) -> bool:
    if isinstance(node, Copy):
        return node.dst_block is not None or (bool(node.multicast) and node.mode is CopyMode.BULK)
    return isinstance(node, Call) and node.op == "map_shared_rank"


def _while_all_blocks_live(body: Body, launch: Launch) -> Body:
    """A block's shared memory is there only from its start to its exit."""
    barrier = located((instruction("cluster_arrive", 0, 0), instruction("cluster_wait", 0)), launch.span)
    first = next(
        node
        for node in walk(body)
        if _reaches_other_blocks(node) or node == barrier[1] or _is_multicast(node)
    )
    has_started = first == barrier[1] and first in body
    return (*(() if has_started else barrier), *body, *(() if body[-2:] == barrier else barrier))


def _is_multicast(node: Node) -> bool:
    return isinstance(node, Call) and node.op.startswith("tensor_multicast")


class _Lowerer:
    def __init__(self, func: PrimFunc, model: GpuModel) -> None:
        self._launch = launch_of(func)
        self._arrays = mappable_arrays(func, model)
        self._undescribable = undescribable_memory(self._launch)
        self._tiles: set[Var] = set()
        self.stores = False

    def aligned(self, node: Node) -> Any:
        if isinstance(node, Allocate) and node.buffer.data in self._tiles:
            return replace(node, align_bytes=max(node.align_bytes, TILE_ALIGNMENT))
        return node

    def visit(self, node: Stmt, place: Place) -> Body:
        if not isinstance(node, Copy) or not needs_instruction(node):
            return (node,)
        if node.dst_block is not None:
            return located(self._to_block(node, place), node.span)
        try:
            if node.mode is CopyMode.SYNC:
                raise Obstacle("it has no barrier to complete on")
            return located(self._by_tensor_map(node, place), node.span)
        except Obstacle as obstacle:
            remark(f"this copy is made by the threads of each block, and not by TMA: {obstacle}", node.span)
        return (Copy(self._received(node), node.dst, node.atomic, span=node.span),)

    def _issued(self, copy: Copy, place: Place, body: Body) -> Body:
        """By the first thread, unless each has a copy of its own to make."""
        if place.variance.varies(copy):
            return section(name_of(copy), body)
        if place.diverged:
            raise Obstacle("which threads reach it is known only at run time")
        is_first = place.site.known.simplify(build.call("eq", place.site.thread, 0))
        return only_if([is_first], section(name_of(copy), body))

    # Between a tensor and a tile

    def _by_tensor_map(self, copy: Copy, place: Place) -> Body:
        known = place.site.known
        boxes = Boxes.of(copy, self._arrays, self._undescribable, known)
        rank = len(boxes.tensor.starts)

        def issue(op: str, *others: Expr | int) -> Body:
            return boxes.each(known, lambda box: (instruction(f"tensor_{op}_{rank}d", *box, *others),))

        if copy.barrier is None:
            body = issue(copy.atomic or "store")
        else:
            body = issue("load", copy.barrier)
            if copy.multicast.bit_count() > 1:
                is_sender = build.call("eq", block_rank(self._launch), _lowest(copy.multicast))
                receives = self._receives(copy)
                alone = () if receives == build.TRUE else (If(build.call("not", receives), body),)
                body = (If(is_sender, issue("multicast", copy.barrier, copy.multicast), alone),)
            body = (instruction("mbarrier_expect", copy.barrier, boxes.size_bytes), *body)
        body = self._issued(copy, place, body)
        self._tiles.add(boxes.tile.buffer.data)
        self.stores |= not boxes.is_load
        return body

    def _receives(self, copy: Copy) -> Expr:
        if copy.multicast.bit_count() == math.prod(self._launch.cluster):
            return build.TRUE
        bit = build.call("shr", build.const(copy.multicast, dtypes.int32), block_rank(self._launch))
        return build.call("eq", build.call("bit_and", bit, 1), 1)

    def _received(self, copy: Copy) -> Region:
        """The source of a copy, or of a multicast as its sender sees it."""
        if copy.multicast.bit_count() < 2:
            return copy.src
        launch, used = self._launch, free_vars(copy.src.starts + copy.src.extents)
        loops = (node for node in walk(launch) if isinstance(node, For))
        counters = {
            loop.var for loop in loops if not reads_memory(loop.start) and not self._is_own(loop.start)
        }
        named = {var for node in walk(launch.body) for var in defined_vars(node)} - counters
        if not named.isdisjoint(used):
            raise CompileError(
                f"this multicast cannot use TMA, and its place in {copy.src.buffer.name} is not made of "
                "block indices and counters, so the other blocks cannot load it for themselves",
                hint="use T.tma_copy with a barrier, and rows that are multiples of 16 bytes",
                span=copy.span,
            )
        sender, rest = {}, _lowest(copy.multicast)
        for var, extent in zip(launch.block_vars, launch.cluster, strict=False):
            rest, place = divmod(rest, extent)
            if extent > 1:
                theirs = total((build.call("floordiv", var, extent), extent), place)
                sender[var] = build.select(self._receives(copy), theirs, var)
        return substitute(copy.src, sender)

    def _is_own(self, value: Expr) -> bool:
        """Whether it may differ between the blocks of a cluster."""
        inner = {var for node in walk(self._launch) for var in defined_vars(node)}
        return not inner.isdisjoint(free_vars(value))

    # Between blocks

    def _to_block(self, copy: Copy, place: Place) -> Body:
        assert copy.dst_block is not None
        tile, rank, known = copy.dst.buffer, copy.dst_block, place.site.known

        def mapped(address: AddressOf) -> Expr:
            return Call("map_shared_rank", (address, rank), dtypes.uint64)

        if copy.barrier is None:
            theirs = replace(tile, name=f"their_{tile.name}", data=Var(f"their_{tile.name}", tile.data.type))
            first = mapped(AddressOf(tile, build.whole(tile).starts, writes=True))
            return (
                Bind(theirs.data, Call("reinterpret", (first,), tile.data.type)),  # type: ignore[arg-type]
                DeclBuffer(theirs),
                Copy(copy.src, replace(copy.dst, buffer=theirs)),
            )
        barrier = mapped(copy.barrier)

        def issue(offsets: tuple[Expr, ...], known: Analyzer) -> Body:
            if len(offsets) < len(counts):
                return repeated(
                    "row", counts[len(offsets)], known, lambda n, known: issue((*offsets, n), known)
                )
            to, source = _start(copy.dst, offsets, known, True), _start(copy.src, offsets, known, False)
            return (instruction("bulk_copy_to_cluster", mapped(to), source, run_bytes, barrier),)

        try:
            counts, run_bytes = _runs(copy, known)
            arrival = instruction("mbarrier_arrive_expect", barrier, run_bytes * math.prod(counts), _CLUSTER)
            checks = bounds_checks(copy.src, known) + bounds_checks(copy.dst, known)
            return self._issued(copy, place, (*checks, arrival, *issue((), known)))
        except Obstacle as obstacle:
            raise CompileError(
                f"cp.async.bulk cannot make this copy to another block: {obstacle}",
                hint="leave out remote_barrier, and call T.cluster_sync() after the copy",
                span=copy.span,
            ) from None


def _lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def _start(region: Region, offsets: tuple[Expr, ...], known: Analyzer, writes: bool) -> AddressOf:
    further = dict(zip(region.axes, offsets, strict=False))
    indices = (known.simplify(total(start, further.get(axis, 0))) for axis, start in enumerate(region.starts))
    return AddressOf(region.buffer, tuple(indices), writes)


def _runs(copy: Copy, known: Analyzer) -> tuple[list[int], int]:
    """The outer extents, and the bytes within them that are contiguous on both sides."""
    sides, size = (copy.src, copy.dst), copy.dst.buffer.dtype.bytes
    if any(build.as_int(extent) is None for side in sides for extent in side.extents):
        raise Obstacle("its size is known only at run time")
    counts = list(build.static_ints(copy.dst.extents[axis] for axis in copy.dst.axes))
    strides = [build.static_ints(element_strides(side.buffer)) for side in sides]
    steps = [[each[axis] for axis in side.axes] for side, each in zip(sides, strides, strict=True)]
    run = 1
    while counts and all(each[len(counts) - 1] == run for each in steps):
        run *= counts.pop()
    unit = UNIT_BYTES // size
    firsts = (total(*zip(side.starts, each, strict=True)) for side, each in zip(sides, strides, strict=True))
    apart = [step for each in steps for step in each[: len(counts)]]
    if (
        run <= 0
        or any(each % unit for each in (run, *apart))
        or not all(is_multiple(f, unit, known) for f in firsts)
    ):
        raise Obstacle(f"its rows do not start and end at multiples of {UNIT_BYTES} bytes")
    return counts, run * size
