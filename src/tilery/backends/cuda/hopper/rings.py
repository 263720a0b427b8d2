"""The stages of one pipelined loop, and the barriers by which producer and consumers pass them on."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.cuda.tiles.code import instruction, repeated
from tilery.backends.cuda.tiles.lookahead import Lookahead
from tilery.backends.cuda.tiles.stages import StagedTiles
from tilery.backends.gpu.tiles.code import located
from tilery.ir import (
    AddressOf,
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Copy,
    CopyMode,
    Expr,
    For,
    Gemm,
    If,
    Node,
    Scope,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import accesses, memory_read
from tilery.ir.traversal import fresh_copy, rewrite

_CTA = 0  # as `mbarrier_arrive` numbers its spaces


class _Channel(NamedTuple):
    """Tiles that are needed at the same statement, and free again after the same one."""

    tiles: set[Var]
    first_use: int
    last_use: int
    full: Buffer
    empty: Buffer


class Ring:
    def __init__(self, found: Lookahead, consumers: int, is_nested: bool) -> None:
        """A loop that `is_nested` goes on from the stage at which its last run ended."""
        self._found, self._loop, self._consumers = found, found.loop, consumers
        self._tiles = StagedTiles(found)
        self._channels = _channels(found)
        barriers = (Allocate(each) for channel in self._channels for each in (channel.full, channel.empty))
        self.declarations: Body = (*self._tiles.declarations, *barriers)
        self._steps = build.buffer("steps", (), dtypes.uint32, Scope.VAR) if is_nested else None
        zero = build.const(0, dtypes.uint32)
        self.counter: Body = (
            (Allocate(self._steps), BufferStore(self._steps, (), zero)) if self._steps else ()
        )

    def initialise(self) -> Body:
        def at(stage: Expr, known: Analyzer) -> Body:
            return tuple(
                instruction("mbarrier_init", AddressOf(barriers, (stage,), True), count)
                for channel in self._channels
                for barriers, count in ((channel.full, 1), (channel.empty, self._consumers))
            )

        return repeated("stage", self._found.stages, Analyzer(), at)

    def producer(self) -> Body:
        step, body = _Step(self._loop, self._steps, self._found.stages), []
        for channel in self._channels:
            full = AddressOf(channel.full, (step.stage,), True)

            def rule(node: Node, channel: _Channel = channel, full: AddressOf = full) -> Any:
                if not isinstance(node, Copy):
                    return node
                return (
                    replace(node, mode=CopyMode.BULK, barrier=full)
                    if node.dst.buffer.data in channel.tiles
                    else ()
                )

            # A fresh barrier lets a wait for parity 1 pass, so the first round finds every stage free.
            body += [
                _wait(channel.empty, step.stage, build.call("bit_xor", step.parity, 1)),
                *self._tiles.at(fresh_copy(rewrite(self._found.producer, rule)), step.stage),
                _arrive(channel.full, step.stage),
            ]
        return step.loop(tuple(body))

    def consumer(self) -> Body:
        step = _Step(self._loop, self._steps, self._found.stages)
        if (product := self._only_product()) is not None:
            return self._overlapped(product, step)
        body: list[Stmt] = []
        for place, node in enumerate(self._found.consumer):
            body += [
                _wait(each.full, step.stage, step.parity)
                for each in self._channels
                if each.first_use == place
            ]
            body += self._tiles.at((node,), step.stage)
            body += [_arrive(each.empty, step.stage) for each in self._channels if each.last_use == place]
        return step.loop(tuple(body))

    def _only_product(self) -> Gemm | None:
        """With two stages, holding one back would leave the producer none to fill."""
        match self._found.consumer:
            case (Gemm(a, b, c) as product,) if self._found.stages > 2 and not memory_read(product.clear):
                scopes = tuple(each.buffer.scope for each in (a, b, c))
                return product if scopes == (Scope.SHARED, Scope.SHARED, Scope.FRAGMENT) else None
        return None

    def _overlapped(self, product: Gemm, step: _Step) -> Body:
        """A product is still under way when the next is issued, and its stage is freed one step late."""

        def release(done: Expr) -> Stmt:
            stage = step.stage_of(build.call("sub", done, 1))
            arrivals = tuple(_arrive(each.empty, stage) for each in self._channels)
            return If(build.call("gt", done, step.start), arrivals)

        body = (
            *(_wait(each.full, step.stage, step.parity) for each in self._channels),
            *self._tiles.at((replace(product, is_async=True),), step.stage),
            instruction("gemm_wait", 1),
            release(self._loop.var),
        )
        return step.loop(body, (instruction("gemm_wait", 0), *[release(step.stop)] * bool(self._steps)))


class _Step:
    """Which stage an iteration has, and the parity of that stage's round."""

    def __init__(self, loop: For, steps: Buffer | None, stages: int) -> None:
        self._loop, self._steps, self._stages = loop, steps, stages
        self.start, self.stop = build.var("start"), build.var("stop")
        self._earlier = build.var("earlier")
        self.stage = self.stage_of(loop.var)
        rounds = build.call("floordiv", self._count(loop.var), stages)
        self.parity = build.cast(build.call("floormod", rounds, 2), dtypes.int32)

    def _count(self, index: Expr) -> Expr:
        return build.call("add", build.call("sub", index, self.start), self._earlier)

    def stage_of(self, index: Expr) -> Expr:
        return build.call("floormod", self._count(index), self._stages)

    def loop(self, body: Body, after: Body = ()) -> Body:
        loop, steps = self._loop, self._steps
        earlier: Expr = build.index(0)
        if steps:  # It is kept below two rounds, which is all that stages and parities tell apart.
            earlier = build.call(
                "floormod", build.cast(BufferLoad(steps, ()), dtypes.int64), 2 * self._stages
            )
            count = self._count(build.call("max", self.stop, self.start))
            left = build.cast(build.call("floormod", count, 2 * self._stages), steps.dtype)
            after += (BufferStore(steps, (), left),)
        names = Bind(self.start, loop.start), Bind(self.stop, loop.stop), Bind(self._earlier, earlier)
        return located((*names, For(loop.var, self.start, self.stop, body), *after), loop.span)


def _wait(barriers: Buffer, stage: Expr, parity: Expr) -> Stmt:
    return instruction("mbarrier_wait", AddressOf(barriers, (stage,), True), parity)


def _arrive(barriers: Buffer, stage: Expr) -> Stmt:
    return instruction("mbarrier_arrive", AddressOf(barriers, (stage,), True), _CTA)


def _channels(found: Lookahead) -> list[_Channel]:
    used = [{each.buffer.data for each in accesses(node)} for node in found.consumer]
    by_uses: dict[tuple[int, int], list[Buffer]] = {}
    for tile in found.tiles:
        places = [place for place, memory in enumerate(used) if tile.data in memory] or [0]
        by_uses.setdefault((places[0], places[-1]), []).append(tile)
    channels = []
    for uses, tiles in sorted(by_uses.items()):
        stem = f"{tiles[0].name}_" if len(by_uses) > 1 else ""
        full, empty = (
            build.buffer(stem + name, (found.stages,), dtypes.uint64, Scope.SHARED)
            for name in ("full", "empty")
        )
        channels.append(_Channel({tile.data for tile in tiles}, *uses, full, empty))
    return channels
