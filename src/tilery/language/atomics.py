"""Atomic updates, of one element or of each element of a tile."""

from __future__ import annotations

from tilery import ir
from tilery.ir import Scope
from tilery.ir.atomics import MEMORY_ORDERS
from tilery.language.buffers import Array, Point, Slice, suggested_name
from tilery.language.diagnostics import builtin, describe, here, mistake
from tilery.language.elementwise import consecutive
from tilery.language.regions import elements, paired, point_of, region_of
from tilery.language.scalars import Scalar, Symbol, converted, static_flag
from tilery.language.tile_ops import is_within_one_iteration
from tilery.language.tracer import Kind, Tracer, current


def _order(what: str, given: object, allowed: tuple[str, ...]) -> str:
    order = "relaxed" if given is None else given
    if not isinstance(order, str) or order not in allowed:
        suffix = f" for {what}" * (isinstance(order, str) and order in MEMORY_ORDERS)
        raise mistake(f"{order!r} is not a memory order{suffix}", f"use one of {', '.join(allowed)}")
    return order


def _update(
    tracer: Tracer, op: str, point: Point, value: object, order: str, previous: ir.Var | None = None
) -> None:
    operand = converted(value, point.buffer.dtype, f"the value of T.atomic_{op}")
    tracer.emit(ir.Atomic(op, point.buffer, point.index_exprs(), operand, previous, order, span=here()))
    if previous is not None and op != "load":
        tracer.unnamed_results.add(previous)


def _is_tile(value: object) -> bool:
    """A slice, a buffer, or an element that no name has made a mere value of."""
    if isinstance(value, Scalar):
        return (
            isinstance(value.expr, ir.BufferLoad)
            and value.expr.buffer.scope is not Scope.VAR
            and bool(value.origin)
        )
    return isinstance(value, Array | Slice)


def _atomic(op: str, dst: object, value: object, memory_order: object, return_prev: object) -> Scalar | None:
    what = f"T.atomic_{op}"
    tracer = current(what)
    tracer.check_unconditional(what)
    order = _order(what, memory_order, MEMORY_ORDERS)
    target = region_of(dst, f"the destination of {what}")
    if target.buffer.dtype.kind == "bool" and op == "add":
        raise mistake(f"{what} cannot add to bool", f"make {target.buffer.name} int32")
    wants_previous = static_flag(return_prev, "return_prev")

    if isinstance(dst, Array) and not target.axes and not isinstance(value, Array | Slice):
        dst = dst[(0,) * len(dst.shape)]  # A buffer of one element is that element.
    if isinstance(dst, Scalar) and not isinstance(value, Array | Slice):
        point = point_of(dst, what)
        previous = _previous(point) if wants_previous else None
        _update(tracer, op, point, value, order, previous)
        return None if previous is None else Symbol(previous)
    if wants_previous:
        raise mistake(f"{what} on a tile has no previous value to return", "update single elements in a loop")

    if not _is_tile(value):
        operand = Scalar(converted(value, target.buffer.dtype, f"the value of {what}"))
        parts = (operand.expr, *target.starts, *target.extents)
        is_shared = not tracer.innermost(Kind.PARALLEL) and not any(map(tracer.varies_by_thread, parts))
        for (point,) in elements(tracer, target, is_shared=is_shared):
            _update(tracer, op, point, operand, order)
        return None
    source, target = paired(tracer, what, value, dst)
    is_private = is_within_one_iteration(tracer, source, target)
    if is_private or order != "relaxed":  # A copy's atomics are relaxed.
        is_private = is_private or any(map(tracer.varies_by_thread, (source, target)))
        for from_point, to_point in elements(tracer, source, target, is_shared=not is_private):
            _update(tracer, op, to_point, from_point.load(), order)
    else:
        tracer.emit(ir.Copy(source, target, op, span=here()))
    return None


