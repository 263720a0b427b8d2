"""Reductions and scans of tiles."""

from __future__ import annotations

from collections.abc import Callable

from tilery import ir
from tilery.ir import Region
from tilery.ir.storage import is_per_thread
from tilery.language.diagnostics import builtin, here, mistake
from tilery.language.regions import shape_text
from tilery.language.scalars import static_flag, static_int
from tilery.language.tile_ops import check_shareable, on_chip
from tilery.language.tracer import Tracer, current

# The operator of each kind of reduction, and whether it takes absolute values.
_REDUCTIONS = {
    "sum": ("add", False),
    "abssum": ("add", True),
    "max": ("max", False),
    "absmax": ("max", True),
    "min": ("min", False),
    "bitand": ("bit_and", False),
    "bitor": ("bit_or", False),
    "bitxor": ("bit_xor", False),
}


def _operands(
    tracer: Tracer, what: str, op: str, src: object, dst: object, dim: object
) -> tuple[Region, Region, int]:
    source, target = on_chip(src, f"the source of {what}"), on_chip(dst, f"the result of {what}")
    rank, axis = len(source.extents), static_int(dim, "dim")
    if not -rank <= axis < rank:
        raise mistake(
            f"{what} is given dim={axis}, but {source.buffer.name} has shape {shape_text(source)}",
            f"pass a dim from {-rank} to {rank - 1}" if rank else "pass a tile, not a scalar",
        )
    if is_per_thread(source.buffer) != is_per_thread(target.buffer):
        raise mistake(
            f"{what} cannot mix a per-thread buffer with a tile of the block: "
            f"{source.buffer.name} is {source.buffer.scope}, {target.buffer.name} is {target.buffer.scope}",
            "make both T.alloc_fragment or T.alloc_shared, or both T.alloc_local",
        )
    if op.startswith("bit_") and (source.buffer.dtype.is_float or target.buffer.dtype.is_float):
        raise mistake(f"{what} takes integers, not floats", "allocate both tiles with an integer dtype")
    if op == "add" and target.buffer.dtype.kind == "bool":
        raise mistake(f"{what} cannot sum into bool", f"allocate {target.buffer.name} as int32")
    check_shareable(tracer, what, source, target)
    return source, target, axis % rank


def _matched(tracer: Tracer, source: Region, axes: list[int], target: Region) -> Region | None:
    """`target` with the very extents of `source`'s `axes`, if it has those values."""
    wanted = [source.extents[axis] for axis in axes]
    given = [target.extents[axis] for axis in target.axes]
    if len(wanted) != len(given) or not all(map(tracer.facts.are_equal, wanted, given)):
        return None
    extents = dict(zip(target.axes, wanted, strict=True))
    matched = tuple(extents.get(axis, extent) for axis, extent in enumerate(target.extents))
    return Region(target.buffer, target.starts, matched, span=target.span)


@builtin
def reduce(
    buffer: object,
    out: object,
    reduce_type: str,
    dim: object = -1,
    clear: object = True,
    batch: object = 1,
    nan_propagate: object = False,
    annotations: object = None,
) -> None:
    """Fold `buffer` along `dim` into `out`. Unless `clear`, combine the result with what `out` holds."""
    if not isinstance(reduce_type, str) or reduce_type not in _REDUCTIONS:
        raise mistake(f"{reduce_type!r} is not a kind of reduction", f"use one of {', '.join(_REDUCTIONS)}")
    what, (op, is_absolute) = f"T.reduce_{reduce_type}", _REDUCTIONS[reduce_type]
    tracer = current(what)
    source, given, axis = _operands(tracer, what, op, buffer, out, dim)
    target = _matched(tracer, source, [kept for kept in source.axes if kept != axis], given)
    if target is None:
        expected = Region(source.buffer, (), source.extents[:axis] + source.extents[axis + 1 :])
        needed = shape_text(expected) if expected.extents else "(1,)"
        raise mistake(
            f"{what} of {source.buffer.name} {shape_text(source)} along dim {axis} gives shape {needed}, "
            f"but {given.buffer.name} has shape {shape_text(given)}",
            f"allocate {given.buffer.name} with shape {needed}, or check dim",
        )
    if static_flag(nan_propagate, "nan_propagate") and op in ("max", "min") and target.buffer.dtype.is_float:
        op += "_nan"
    tracer.emit(ir.Reduce(op, source, target, axis, static_flag(clear, "clear"), is_absolute, span=here()))


def _folding(kind: str) -> Callable[..., None]:
    def function(
        buffer: object,
        out: object,
        dim: object = -1,
        clear: object = True,
        batch: object = 1,
        annotations: object = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear)

    function.__name__ = function.__qualname__ = f"reduce_{kind}"
    return builtin(function)


def _comparing(kind: str) -> Callable[..., None]:
    def function(
        buffer: object,
        out: object,
        dim: object = -1,
        clear: object = True,
        batch: object = 1,
        nan_propagate: object = False,
        annotations: object = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear, nan_propagate=nan_propagate)

    function.__name__ = function.__qualname__ = f"reduce_{kind}"
    return builtin(function)


reduce_sum, reduce_bitand, reduce_bitor, reduce_bitxor = map(_folding, ("sum", "bitand", "bitor", "bitxor"))
reduce_max, reduce_min, reduce_absmax = map(_comparing, ("max", "min", "absmax"))


@builtin
def reduce_abssum(
    buffer: object, out: object, dim: object = -1, batch: object = 1, annotations: object = None
) -> None:
    reduce(buffer, out, "abssum", dim)


def _scan(what: str, op: str, src: object, dst: object, dim: object, reverse: object) -> None:
    tracer = current(what)
    source, given, axis = _operands(tracer, what, op, src, src if dst is None else dst, dim)
    target = _matched(tracer, source, list(source.axes), given)
    if target is None:
        raise mistake(
            f"{what} keeps the shape {shape_text(source)} of {source.buffer.name}, "
            f"but {given.buffer.name} has shape {shape_text(given)}",
            "give both the same shape, or leave out dst to scan in place",
        )
    tracer.emit(ir.Scan(op, source, target, axis, static_flag(reverse, "reverse"), span=here()))


@builtin
def cumsum(
    src: object, dst: object = None, dim: object = 0, reverse: object = False, annotations: object = None
) -> None:
    """Inclusive running sum, in place without `dst`."""
    _scan("T.cumsum", "add", src, dst, dim, reverse)


@builtin
def cummax(
    src: object, dst: object = None, dim: object = 0, reverse: object = False, annotations: object = None
) -> None:
    """Inclusive running maximum, in place without `dst`."""
    _scan("T.cummax", "max", src, dst, dim, reverse)
