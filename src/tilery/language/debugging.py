"""Calls that show and check values while a kernel runs."""

from __future__ import annotations

from tilery.ir import Assert, Expr, Print
from tilery.language import promotion
from tilery.language.buffers import Array, Slice
from tilery.language.diagnostics import builtin, here, mistake
from tilery.language.functions import extract_lane
from tilery.language.regions import elements, region_of
from tilery.language.scalars import Scalar, expression, operand
from tilery.language.tracer import current


@builtin
def device_assert(cond: object, msg: object = "") -> None:
    """Check a condition while the kernel runs, even a constant one."""
    condition = promotion.truth(operand(cond, "the condition of T.device_assert"))
    current("T.device_assert").emit(Assert(condition, str(msg) or "T.device_assert", span=here()))


@builtin
def print_(obj: object = None, msg: object = "") -> None:
    """Print a scalar, each element of a buffer or a slice, or only `msg`, while the kernel runs."""
    tracer = current("T.print")
    if tracer.launch is None:
        raise mistake(
            "T.print is outside T.Kernel",
            "move it inside `with T.Kernel(...)`; Python's own print shows compile-time values",
        )
    if isinstance(obj, str) and msg == "":
        obj, msg = None, obj
    if obj is None:
        tracer.emit(Print((str(msg),), (), span=here()))
        return
    label = f"{msg}: " if str(msg) else ""
    if not isinstance(obj, Array | Slice):
        tracer.emit(_line((label,), (), expression(obj, "the value of T.print")))
        return
    for (point,) in elements(tracer, region_of(obj, "the buffer of T.print"), is_shared=False):
        name, rank = point.buffer.name, len(point.indices)
        texts = (f"{label}{name}[", *[", "] * (rank - 1), "] = ") if rank else (f"{label}{name} = ",)
        tracer.emit(_line(texts, point.index_exprs(), point.load().expr))


def _line(texts: tuple[str, ...], indices: tuple[Expr, ...], value: Expr) -> Print:
    """It ends in `value`, or in the lanes of a vector."""
    count = value.dtype.lanes
    lanes = [extract_lane(Scalar(value), lane).expr for lane in range(count)] if count > 1 else [value]
    return Print((*texts, *[", "] * (count - 1), ""), (*indices, *lanes), span=here())
