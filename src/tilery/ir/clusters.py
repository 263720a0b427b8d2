"""The place of a block in its cluster, and of a thread in its block."""

from __future__ import annotations

import math

from tilery import dtypes
from tilery.ir import build
from tilery.ir.nodes import Expr, Launch


def block_rank(launch: Launch) -> Expr:
    """A block's place in its cluster, as an int32."""
    terms = []
    for axis, (var, extent) in enumerate(zip(launch.block_vars, launch.cluster, strict=False)):
        if extent > 1:
            place, step = (
                build.cast(build.call("floormod", var, extent), dtypes.int32),
                math.prod(launch.cluster[:axis]),
            )
            terms.append(place if step == 1 else build.call("mul", place, step))
    rank = terms.pop(0) if terms else build.const(0, dtypes.int32)
    for term in terms:
        rank = build.call("add", rank, term)
    return rank


def linear_thread(launch: Launch) -> Expr:
    """A thread's place in its block, once indices are widened."""
    place: Expr = build.index(0)
    for var, extent in reversed(list(zip(launch.thread_vars, launch.threads, strict=True))):
        if extent > 1:
            place = (
                var if place == build.index(0) else build.call("add", build.call("mul", place, extent), var)
            )
    return place
