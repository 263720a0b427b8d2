"""`T.sync_grid` as a counter in global memory. The launch is cooperative, so all blocks run at once."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

from tilery import dtypes
from tilery.ir import (
    Allocate,
    Atomic,
    Body,
    Break,
    Buffer,
    BufferStore,
    Call,
    Evaluate,
    If,
    Launch,
    Node,
    PrimFunc,
    Scope,
    While,
    build,
)
from tilery.ir.build import call
from tilery.ir.clusters import linear_thread
from tilery.ir.traversal import rewrite, walk
from tilery.ir.waits import is_grid_barrier

_FIRST = (build.index(0),)
_ZERO = build.const(0, dtypes.uint32)
_TOP_BIT = 1 << 31


def lower_grid_barriers(func: PrimFunc) -> PrimFunc:
    """On the whole program, since each call needs a counter of its own, which a small launch clears.

    Before:  T.sync_grid()
    After:   T.sync_grid(); T.sync_threads(); if tx == 0: (arrive, and poll); T.sync_threads()

    What is left of `sync_grid` is a fence, and tells the host to launch cooperatively.
    """

    def rule(launch: Node) -> Any:
        if not isinstance(launch, Launch) or not any(map(is_grid_barrier, walk(launch))):
            return launch
        counter = build.buffer("grid_arrivals", (1,), dtypes.uint32, Scope.GLOBAL)
        threads = tuple(map(build.var, ("tx", "ty", "tz")))
        store = BufferStore(counter, _FIRST, _ZERO, span=launch.span)
        clear = Launch(
            (build.var("bx"),), (build.index(1),), threads, launch.threads, (store,), span=launch.span
        )

        def lowered(node: Node) -> Any:
            is_barrier = isinstance(node, Evaluate) and is_grid_barrier(node.call)
            return _barrier(node, launch, counter) if is_barrier else node

        return Allocate(counter, span=launch.span), clear, replace(launch, body=rewrite(launch.body, lowered))

    return rewrite(func, rule)


def _barrier(node: Any, launch: Launch, counter: Buffer) -> Body:
    """The arrivals of one round add up to 2**31, so the last of them flips the top bit."""
    blocks = build.cast(reduce(lambda a, b: call("mul", a, b), launch.grid), dtypes.uint32)
    is_first = build.all_of(call("eq", var, 0) for var in launch.block_vars)
    share = build.select(is_first, call("sub", _TOP_BIT + 1, blocks), build.const(1, dtypes.uint32))
    before, seen = build.var("before", dtypes.uint32), build.var("seen", dtypes.uint32)
    has_flipped = call("ge", call("bit_xor", before, seen), _TOP_BIT)
    poll = Atomic("load", counter, _FIRST, _ZERO, seen, "acquire", span=node.span)
    meet = (
        Atomic("add", counter, _FIRST, share, before, "acq_rel", span=node.span),
        While(build.TRUE, (poll, If(has_flipped, (Break(),))), span=node.span),
    )
    block = Evaluate(Call("sync_threads", (), dtypes.int32), span=node.span)
    return node, block, If(call("eq", linear_thread(launch), 0), meet, span=node.span), block
