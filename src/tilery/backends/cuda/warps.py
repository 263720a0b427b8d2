"""Warp operations under divergence. The hardware waits for every lane that a mask names."""

from __future__ import annotations

from dataclasses import replace

from tilery import dtypes
from tilery.backends.gpu import groups
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Break,
    BufferLoad,
    BufferStore,
    Call,
    Expr,
    For,
    If,
    PrimFunc,
    Scope,
    Stmt,
    While,
    build,
)
from tilery.ir.traversal import walk
from tilery.ir.warps import WARP_SIZE, is_across_threads
from tilery.passes.emulate_warps import emulated
from tilery.passes.jumps import jumps_to_flags
from tilery.passes.simplify import escaping_jumps
from tilery.passes.variance import Variance

_ALL_LANES = build.const(0xFFFFFFFF, dtypes.uint32)


def track_lanes(func: PrimFunc) -> PrimFunc:
    """Take out of each mask the lanes that do not reach its operation.

    Before:  if x > 0: y = shuffle(0xffffffff, x)
    After:   lanes = ballot(0xffffffff, x > 0); if x > 0: y = shuffle(lanes, x)
    """
    launch = groups.launch_of(func)
    if not _exchanges(launch):
        return func
    return groups.with_launch(func, replace(launch, body=_Tracker(func).body(launch.body, _ALL_LANES, True)))


def _exchanges(node: Stmt) -> bool:
    return any(map(is_across_threads, walk(node)))


def _ballot(lanes: Expr, vote: Expr, like: Stmt) -> Bind:
    result = build.var("lanes", dtypes.uint32)
    return Bind(result, Call("warp_ballot", (lanes, vote), dtypes.uint32), span=like.span)


class _Tracker:
    def __init__(self, func: PrimFunc) -> None:
        self._launch = groups.launch_of(func)
        self._variance = Variance(self._launch)

    def body(self, body: Body, lanes: Expr, is_whole_block: bool) -> Body:
        return tuple(
            part
            for node in body
            for part in (self._statement(node, lanes, is_whole_block) if _exchanges(node) else (node,))
        )

    def _statement(self, node: Stmt, lanes: Expr, is_whole_block: bool) -> Body:
        match node:
            case Bind(_, Call("block_count")):
                return (node,) if is_whole_block else emulated(node, self._launch)
            case Bind(_, Call(_, (mask, *operands)) as call):
                both = mask if lanes == _ALL_LANES else build.call("bit_and", mask, lanes)
                return (
                    replace(
                        node, value=replace(call, args=(lanes if mask == _ALL_LANES else both, *operands))
                    ),
                )
            case If(condition, then_body, else_body) if self._parts_lanes(condition):
                taken = Bind(build.var("taken", dtypes.bool_), condition, span=node.span)
                ayes = _ballot(lanes, taken.var, node)
                noes = build.call("bit_xor", lanes, ayes.var)
                arms = self.body(then_body, ayes.var, False), self.body(else_body, noes, False)
                return taken, ayes, If(taken.var, *arms, span=node.span)
            case If(condition, then_body, else_body):
                is_whole_block &= not self._variance.varies(condition)
                arms = (
                    self.body(then_body, lanes, is_whole_block),
                    self.body(else_body, lanes, is_whole_block),
                )
                return (If(condition, *arms, span=node.span),)
        assert isinstance(node, For | While), node
        if self._variance.loop_diverges(node):
            return self._divergent_loop(node, lanes)
        return (replace(node, body=self.body(node.body, lanes, is_whole_block)),)

    def _parts_lanes(self, condition: Expr) -> bool:
        holds = groups.for_each_thread(condition, self._launch)
        if holds is None:
            return self._variance.varies(condition)
        return bool((holds != holds[::WARP_SIZE].repeat(WARP_SIZE)[: len(holds)]).any())

    def _divergent_loop(self, loop: For | While, lanes: Expr) -> Body:
        """Lanes leave only at the top, where those that stay count themselves."""
        inside, alive, going = (
            build.buffer(name, (), dtype, Scope.VAR)
            for name, dtype in (("lanes", dtypes.uint32), ("alive", dtypes.bool_), ("going", dtypes.bool_))
        )
        setup: list[Stmt] = [Allocate(inside), BufferStore(inside, (), lanes)]
        step: Body = ()
        if isinstance(loop, For):
            counter, stop = (
                build.buffer("next", (), loop.var.dtype, Scope.VAR),
                build.var("stop", loop.var.dtype),
            )
            setup += Allocate(counter), BufferStore(counter, (), loop.start), Bind(stop, loop.stop)
            condition = build.call("lt", BufferLoad(counter, ()), stop)
            step = (
                Bind(loop.var, BufferLoad(counter, ())),
                BufferStore(counter, (), build.call("add", loop.var, 1)),
            )
        else:
            condition = loop.condition
        body = loop.body
        if escaping_jumps(body):
            setup += Allocate(alive), BufferStore(alive, (), build.TRUE), Allocate(going)
            condition = build.all_of([BufferLoad(alive, ()), condition])
            body = (BufferStore(going, (), build.TRUE), *jumps_to_flags(body, alive, going))
            self._variance.varying.add(going.data)
        stays = Bind(build.var("stays", dtypes.bool_), condition, span=loop.span)
        stayers = _ballot(BufferLoad(inside, ()), stays.var, loop)
        test = (
            stays,
            stayers,
            BufferStore(inside, (), stayers.var),
            If(build.call("not", stays.var), (Break(),)),
        )
        return (
            *setup,
            While(build.TRUE, (*test, *step, *self.body(body, stayers.var, False)), span=loop.span),
        )
