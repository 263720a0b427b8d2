"""Annotations that change what a kernel computes, or how it is compiled."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilery import dtypes, ir
from tilery.arith import Analyzer
from tilery.ir import Expr, Scope, Var, build
from tilery.ir.effects import memory_read
from tilery.ir.traversal import free_vars, substitute
from tilery.ir.values import compute
from tilery.language.buffers import Array
from tilery.language.diagnostics import builtin, describe, here, mistake
from tilery.language.promotion import typed
from tilery.language.scalars import Scalar, converted, integer
from tilery.language.tracer import Kind, current
from tilery.language.views import make_view
from tilery.layout import Fragment, Layout

# How many of a layout's first indices are tried for a collision.
_TRIED_INDICES = 1 << 18


def _global_entries(what: str, given: object, value: str) -> list[tuple[Array, Any]]:
    if not isinstance(given, Mapping) or not all(isinstance(key, Array) for key in given):
        raise mistake(
            f"{what} takes a dict of buffers, but got {describe(given)}", f"write {what}({{buffer: {value}}})"
        )
    entries = [(array, each) for array, each in given.items() if array.buffer.scope is Scope.GLOBAL]
    if entries and (current(what).launch is None or current(what).innermost(Kind.PARALLEL)):
        raise mistake(
            f"{what} on the tensor {entries[0][0].name} must be inside T.Kernel, and outside T.Parallel",
            "move it to the start of each kernel that it is meant for",
        )
    return entries


@builtin
def annotate_safe_value(safe_value_map: Mapping[object, object]) -> None:
    """Choose what a load outside a tensor gives, throughout this kernel."""
    for array, value in _global_entries("T.annotate_safe_value", safe_value_map, "value"):
        padding = converted(value, array.dtype, "a safe value")
        if memory_read(padding):
            raise mistake("a safe value cannot be loaded from memory", "use a constant or a scalar parameter")
        element = ir.BufferLoad(array.buffer, (typed(0),) * len(array.shape))
        _annotate("safe_value", element, padding)


def _annotate(op: str, *args: Expr) -> None:
    current("an annotation").emit(ir.Evaluate(ir.Call(op, args, dtypes.int32), span=here()))


@builtin
def annotate_layout(layout_map: Mapping[object, object]) -> None:
    """A hint for an on-chip buffer. Of a global tensor it permutes the storage, throughout this kernel."""
    for array, layout in _global_entries("T.annotate_layout", layout_map, "layout"):
        forward = layout if inspect.isfunction(layout) else getattr(layout, "forward_fn", None)
        if forward is None or isinstance(layout, Fragment):
            raise mistake(
                f"the layout of the global tensor {array.name} must say where each element is stored",
                f"pass T.Layout({array.name}.shape, lambda i, j: [...])",
            )
        if isinstance(layout, Layout) and [*map(_size, layout.shape)] != [*map(_size, array.shape)]:
            raise mistake(f"the layout's shape is not that of {array.describe()}", f"pass {array.name}.shape")
        _permute(array, forward)


def _size(value: object) -> Expr:
    return Analyzer(current("a layout").definitions).simplify(
        build.cast(integer(value, "a size"), dtypes.int64)
    )


def _permute(array: Array, forward: Any) -> None:
    tracer, shape = current("T.annotate_layout"), array.buffer.shape
    counters = tuple(build.var("ijklmn"[axis % 6], size.dtype) for axis, size in enumerate(shape))
    places = forward(*map(Scalar, counters))
    places = places if isinstance(places, tuple | list) else [places]
    indices = tuple(integer(place, "a result of a layout") for place in places)
    if memory_read(indices) or not counters:
        raise mistake("a layout must be arithmetic on a tensor's indices", "index the tensor by hand instead")
    sizes = dict(zip(counters, shape, strict=True))
    _check_distinct(array, indices, sizes)
    extents = tuple(_extent(index, sizes) for index in indices)
    stored = make_view("a layout", array, extents, array.dtype, is_whole=False).buffer
    block = tracer.open(Kind.PARALLEL, counters)
    _annotate("stored_at", ir.BufferLoad(array.buffer, counters), ir.BufferLoad(stored, indices))
    tracer.emit_compound(ir.Parallel(counters, shape, tracer.close(block), span=here()))


def _extent(index: Expr, sizes: Mapping[Var, Expr]) -> Expr:
    """One more than the largest value of `index`."""
    known, dynamic = Analyzer(), {}
    for var, size in sizes.items():
        count = build.as_int(size)
        known.set_range(var, (0, 2**31 - 1 if count is None else max(count, 1) - 1))
        if count is None and var in free_vars(index):
            dynamic[var] = build.call("sub", size, 1)
    high = known.bounds(index)[1]
    if not dynamic or high < 1 << 20:  # A remainder bounds it.
        return typed(high + 1)
    match known.simplify(index):
        case Var() as var:
            return sizes[var]
        case ir.Call("floordiv", (Var(), ir.Const(step))) if step > 0:
            return build.call("add", substitute(index, dynamic), 1)
    raise mistake(
        "the extent of a result of this layout is unknown", "use i, i // c or i % c on a dynamic axis"
    )


def _check_distinct(array: Array, indices: Sequence[Expr], sizes: Mapping[Var, Expr]) -> None:
    if not all(var in sizes for var in free_vars(tuple(indices))):
        return
    counts = [64 if (count := build.as_int(size)) is None else count for size in sizes.values()]
    while math.prod(counts) > _TRIED_INDICES:
        counts[counts.index(max(counts))] = max(counts) // 2
    grid: dict[Expr, Any] = dict(zip(sizes, np.indices(counts).reshape(len(counts), -1), strict=True))
    values = (compute(index, lambda var: grid[var].astype(var.dtype.numpy)) for index in indices)
    places = np.stack([np.broadcast_to(value, math.prod(counts)) for value in values])
    ordered = places[:, np.lexsort(places)]
    if (places < 0).any() or (ordered[:, 1:] == ordered[:, :-1]).all(axis=0).any():
        raise mistake(
            f"this layout does not give each element of {array.name} a place of its own",
            "map distinct indices to distinct ones, none of them negative",
        )


@builtin
def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Defaults for `pass_configs`. Those given to `jit` or `compile` win."""
    if not isinstance(configs, Mapping):
        raise mistake(
            f"T.annotate_pass_configs takes a dict, but got {describe(configs)}", "pass {key: value}"
        )
    for key, value in configs.items():
        items = tuple(value) if isinstance(value, tuple | list) else (value,)
        if not all(item is None or type(item) in (bool, int, str) for item in items):
            raise mistake(f"the option {key} is {describe(value)}", "give a bool, an int, a string or a list")
        kept = items if isinstance(value, list) else value
        current("T.annotate_pass_configs").pass_configs[str(key)] = kept


@builtin
def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    """Flags for the target's compiler, ahead of those given to `jit` or `compile`."""
    texts = list(flags) if isinstance(flags, tuple | list) else [flags]
    if not all(isinstance(text, str) for text in texts):
        raise mistake("T.annotate_compile_flags takes a string or a list of them", 'pass one such as ["-O2"]')
    current("T.annotate_compile_flags").compile_flags += map(str, texts)
