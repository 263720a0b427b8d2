"""Take per-thread code to the operations that every C-like GPU language has."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.gpu.model import GpuModel
from tilery.dtypes import DType
from tilery.errors import CompileError
from tilery.ir import (
    AddressOf,
    Atomic,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Const,
    Expr,
    Node,
    PrimFunc,
    Scope,
    build,
)
from tilery.ir.traversal import walk
from tilery.passes.legalize import legalize_arithmetic, lower_private_atomics
from tilery.passes.scoped import ScopedRewriter

_OVERFLOWING = ("add", "sub", "mul", "neg", "shl")


def refuse_vector_types(func: PrimFunc, model: GpuModel) -> PrimFunc:
    span = func.span
    for node in walk(func):
        span = node.span or span
        if isinstance(node, Expr | Buffer) and node.dtype.lanes > 1:
            raise CompileError(
                f"the {model.name} target does not support the dtype {node.dtype}",
                hint="use a scalar dtype: the compiler widens accesses by itself",
                span=span,
            )
    return func


def wrap_data_arithmetic(func: PrimFunc) -> PrimFunc:
    """Keep signed overflow, which C leaves undefined, out of the arithmetic of up to 32 bits.

    Before:  B[i] = A[i + 1] * 5
    After:   B[i] = T.int32(T.uint32(A[i + 1]) * T.uint32(5))

    It precedes `narrow_indices`, whose int32 must stay signed for compilers to fold it into addresses.
    """
    return _Wrapper(range(33)).run(lower_private_atomics(func, (Scope.LOCAL, Scope.VAR)))


def legalize_scalars(func: PrimFunc) -> PrimFunc:
    """Compute narrow floats in float32, wrap what is left in int64, and divide as cheaply as is right.

    Before:  B[i // 3] = A[i] + A[i]
    After:   B[T.truncdiv(i, 3)] = T.float16(T.float32(A[i]) + T.float32(A[i]))
    """
    return _Scalars().run(legalize_arithmetic(func))


class _Wrapper(ScopedRewriter):
    def __init__(self, widths: Container[int]) -> None:
        self.widths = widths
        self._wrapped: set[Expr] = set()

    def visit(self, node: Node, known: Analyzer) -> Any:
        new = self.descend(node, known)
        if not (isinstance(node, Call) and node.op in _OVERFLOWING and node.dtype.bits in self.widths):
            return new
        unsigned = _computed_in(node)
        if unsigned is None or (self._wrapped.isdisjoint(new.args) and _stays_in_range(node, known)):
            return new
        operands = tuple(self._as_unsigned(arg, unsigned) for arg in new.args)
        self._wrapped.add(result := Cast(Call(node.op, operands, unsigned), node.dtype))
        return result

    def _as_unsigned(self, value: Expr, dtype: DType) -> Expr:
        if isinstance(value, Cast) and value in self._wrapped and value.dtype.bits == dtype.bits:
            return value.value
        return build.cast(value, dtype)


class _Scalars(_Wrapper):
    def __init__(self) -> None:
        super().__init__((64,))

    def visit(self, node: Node, known: Analyzer) -> Any:
        if isinstance(node, BufferLoad | AddressOf | BufferStore | Atomic) and node.indices:
            others = self.descend(replace(node, indices=()), known)
            # An index is in range by now, so its arithmetic is exact.
            outer, self.widths = self.widths, ()
            indices = tuple(self.visit(index, known) for index in node.indices)
            self.widths = outer
            return replace(others, indices=indices)
        match new := super().visit(node, known):
            case Call("round_to_odd", (Cast(value),)) if value.dtype.is_integer:
                return replace(new, args=(value,))  # which needs no float64
            case Call("floordiv" | "floormod" as op) if _divides_naturals(node, known):
                return replace(new, op=op.replace("floor", "trunc"))
        return new


def _computed_in(node: Call) -> DType | None:
    """The unsigned type to use, if C would compute `node` in a signed one that may overflow."""
    dtype = node.dtype
    if node.op == "shl" and not isinstance(node.args[1], Const):
        return None  # It has a helper.
    if dtype.kind == "int" and dtype.bits >= 32:
        return DType(f"uint{dtype.bits}")
    return dtypes.uint32 if dtype == dtypes.uint16 and node.op == "mul" else None


def _stays_in_range(node: Call, known: Analyzer) -> bool:
    if node.op not in ("mul", "shl"):
        return known.is_exact(node)
    factors = known.bounds(node.args[1])
    if node.op == "shl":
        factors = (1 << min(max(factors[0], 0), 64),) * 2
    ends = [a * b for a in known.bounds(node.args[0]) for b in factors]
    return node.dtype.min_value <= min(ends) and max(ends) <= node.dtype.max_value


def _divides_naturals(node: Node, known: Analyzer) -> bool:
    """A power of two is left alone, since flooring by it is a shift or a mask."""
    assert isinstance(node, Call)
    divisor = build.as_int(node.args[1])
    if divisor is not None and divisor > 0 and divisor.bit_count() == 1:
        return False
    return all(known.bounds(arg)[0] >= 0 for arg in node.args)
