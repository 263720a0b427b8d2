"""Whether the contents of a shared tile ever pass into, between or out of the iterations of a loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.backends.gpu.groups import computed
from tilery.backends.gpu.swizzle import undescribable_memory
from tilery.ir import (
    Allocate,
    Body,
    Break,
    Buffer,
    Continue,
    Copy,
    Expr,
    Fill,
    For,
    If,
    Launch,
    Region,
    Stmt,
    Var,
    While,
    build,
    evaluate,
)
from tilery.ir.effects import accesses, memory_read
from tilery.ir.traversal import walk

Bytes = NDArray[np.bool_]  # a set of a tile's bytes
Counters = Mapping[Var, evaluate.Array]


class Obstacle(Exception):
    """Why something cannot take the fast way, worded for a remark."""


def size_bytes(tile: Buffer) -> int:
    return math.prod(build.static_ints(tile.shape)) * tile.dtype.bytes


def check_private(tile: Buffer, copies: Mapping[Stmt, Region], loop: For, launch: Launch) -> None:
    """Raise `Obstacle` unless each iteration could have its own `tile`, which `copies` fill beforehand.

    Each of them is given with the region that it fills.
    """
    uses = [access for access in accesses(launch) if access.buffer.data is tile.data]
    if any(isinstance(use.node, Copy) and not use.node.is_plain for use in uses):
        raise Obstacle("an asynchronous copy uses the tile too")
    if tile.data in undescribable_memory(launch) or any(
        size_bytes(use.buffer) != size_bytes(tile) for use in uses
    ):
        raise Obstacle("the tile is also reached by its address, or through a view that does not match it")
    in_loop = [node for node in walk(loop) if node in copies]
    iteration = _Iteration(tile, copies)
    iteration.follow(loop.body, iteration.start(), {})
    # Bytes that nothing ever writes are undefined in any case.
    needed = iteration.copied if len(in_loop) == sum(use.writes for use in uses) else True
    if any((needed & ~filled).any() for filled in iteration.filled_at_uses):
        raise Obstacle("a step can use what the tile held before it")
    _is_stale_after(launch.body, False, tile, loop)


class _State(NamedTuple):
    filled: Bytes  # on every way here
    touched: Bytes  # on some way
    is_used: bool


class _Iteration:
    def __init__(self, tile: Buffer, copies: Mapping[Stmt, Region]) -> None:
        self._tile, self._copies = tile, copies
        self.copied: Bytes = np.zeros(size_bytes(tile), bool)
        self.filled_at_uses: list[Bytes] = []

    def start(self) -> _State:
        return _State(np.zeros_like(self.copied), np.zeros_like(self.copied), False)

    def follow(self, body: Body, state: _State, counters: Counters) -> _State:
        for node in body:
            state = self._step(node, state, counters)
        return state

    def _step(self, node: Stmt, state: _State, counters: Counters) -> _State:
        if isinstance(node, Break | Continue):
            return state._replace(filled=np.ones_like(self.copied))  # No use follows on this way.
        if isinstance(node, If):
            if self._tile.data in memory_read(node.condition):
                state = self._use(state)
            a, b = (self.follow(side, state, counters) for side in (node.then_body, node.else_body))
            return _State(a.filled & b.filled, a.touched | b.touched, a.is_used or b.is_used)
        if not any(inner in self._copies for inner in walk(node)):
            return (
                self._use(state)
                if any(use.buffer.data is self._tile.data for use in accesses(node))
                else state
            )
        if isinstance(node, For):
            for value in range(_constant(node.start, counters), _constant(node.stop, counters)):
                state = self.follow(node.body, state, {**counters, node.var: np.asarray(value, np.int64)})
            return state
        written = self._bytes_of(self._copies[node], counters)
        if state.is_used or (state.touched & written).any():
            raise Obstacle("each step uses the tile before it, too")
        self.copied |= written
        return _State(state.filled | written, state.touched | written, False)

    def _use(self, state: _State) -> _State:
        self.filled_at_uses.append(state.filled)
        return state._replace(is_used=True)

    def _bytes_of(self, region: Region, counters: Counters) -> Bytes:
        view, box = region.buffer, []
        for start, extent in zip(region.starts, region.extents, strict=True):
            first = _constant(start, counters)
            box.append(slice(first, first + max(_constant(extent, counters), 0)))
        written = np.zeros_like(self.copied)
        written[: size_bytes(view)].reshape(*build.static_ints(view.shape), view.dtype.bytes)[tuple(box)] = (
            True
        )
        return written


def _constant(value: Expr, counters: Counters) -> int:
    found = computed(value, counters)
    if found is None:
        raise Obstacle("the part of the tile that it fills is known only at run time")
    return int(found)


def _is_stale_after(body: Body, is_stale: bool, tile: Buffer, loop: For) -> bool:
    """Whether `tile` may hold what `loop` left there. Raises `Obstacle` if that may be read."""
    for node in body:
        match node:
            case For() if node is loop:
                header: tuple[Expr | Stmt, ...] = (node.start, node.stop)
            case For() | While():
                is_stale |= any(inner is loop for inner in walk(node))
                header = (node.start, node.stop) if isinstance(node, For) else (node.condition,)
            case If():
                header = (node.condition,)
            case _:
                header = (node,)
        if is_stale and tile.data in memory_read(header):
            raise Obstacle("the tile is read after the loop")
        match node:
            case For() if node is loop:
                is_stale = True
            case For() | While():
                _is_stale_after(node.body, is_stale, tile, loop)
            case If():
                # Where threads part, both sides run.
                after = _is_stale_after(node.then_body, is_stale, tile, loop)
                is_stale = _is_stale_after(node.else_body, is_stale or after, tile, loop) or after
            case Allocate(buffer) if buffer.data is tile.data:
                is_stale = False
            case Copy(dst=dst) | Fill(dst=dst) if dst.buffer.data is tile.data:
                is_stale &= dst.extents != dst.buffer.shape
    return is_stale
