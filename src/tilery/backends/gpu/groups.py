"""Groups of threads: a whole block, or the range of it that a branch on thread indices selects."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilery.ir import Expr, If, Launch, Node, PrimFunc, Stmt, Var, build, evaluate
from tilery.ir.clusters import linear_thread as linear_thread
from tilery.ir.traversal import map_children
from tilery.ir.values import compute
from tilery.passes.variance import Variance


class Group(NamedTuple):
    """`count` threads from `first` on, in the order in which x runs fastest."""

    first: int
    count: int  # type: ignore[assignment]

    def is_whole_warps(self, warp_size: int) -> bool:
        return self.first % warp_size == 0 and self.count % warp_size == 0

    def covers(self, other: Group) -> bool:
        return self.first <= other.first and other.first + other.count <= self.first + self.count

    def is_apart_from(self, other: Group) -> bool:
        return self.first + self.count <= other.first or other.first + other.count <= self.first


def whole_block(launch: Launch) -> Group:
    return Group(0, math.prod(launch.threads))


def thread_indices(launch: Launch) -> dict[Var, evaluate.Array]:
    """The value of each thread variable in each thread of the block."""
    places = np.unravel_index(np.arange(math.prod(launch.threads)), launch.threads[::-1])[::-1]
    return {var: place.astype(var.dtype.numpy) for var, place in zip(launch.thread_vars, places, strict=True)}


def computed(value: Expr, known: Mapping[Var, evaluate.Array]) -> evaluate.Array | None:
    """`value`, if it depends on the `known` variables alone."""
    try:
        return compute(value, known.__getitem__)  # type: ignore[arg-type]
    except KeyError:
        return None


def for_each_thread(value: Expr, launch: Launch) -> evaluate.Array | None:
    """`value` in each thread of the block, if it depends on the thread indices alone."""
    values = computed(value, thread_indices(launch))
    return None if values is None else np.broadcast_to(values, math.prod(launch.threads))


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


class Variances(dict[Group, Variance]):
    """What differs among the threads of each group, without the branches that all of those take alike."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def __missing__(self, group: Group) -> Variance:
        launch = self._launch

        def decided(node: Node) -> Any:
            if not isinstance(node, Stmt):
                return node
            node = map_children(node, decided)
            if not isinstance(node, If):
                return node
            taken = selected(node.condition, group, launch)
            if taken is not None and taken.count in (0, group.count):
                return node.then_body if taken.count else node.else_body
            parts = build.conjuncts(node.condition)
            return replace(
                node, condition=build.all_of(p for p in parts if selected(p, group, launch) != group)
            )

        variance = self[group] = Variance(launch if group == whole_block(launch) else decided(launch))
        if group.count == 1:
            variance.varying.clear()
        return variance


def membership(group: Group, launch: Launch) -> Expr:
    """The condition that selects `group` from the block."""
    place, stop = linear_thread(launch), group.first + group.count
    return build.all_of(
        [
            build.call("ge", place, group.first) if group.first else build.TRUE,
            build.call("lt", place, stop) if stop < math.prod(launch.threads) else build.TRUE,
        ]
    )


def launch_of(func: PrimFunc) -> Launch:
    """Of the function of one launch."""
    launch = func.body[-1]
    assert isinstance(launch, Launch)
    return launch


def with_launch(func: PrimFunc, launch: Launch) -> PrimFunc:
    return replace(func, body=(*func.body[:-1], launch))
