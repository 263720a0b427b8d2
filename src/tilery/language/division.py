"""Division that rounds up, which `T.ceildiv` and loops with a step both need."""

from __future__ import annotations

from tilery import dtypes
from tilery.ir import Expr, build
from tilery.ir.build import Operand
from tilery.language import promotion
from tilery.language.diagnostics import mistake
from tilery.language.promotion import common_dtype
from tilery.language.tracer import active


def ceil_divide(a: Operand, b: Operand) -> Expr:
    dtype = common_dtype(promotion.promoted((a, b)), dtypes.int8)
    if dtype.is_float:
        raise mistake(f"T.ceildiv takes integers, but an operand is {dtype}", "for floats, use T.ceil(a / b)")
    a, b = promotion.convert(a, dtype), promotion.convert(b, dtype)
    divisor = build.as_int(b)
    if divisor == 1:
        return a
    if divisor is not None and divisor > 0 and build.as_int(a) is None:
        padded = build.call("add", a, divisor - 1)
        if not _may_wrap(padded):  # This is the form that the analyser can reason about.
            return build.call("floordiv", padded, b)
    remainder = build.call("floormod", a, b)
    if dtype.kind == "int" and (divisor is None or divisor < 0):
        remainder = build.call("abs", remainder)
    return build.call("add", build.call("floordiv", a, b), build.call("min", remainder, 1))


def count_steps(start: Expr, stop: Expr, step: Expr) -> Expr:
    """`len(range(start, stop, step))`, or a number below 1 if that is empty. All three have one dtype."""
    if build.as_int(start) == 0:
        return ceil_divide(stop, step)
    distance = build.call("sub", stop, start)
    if not _may_wrap(distance):
        return ceil_divide(distance, step)
    is_rising = build.call("gt", step, 0)
    stop = build.select(is_rising, build.call("max", stop, start), build.call("min", stop, start))
    first, last = build.call("floormod", start, step), build.call("floormod", stop, step)
    goes_past = build.select(is_rising, build.call("gt", last, first), build.call("lt", last, first))
    whole = build.call("sub", build.call("floordiv", stop, step), build.call("floordiv", start, step))
    return build.call("add", whole, build.cast(goes_past, step.dtype))


def _may_wrap(value: Expr) -> bool:
    """Sizes and counters cannot, since `widen_indices` makes their arithmetic exact."""
    dtype, tracer = value.dtype, active.get()
    if dtype not in (dtypes.int32, dtypes.int64):
        return True
    if tracer is None or not tracer.depends_on_data(value):
        return False
    bounds = tracer.facts.bounds(value)
    return bounds[0] <= dtypes.int32.min_value or bounds[1] >= dtypes.int32.max_value
