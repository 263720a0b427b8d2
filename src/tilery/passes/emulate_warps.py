"""Warp and block operations for a target without CUDA's: threads in lockstep exchange through memory."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.dtypes import DType
from tilery.ir import (
    Allocate,
    Atomic,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Evaluate,
    Expr,
    For,
    Launch,
    Node,
    PrimFunc,
    Scope,
    Var,
    build,
)
from tilery.ir.build import call
from tilery.ir.clusters import linear_thread
from tilery.ir.traversal import rewrite, walk
from tilery.ir.warps import WARP_SIZE, is_across_threads
from tilery.passes.narrow_ballots import narrow_ballots


def emulate_warps(func: PrimFunc) -> PrimFunc:
    """Before:  other = T.shfl_xor(value, 1)
    After:   lanes[tx] = value; other = lanes[tx ^ 1]
    """
    if not any(map(is_across_threads, walk(func))):
        return func

    def in_launch(launch: Node) -> Node:
        if not isinstance(launch, Launch):
            return launch
        return rewrite(launch, lambda node: emulated(node, launch) if _exchanges(node) else node)

    return narrow_ballots(rewrite(func, in_launch))


def _exchanges(node: Node) -> bool:
    return isinstance(node, Bind) and is_across_threads(node.value)


def emulated(node: Any, launch: Launch) -> Body:
    """For the `Bind` of one such operation."""
    exchange, operands = _Exchange(launch), node.value.args
    match node.value.op:
        case "block_count":
            value = exchange.count(*operands)
        case "warp_ballot":
            value = exchange.ballot(*operands)
        case "warp_match":
            value = exchange.match(*operands)
        case op:
            value = exchange.shuffle(op, *operands[1:])
    steps = (*exchange.steps, Bind(node.var, value))
    return tuple(replace(step, span=node.span) for step in steps)


class _Exchange:
    def __init__(self, launch: Launch) -> None:
        self.steps: list[Any] = []
        self._thread = linear_thread(launch)
        self._warps = -(-math.prod(launch.threads) // WARP_SIZE)
        self._lane = call("floormod", self._thread, WARP_SIZE)
        self._warp = call("floordiv", self._thread, WARP_SIZE)

    def _tile(self, name: str, size: int, dtype: DType) -> Buffer:
        self.steps.append(Allocate(tile := build.buffer(name, (size,), dtype, Scope.SHARED)))
        return tile

    def _named(self, name: str, value: Expr) -> Var:
        self.steps.append(Bind(var := build.var(name, value.dtype), value))
        return var

    def _published(self, value: Expr) -> Buffer:
        lanes = self._tile("lanes", self._warps * WARP_SIZE, value.dtype)
        self.steps.append(BufferStore(lanes, (self._thread,), value))
        return lanes

    def _read(self, lanes: Buffer, lane: Expr) -> Expr:
        inside = call("floormod", lane, WARP_SIZE)
        return BufferLoad(lanes, (call("add", call("mul", self._warp, WARP_SIZE), inside),))

    def _gathered(self, op: str, cell: Expr, cells: int, value: Expr) -> Expr:
        """Only the threads that are here clear the cell and add to it."""
        votes = self._tile("votes", cells, value.dtype)
        self.steps += (
            BufferStore(votes, (cell,), build.const(0, value.dtype)),
            Atomic(op, votes, (cell,), value),
        )
        return BufferLoad(votes, (cell,))

    def shuffle(self, op: str, value: Expr, amount: Expr, width: Expr) -> Expr:
        (size,), lane = build.static_ints((width,)), self._lane
        step = build.cast(call("bit_and", amount, WARP_SIZE - 1), lane.dtype)
        step = step if build.as_int(step) is not None else self._named("distance", step)
        first = call("mul", call("floordiv", lane, size), size)
        if op == "warp_index":
            source = call("add", first, call("floormod", step, size))
        elif op == "warp_up":
            source = build.select(call("ge", call("sub", lane, step), first), call("sub", lane, step), lane)
        else:
            other = call("add" if op == "warp_down" else "bit_xor", lane, step)
            stays = op == "warp_xor" and size == WARP_SIZE
            source = (
                other if stays else build.select(call("lt", other, call("add", first, size)), other, lane)
            )
        return self._read(self._published(value), source)

    def ballot(self, mask: Expr, vote: Expr) -> Expr:
        bit = call("shl", build.cast(vote, dtypes.uint32), build.cast(self._lane, dtypes.uint32))
        return call("bit_and", self._gathered("bit_or", self._warp, self._warps, bit), mask)

    def match(self, mask: Expr, value: Expr) -> Expr:
        own, present = self._named("own", value), self._named("present", self.ballot(mask, build.TRUE))
        lanes, lane = self._published(own), build.var("lane", self._lane.dtype)
        alike = build.buffer("alike", (), dtypes.uint32, Scope.VAR)
        bit = call(
            "bit_and", call("shl", build.const(1, dtypes.uint32), build.cast(lane, dtypes.uint32)), present
        )
        agrees = call("and", call("ne", bit, 0), call("eq", self._read(lanes, lane), own))
        found = call(
            "bit_or", BufferLoad(alike, ()), build.select(agrees, bit, build.const(0, dtypes.uint32))
        )
        bounds = (build.const(bound, lane.dtype) for bound in (0, WARP_SIZE))
        self.steps += (
            Allocate(alike),
            BufferStore(alike, (), build.const(0, dtypes.uint32)),
            For(lane, next(bounds), next(bounds), (BufferStore(alike, (), found),)),
        )
        return BufferLoad(alike, ())

    def count(self, vote: Expr) -> Expr:
        total = self._gathered("add", build.index(0), 1, build.cast(vote, dtypes.int32))
        self.steps.append(Evaluate(Call("sync_threads", (), dtypes.int32)))
        return total
