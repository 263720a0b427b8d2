"""Hopper's instructions for a CPU, on which every copy and product is done as soon as it is issued."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.backends.cpu.fibers import state
from tilery.backends.cpu.fibers.state import Reason, Table, effect, wait_until
from tilery.ir import (
    AddressOf,
    Allocate,
    Assert,
    Bind,
    Body,
    BufferLoad,
    BufferStore,
    Call,
    Copy,
    CopyMode,
    Evaluate,
    Expr,
    For,
    Gemm,
    If,
    Launch,
    Node,
    PrimFunc,
    Region,
    Scope,
    While,
    build,
)
from tilery.ir.build import call
from tilery.ir.clusters import block_rank
from tilery.ir.traversal import Tree, rewrite, walk
from tilery.ir.waits import is_polling, only_waits
from tilery.ir.warps import NAMED_BARRIERS
from tilery.passes.tile_loops import bind_loaded_operands, element_at, serial_nest, staging_region

_IDLE = frozenset(
    """async_commit async_wait bulk_commit bulk_wait gemm_wait fence_mbarrier_init fence_proxy_async
    """.split()  # noqa: SIM905
)
_WAITS = ("mbarrier_wait", "sync_named", "cluster_wait", "sync_grid")
# Of a row that `barrier_count` is given: the arrivals so far, how often they were complete, and a spare.
_ROUNDS, _USES = 1, 2


def _is_remote(node: Node) -> bool:
    return isinstance(node, Copy) and bool(node.multicast or node.dst_block is not None)


def may_wait(tree: Tree) -> bool:
    return any((isinstance(node, Call) and node.op in _WAITS) or is_polling(node) for node in walk(tree))


def needs_fibers(func: PrimFunc) -> bool:
    signals = ("mbarrier_", "cluster_", "arrive_named")
    return may_wait(func) or any(
        _is_remote(node) or (isinstance(node, Call) and node.op.startswith(signals)) for node in walk(func)
    )


def finish_at_once(func: PrimFunc) -> PrimFunc:
    """Within a block. A copy's bytes land as they are expected, so its barrier need not hear of them.

    Before:  T.async_copy(A[r, 0], S); T.ptx_wait_group(0)
    After:   T.copy(A[r, 0], S)
    """

    def rule(node: Node) -> Any:
        match node:
            case Evaluate(Call(op)) if op in _IDLE:
                return ()
            case Evaluate(Call("move_async", (AddressOf() as to, AddressOf() as source, size, valid))):
                return _moved(node, to, source, build.static_ints((size,))[0], valid)
            case Copy() if not node.is_plain and not _is_remote(node):
                return replace(node, mode=CopyMode.SYNC, barrier=None)
            case Gemm(is_async=True):
                return replace(node, is_async=False)
        return node

    return rewrite(func, rule)


def _moved(like: Evaluate, to: AddressOf, source: AddressOf, size_bytes: int, valid: Expr) -> For:
    dtype, step = to.buffer.dtype, build.var("step")
    count = size_bytes // dtype.bytes
    value: Expr = BufferLoad(source.buffer, _further(source, step, count))
    value = value if value.dtype == dtype else Call("reinterpret", (value,), dtype)
    value = build.select(valid, value, build.const(0, dtype))
    store = BufferStore(to.buffer, _further(to, step, count), value, span=like.span)
    return For(step, build.index(0), build.index(count), (store,), span=like.span)


def _further(address: AddressOf, step: Expr, count: int) -> tuple[Expr, ...]:
    """The element `step` after this one. An aligned piece leaves its row only if it does not divide it."""
    indices, shape = list(address.indices), address.buffer.shape
    indices[-1] = call("add", indices[-1], step)
    if address.buffer.strides is None and (build.as_int(shape[-1]) or 1) % count:
        for axis in range(len(shape) - 1, 0, -1):
            indices[axis - 1] = call("add", indices[axis - 1], call("floordiv", indices[axis], shape[axis]))
            indices[axis] = call("floormod", indices[axis], shape[axis])
    return tuple(indices)


def _checked(address: AddressOf) -> AddressOf:
    pairs = zip(address.indices, address.buffer.shape, strict=True)
    return replace(address, indices=tuple(Call("check_index", pair, dtypes.int64) for pair in pairs))


def _wide(value: Expr) -> Expr:
    return build.cast(value, dtypes.int64)


class Signals:
    """Rewrites one fiber's barriers, and its copies between blocks, as counters and `fiber_wait`s."""

    def __init__(self, launch: Launch, table: Table, fiber: int) -> None:
        self._table, self._row = table, 1 + fiber
        self._rank, self._size = _wide(block_rank(launch)), math.prod(launch.cluster)

    def rule(self, node: Node) -> Any:
        if isinstance(node, Evaluate):
            return self._instruction(node)
        if isinstance(node, Copy) and _is_remote(node):
            binds, copy = bind_loaded_operands(replace(node, barrier=None))
            between = self._multicast if node.multicast else self._to_block
            return binds + between(copy, node.barrier and _checked(node.barrier))
        if isinstance(node, While) and is_polling(node):
            pause = effect("fiber_yield", not only_waits(node), Reason.FLAG, span=node.span)
            # Leaving the loop counts as moving.
            return replace(node, body=(pause, *node.body)), wait_until(build.TRUE, Reason.FLAG, node.span)
        return node

    def _instruction(self, node: Evaluate) -> Any:
        op, args, table, span = node.call.op, node.call.args, self._table, node.span
        match op:
            case "mbarrier_wait":
                assert isinstance(args[0], AddressOf)
                phase = call("shr", BufferLoad(args[0].buffer, args[0].indices), 63)
                return wait_until(call("ne", phase, build.cast(args[1], phase.dtype)), Reason.MBARRIER, span)
            case _ if op.startswith("mbarrier_"):
                checks, barrier = self._barrier(args[0], node)
                count = _wide(args[1]) if op == "mbarrier_init" else 0
                expected = _wide(args[1]) if op.endswith("expect") else 0
                return *checks, effect(
                    "barrier_update_each", barrier, count, "arrive" in op, expected, span=span
                )
            case "sync_named" | "arrive_named":
                is_barrier = build.all_of([call("ge", args[0], 0), call("lt", args[0], NAMED_BARRIERS)])
                row = call("add", _wide(args[0]), table.rows("named", NAMED_BARRIERS))
                check = Assert(is_barrier, "a named barrier is a number from 0 to 15", span=span)
                arrive = effect("barrier_count_each", table.address(row), _wide(args[1]), span=span)
                if op == "arrive_named":
                    return check, arrive
                before = Bind(build.var("round"), table.load(row, _ROUNDS), span=span)
                has_opened = call("gt", table.load(row, _ROUNDS), before.var)
                return check, before, arrive, wait_until(has_opened, Reason.NAMED_BARRIER, span)
            case "cluster_arrive":
                return table.increment(self._row, state.CLUSTER_ARRIVALS)
            case "cluster_wait":
                return self._await_phase(state.CLUSTER_PHASE, state.CLUSTER_ARRIVALS, Reason.CLUSTER, node)
            case "sync_grid":
                wait = self._await_phase(state.GRID_PHASE, state.GRID_ARRIVALS, Reason.GRID, node)
                return table.increment(self._row, state.GRID_ARRIVALS), wait
        return node

    def _await_phase(self, phase: int, arrivals: int, reason: Reason, like: Evaluate) -> Evaluate:
        is_open = call("ge", self._table.load(0, phase), self._table.load(self._row, arrivals))
        return wait_until(is_open, reason, like.span)

    def _barrier(self, address: Any, like: Node) -> tuple[Body, Expr]:
        if isinstance(address, AddressOf):
            return (), _checked(address)
        own, rank = address.args
        return (self._check_rank(_wide(rank), like),), self._in_block(_checked(own), _wide(rank))

    def _check_rank(self, rank: Expr, like: Node) -> Assert:
        exists = build.all_of([call("ge", rank, 0), call("lt", rank, self._size)])
        return Assert(exists, f"this names a block outside the cluster of {self._size}", span=like.span)

    def _in_block(self, address: AddressOf, rank: Expr | int) -> Expr:
        return Call("neighbour", (address, call("sub", rank, self._rank)), dtypes.uint64)

    def _send(self, source: Region, target: Region, rank: Expr | int, like: Copy) -> Body:
        """Row by row, between two regions of one shape and dtype."""
        outer = range(len(target.extents) - 1)
        counters = [build.var("row") for _ in outer]
        origin, place = (
            AddressOf(each.buffer, element_at(each, outer, counters), writes)
            for each, writes in ((source, False), (target, True))
        )
        length = target.extents[-1]
        fits = call("le", call("add", target.starts[-1], length), target.buffer.shape[-1])
        size_bytes = call("mul", length, target.buffer.dtype.bytes)
        move = effect("move", self._in_block(_checked(place), rank), origin, size_bytes, span=like.span)
        rows = serial_nest(counters, target.extents[:-1], (move,), like.span)
        check = Assert(fits, f"this copy leaves {target.buffer.name}", span=like.span)
        return (If(call("gt", length, 0), (check, *rows)),)

    def _to_block(self, copy: Copy, barrier: AddressOf | None) -> Body:
        assert copy.dst_block is not None
        staged, rank = staging_region(copy.dst, Scope.SHARED), _wide(copy.dst_block)
        steps = (
            self._check_rank(rank, copy),
            Allocate(staged.buffer),
            Copy(copy.src, staged, span=copy.span),
            *self._send(staged, copy.dst, rank, copy),
        )
        if barrier is None:
            return steps
        return *steps, effect("barrier_update", self._in_block(barrier, rank), 0, 1, 0, span=copy.span)

    def _multicast(self, copy: Copy, barrier: AddressOf | None) -> Body:
        """The lowest rank loads the tile and hands it on. Each of the others expects one delivery."""
        first, *others = (rank for rank in range(self._size) if copy.multicast >> rank & 1)
        table, span = self._table, copy.span
        load = Copy(copy.src, copy.dst, span=span)
        sends = tuple(step for rank in others for step in self._send(copy.dst, copy.dst, rank, copy))
        leader: Body = (load, *sends)
        if barrier is not None:
            leader += tuple(
                effect("barrier_update", self._in_block(barrier, rank), 0, 0, -1, span=span)
                for rank in others
            )
            follower: Body = (effect("barrier_update", barrier, 0, 0, 1, span=span),)
        else:
            # The leader's row counts the others that are ready, and theirs count its deliveries.
            row = table.rows(object(), 1)
            is_met = call("ge", table.load(row, _ROUNDS), table.load(row, _USES))
            wait = table.increment(row, _USES), wait_until(is_met, Reason.MULTICAST, span)

            def tell(rank: int, count: int) -> Evaluate:
                return effect("barrier_count", self._in_block(table.address(row), rank), count, span=span)

            leader = (*wait * bool(others), *leader, *(tell(rank, 1) for rank in others))
            follower = (tell(first, len(others)), *wait)
        receives = call("ne", call("bit_and", call("shr", copy.multicast, self._rank), 1), 0)
        rest = follower if len(others) + 1 == self._size else (If(receives, follower, (load,), span=span),)
        return (If(call("eq", self._rank, first), leader, rest, span=span),)
