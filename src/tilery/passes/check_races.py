"""Refuse the commonest race, where it is certain: a `T.Parallel` loop that accumulates into one cell."""

from __future__ import annotations

from collections.abc import Iterator

from tilery.errors import CompileError
from tilery.ir import Body, BufferLoad, BufferStore, Call, Continue, For, Parallel, PrimFunc, build
from tilery.ir.effects import memory_read
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import defined_vars, free_vars, walk

_ACCUMULATING = ("add", "sub", "mul", "min", "max")


def check_races(func: PrimFunc) -> PrimFunc:
    """For compiled targets, after `simplify`. The interpreter finds these, and all others, as it runs."""
    for loop in walk(func):
        if isinstance(loop, Parallel) and not any(isinstance(node, Continue) for node in walk(loop)):
            _check(loop)
    return func


def _check(loop: Parallel) -> None:
    named = {var for node in walk(loop.body) if not isinstance(node, For) for var in defined_vars(node)}
    for store in _certain_stores(loop.body):
        cell, used = BufferLoad(store.buffer, store.indices), free_vars(store.indices)
        if (
            is_per_thread(store.buffer)
            or not (
                isinstance(store.value, Call) and store.value.op in _ACCUMULATING and cell in store.value.args
            )
            or memory_read(store.indices)
            or not named.isdisjoint({*used, store.buffer.data})
        ):
            continue
        for var, extent in zip(loop.vars, loop.extents, strict=True):
            repeats_itself = store.value.op in ("min", "max") and var not in free_vars(store.value)
            if var not in used and (build.as_int(extent) or 0) > 1 and not repeats_itself:
                raise CompileError(
                    f"every iteration of {var.name} in this T.Parallel loop updates the same element of "
                    f"{store.buffer.name}, which is a race",
                    hint="use T.reduce_sum or its kin, T.atomic_add, or a T.serial loop",
                    span=store.span,
                )


def _certain_stores(body: Body) -> Iterator[BufferStore]:
    for node in body:
        if isinstance(node, BufferStore):
            yield node
        elif isinstance(node, For) and node.start == build.index(0) and build.as_int(node.stop):
            yield from _certain_stores(node.body)
