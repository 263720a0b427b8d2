"""TVM's reduction across threads: `T.tvm_thread_allreduce`, and the attribute that names its operation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilery import ir
from tilery.ir import Scope, build
from tilery.ir.warps import WARP_SIZE
from tilery.language import functions, promotion
from tilery.language.allocation import new_buffer
from tilery.language.buffers import Array, Point
from tilery.language.diagnostics import Traced, builtin, describe, here, mistake, unsupported
from tilery.language.loops import Grid
from tilery.language.regions import point_of
from tilery.language.roles import linear_thread
from tilery.language.scalars import Scalar, as_int, converted, expression, operand
from tilery.language.tracer import current
from tilery.language.warps import butterfly, check_per_thread, named

_WHAT = "T.tvm_thread_allreduce"


@dataclass(frozen=True, eq=False)
class CommutativeReducer(Traced):
    combine: Callable[[Any, Any], Any]
    identity: object

    def describe(self) -> str:
        return "a T.comm_reducer"


@builtin
def comm_reducer(combiner: Callable[[Any, Any], Any], identity: Sequence[object]) -> CommutativeReducer:
    if not callable(combiner) or not isinstance(identity, tuple | list):
        raise mistake(
            "T.comm_reducer takes a function of two values, and a list that holds its identity",
            "write T.comm_reducer(lambda a, b: a + b, [T.float32(0)])",
        )
    if len(identity) != 1:
        raise unsupported("a T.comm_reducer of several values", "reduce them one by one")
    return CommutativeReducer(combiner, identity[0])


class _Attribute(Traced):
    """It holds from where it is made: as a `with` block to the end of that, else until the next."""

    def __init__(self, reducer: CommutativeReducer) -> None:
        self._tracer = current("T.attr")
        self._outer, self._tracer.thread_reducer = self._tracer.thread_reducer, reducer

    def describe(self) -> str:
        return "a T.attr block"

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._tracer.thread_reducer = self._outer


@builtin
def attr(node: object, attr_key: object, value: object) -> _Attribute:
    if (
        not isinstance(node, CommutativeReducer)
        or not isinstance(attr_key, str)
        or attr_key != "reduce_scope"
    ):
        raise unsupported(f"T.attr with the key {attr_key!r}", 'only a T.comm_reducer\'s "reduce_scope" is')
    return _Attribute(node)


def _axes(launch: ir.Launch, indices: Sequence[object]) -> list[tuple[Scalar, int, int]]:
    """Each thread index that is reduced over, with its stride and its extent, the fastest first."""
    definitions, found = current(_WHAT).definitions, set()
    for index in indices:
        if as_int(index) == 0:
            continue
        value = expression(index, f"a thread index of {_WHAT}")
        while isinstance(value, ir.Var) and value in definitions:
            value = definitions[value]
        if value not in launch.thread_vars:
            raise mistake(
                f"{_WHAT} reduces over thread indices, but is given {describe(index)}",
                "pass what T.get_thread_binding or T.thread_binding gave",
            )
        found.add(value)
    return [
        (Scalar(var), math.prod(launch.threads[:axis]), launch.threads[axis])
        for axis, var in enumerate(launch.thread_vars)
        if var in found and launch.threads[axis] > 1
    ]


@builtin
def tvm_thread_allreduce(
    count: object,
    value: object,
    condition: object,
    out: object,
    *thread_indices: object,
    dtype: object = None,
) -> None:
    """Give `out`, in each thread, the reduction over the threads that differ only in `thread_indices`."""
    launch, tracer = check_per_thread(_WHAT), current(_WHAT)
    reducer = tracer.thread_reducer
    if as_int(count) != 1:
        raise unsupported(f"{_WHAT} of several values", "reduce them one by one")
    if not isinstance(reducer, CommutativeReducer):
        raise mistake(
            f"{_WHAT} has no operation",
            'put it under `with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", 0):`',
        )
    result, element = point_of(out, f"the result of {_WHAT}"), expression(value, "the value").dtype

    def combine(a: Scalar, b: Scalar) -> Scalar:
        combined = reducer.combine(a, b)
        only = combined[0] if isinstance(combined, tuple | list) else combined
        return Scalar(converted(only, element, "the result of T.comm_reducer"))

    counts = Scalar(promotion.truth(operand(condition, "the condition")))
    neutral = Scalar(converted(reducer.identity, element, "the identity of T.comm_reducer"))
    total = named("partial", functions.if_then_else(counts, value, neutral))

    # Shuffles take the lanes of a warp, and shared memory takes what is left.
    rest: list[tuple[int, int]] = []
    first: Any = linear_thread(launch)
    for index, stride, extent in _axes(launch, thread_indices):
        lanes = min(extent & -extent, WARP_SIZE // stride) if WARP_SIZE % stride == 0 else 1
        total, first = butterfly(total, combine, stride, lanes), first - index * stride
        rest += [(stride * lanes, extent // lanes)] * (extent > lanes)
    if rest:
        total = _through_memory(launch, total, named("first", first), rest, combine, neutral)
    result.store(total)


def _through_memory(
    launch: ir.Launch,
    total: Scalar,
    first: Any,
    axes: list[tuple[int, int]],
    combine: Callable[[Scalar, Scalar], Scalar],
    neutral: Scalar,
) -> Scalar:
    tracer = current(_WHAT)
    partials = new_buffer(
        "partials", (promotion.typed(math.prod(launch.threads)),), total.dtype, Scope.SHARED
    )
    running = new_buffer("total", (), total.dtype, Scope.VAR)
    for buffer in (partials, running):
        tracer.emit(ir.Allocate(buffer, span=here()))
    Array(partials)[linear_thread(launch)] = total
    cell = Point(running, ())
    cell.store(neutral)
    steps = Grid(_WHAT, [Scalar(build.const(extent, first.dtype)) for _, extent in axes])
    for at in steps.trace(tracer, ["k"] * len(axes)):
        offsets = (step * stride for step, (stride, _) in zip(at, axes, strict=True))
        cell.store(combine(cell.load(), named("other", Array(partials)[sum(offsets, first)])))
    return cell.load()
