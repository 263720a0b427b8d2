"""Groups of threads: a whole block, or the range of it that a branch on thread indices selects."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilery.ir import Call, Cast, Const, Expr, Launch, Select, Var, build, evaluate


class Group(NamedTuple):
    """`count` threads from `first` on, in the order in which x runs fastest."""

    first: int
    count: int  # type: ignore[assignment]

    def is_whole_warps(self, warp_size: int) -> bool:
        return self.first % warp_size == 0 and self.count % warp_size == 0


def whole_block(launch: Launch) -> Group:
    return Group(0, math.prod(launch.threads))


def linear_thread(launch: Launch) -> Expr:
    """A thread's place in its block."""
    place: Expr = build.index(0)
    for var, extent in reversed(list(zip(launch.thread_vars, launch.threads, strict=True))):
        if extent > 1:
            place = (
                var if place == build.index(0) else build.call("add", build.call("mul", place, extent), var)
            )
    return place


def for_each_thread(value: Expr, launch: Launch) -> evaluate.Array | None:
    """`value` in each thread of the block, if it depends on the thread indices alone."""
    places = np.unravel_index(np.arange(math.prod(launch.threads)), launch.threads[::-1])
    indices = {
        var: place.astype(var.dtype.numpy)
        for var, place in zip(launch.thread_vars, places[::-1], strict=True)
    }

    def compute(node: Expr) -> evaluate.Array:
        match node:
            case Var():
                return indices[node]
            case Const():
                return build.as_array(node)
            case Cast(operand):
                return evaluate.convert(compute(operand), node.dtype)
            case Select(condition, if_true, if_false):
                return np.where(compute(condition), compute(if_true), compute(if_false))
            case Call(op, args) if evaluate.can_apply(op):
                return evaluate.apply(op, [compute(arg) for arg in args], node.dtype)
        raise KeyError(node)

    try:
        return np.broadcast_to(compute(value), places[0].shape)
    except KeyError:
        return None


def selected(condition: Expr, group: Group, launch: Launch, holds: bool = True) -> Group | None:
    """The threads of `group` for which `condition` is `holds`, if they are known and form a range."""
    values = for_each_thread(condition, launch)
    if values is None:
        return None
    chosen = np.flatnonzero(values[group.first : group.first + group.count] == holds)
    if not len(chosen):
        return Group(group.first, 0)
    is_range = chosen[-1] - chosen[0] + 1 == len(chosen)
    return Group(group.first + int(chosen[0]), len(chosen)) if is_range else None
