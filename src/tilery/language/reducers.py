"""Reducers: fragments that many iterations of a `T.Parallel` loop may update.

An update is an `Atomic`, which `passes.fold_updates` turns into a reduction where it can. So a reducer
always holds its whole result, and finalising it only copies.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilery import ir
from tilery.ir import Expr, build
from tilery.ir.intrinsics import identity
from tilery.language import tile_ops
from tilery.language.allocation import alloc_fragment
from tilery.language.buffers import Array, Point
from tilery.language.diagnostics import builtin, describe, here, mistake
from tilery.language.regions import point_of
from tilery.language.scalars import Scalar, converted
from tilery.language.tracer import Kind, current

_OPERATORS = {
    "sum": "add",
    "max": "max",
    "min": "min",
    "bitand": "bit_and",
    "bitor": "bit_or",
    "bitxor": "bit_xor",
}


@dataclass(frozen=True)
class _Update:
    point: Point
    op: str
    converts: bool = True  # whether the operand may be converted in place of the result

    def emit(self, value: object) -> None:
        """It counts once for each iteration of a parallel loop, and elsewhere once for each thread."""
        buffer = self.point.buffer
        if isinstance(value, Scalar):
            value = Scalar(self._within_range(value.expr))
        operand, indices = converted(value, buffer.dtype, "an update"), self.point.index_exprs()
        current("a reducer").emit(ir.Atomic(self.op, buffer, indices, operand, span=here()))

    def _within_range(self, value: Expr) -> Expr:
        """A wider integer that loses the comparison must not wrap into one that wins it."""
        given, own = value.dtype, self.point.buffer.dtype
        if given.is_integer and own.is_integer:
            if self.op == "min" and given.max_value > own.max_value:
                return build.call("min", value, build.const(own.max_value, given))
            if self.op == "max" and given.min_value < own.min_value:
                return build.call("max", value, build.const(own.min_value, given))
        return value

    def operand_of(self, value: Expr) -> Expr | None:
        """The `x` for which `value` is `op(element, x)`."""
        match value:
            case ir.Cast(inner) if self.converts:
                return self.operand_of(inner)
            case ir.Call("sub", (a, b)) if self.op == "add":
                return self.operand_of(ir.Call("add", (a, build.call("neg", b)), value.dtype))
            case ir.Call(op, (a, b)) if op == self.op:
                for side, other in ((a, b), (b, a)):
                    bare = side.value if self.converts and isinstance(side, ir.Cast) else side
                    if bare == ir.BufferLoad(self.point.buffer, self.point.index_exprs()):
                        return other
                    if (part := self.operand_of(side)) is not None:
                        return build.call(op, build.cast(part, other.dtype), other)
        return None


class Reducer(Array):
    __slots__ = ("is_finalized", "op")
    op: str
    is_finalized: bool

    def __setitem__(self, key: object, value: object) -> None:
        target = self[key]
        if isinstance(target, Scalar) and isinstance(value, Scalar):
            point = point_of(target, "a reducer")
            update = _Update(point, self.op, converts=not (self.is_finalized and _has_one_iteration(point)))
            operand = update.operand_of(value.expr)
            if operand is not None and not self._is_plain_store((operand, *update.point.index_exprs())):
                return update.emit(Scalar(operand))
        super().__setitem__(key, value)

    def _is_plain_store(self, parts: tuple[Expr, ...]) -> bool:
        """Whether all threads alike adjust a finished result."""
        tracer = current("a reducer")
        return self.is_finalized and not (
            tracer.innermost(Kind.PARALLEL) or any(map(tracer.varies_by_thread, parts))
        )


def _has_one_iteration(point: Point) -> bool:
    """Whether each iteration of the parallel loops around it has an element to itself."""
    loops = [block for block in current("a reducer").blocks if block.kind is Kind.PARALLEL]
    return bool(loops) and all(var in point.index_exprs() for loop in loops for var in loop.counters)


@builtin
def alloc_reducer(shape: object, dtype: object, op: str = "sum", replication: object = None) -> Any:
    if not isinstance(op, str) or op not in _OPERATORS:
        raise mistake(f"{op!r} is not the operation of a reducer", f"use one of {', '.join(_OPERATORS)}")
    if not isinstance(replication, str | None) or replication not in (None, "all", "none"):
        raise mistake(f"replication cannot be {replication!r}", 'leave it out, or pass "all" or "none"')
    reducer = Reducer(alloc_fragment(shape, dtype).buffer)
    reducer.op, reducer.is_finalized = _OPERATORS[op], False
    if op.startswith("bit") and reducer.dtype.is_float:
        raise mistake(f"a {op} reducer holds integers, not {reducer.dtype}", "give it an integer dtype")
    if op == "sum" and reducer.dtype.kind == "bool":
        raise mistake("a reducer cannot sum into bool", 'make it int32, or pass op="bitor"')
    current("T.alloc_reducer").reducers[reducer.buffer] = reducer.op
    return reducer


def _operator_of(given: object, buffer: ir.Buffer | None, what: str) -> str:
    reducers = current(what).reducers
    if buffer not in reducers:
        raise mistake(f"{what} takes a reducer, but got {describe(given)}", "make it with T.alloc_reducer")
    return reducers[buffer]


@builtin
def reducer_init(reducer: Any, init: object = None) -> None:
    """Start from `init`, which counts once, or else from the identity of the operation."""
    op = _operator_of(reducer, getattr(reducer, "buffer", None), "T.reducer_init")
    start = Scalar(build.const(identity(op, reducer.dtype), reducer.dtype)) if init is None else init
    tile_ops.fill(reducer, start)


@builtin
def reducer_update(element: object, value: object) -> None:
    point = point_of(element, "the first argument of T.reducer_update")
    _Update(point, _operator_of(element, point.buffer, "T.reducer_update")).emit(value)


@builtin
def finalize_reducer(reducer: object, dst: object = None, batch: object = 1) -> None:
    """Copy the result to `dst`. Without that, the reducer itself is to be read."""
    _operator_of(reducer, getattr(reducer, "buffer", None), "T.finalize_reducer")
    if isinstance(reducer, Reducer):
        reducer.is_finalized = True
    if dst is not None:
        tile_ops.copy(reducer, dst)