@builtin
def atomic_add(
    dst: object,
    value: object,
    memory_order: object = None,
    return_prev: object = False,
    use_tma: object = False,
    annotations: object = None,
) -> Scalar | None:
    """Add to an element in one step, or elementwise if either side is a buffer or a slice."""
    return _atomic("add", dst, value, memory_order, return_prev)


@builtin
def atomic_max(
    dst: object,
    value: object,
    memory_order: object = None,
    return_prev: object = False,
    annotations: object = None,
) -> Scalar | None:
    return _atomic("max", dst, value, memory_order, return_prev)


@builtin
def atomic_min(
    dst: object,
    value: object,
    memory_order: object = None,
    return_prev: object = False,
    annotations: object = None,
) -> Scalar | None:
    return _atomic("min", dst, value, memory_order, return_prev)


def _element(what: str, value: object) -> tuple[Tracer, Point]:
    tracer = current(what)
    tracer.check_unconditional(what)
    if isinstance(value, Array) and not region_of(value, what).axes:
        value = value[(0,) * len(value.shape)]
    if not isinstance(value, Scalar):
        raise mistake(f"{what} works on one element, but got {describe(value)}", "index it, as in Flags[i]")
    return tracer, point_of(value, f"the element of {what}")


@builtin
def atomic_or(
    dst: object, value: object, memory_order: object = None, return_prev: object = False
) -> Scalar | None:
    tracer, point = _element("T.atomic_or", dst)
    dtype, order = point.buffer.dtype, _order("T.atomic_or", memory_order, MEMORY_ORDERS)
    if dtype.is_float:
        raise mistake(
            f"T.atomic_or takes integers, not {dtype}", f"make {point.buffer.name} an integer tensor"
        )
    previous = _previous(point) if static_flag(return_prev, "return_prev") else None
    _update(tracer, "bit_or", point, value, order, previous)
    return None if previous is None else Symbol(previous)


def _previous(point: Point) -> ir.Var:
    return ir.Var(suggested_name("previous"), ir.PrimType(point.buffer.dtype), span=here())


@builtin
def atomic_load(src: object, memory_order: object = "seq_cst") -> Scalar:
    tracer, point = _element("T.atomic_load", src)
    order = _order("T.atomic_load", memory_order, ("relaxed", "consume", "acquire", "seq_cst"))
    _update(tracer, "load", point, 0, order, loaded := _previous(point))
    return Symbol(loaded)


@builtin
def atomic_store(dst: object, src: object, memory_order: object = "seq_cst") -> None:
    tracer, point = _element("T.atomic_store", dst)
    order = _order("T.atomic_store", memory_order, ("relaxed", "release", "seq_cst"))
    _update(tracer, "exchange", point, src, order)


def _add_consecutive(count: int, dst: object, value: object, return_prev: object) -> Scalar | None:
    """Each element is updated in one step, as on a GPU, but not all of them together."""
    what = f"T.atomic_addx{count}"
    tracer, wants_previous = current(what), static_flag(return_prev, "return_prev")
    values = [source.load() for source in consecutive(value, count, f"the value of {what}")]
    targets = consecutive(dst, count, f"the destination of {what}")
    olds = [_previous(target) if wants_previous else None for target in targets]
    for target, each, old in zip(targets, values, olds, strict=True):
        _update(tracer, "add", target, each, "relaxed", old)
    lanes = tuple(filter(None, olds))
    return Scalar(ir.Call("vector", lanes, lanes[0].dtype.with_lanes(count), span=here())) if lanes else None


@builtin
def atomic_addx2(dst: object, value: object, return_prev: object = False) -> Scalar | None:
    """Add the two elements from `value` on to those from `dst` on."""
    return _add_consecutive(2, dst, value, return_prev)


@builtin
def atomic_addx4(dst: object, value: object, return_prev: object = False) -> Scalar | None:
    """Add the four elements from `value` on to those from `dst` on."""
    return _add_consecutive(4, dst, value, return_prev)
