"""Flattens accesses, and computes indices in 32 bits, which GPUs do in half the instructions."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

from tilery.arith import Analyzer, Linear
from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.backends.gpu.model import GpuModel
from tilery.dtypes import int32, int64
from tilery.errors import CompileError, Span
from tilery.ir import (
    AddressOf,
    Allocate,
    Atomic,
    Bind,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Const,
    DeclBuffer,
    Expr,
    For,
    Launch,
    Node,
    PrimFunc,
    Scope,
    Select,
    Stmt,
    Var,
    build,
)
from tilery.ir.intrinsics import COMPARISONS, has_effect
from tilery.ir.storage import element_offset
from tilery.ir.traversal import free_vars, map_children, walk
from tilery.passes.scoped import ScopedRewriter, analyzer_for

_LOWEST, _HIGHEST = int(int32.min_value), int(int32.max_value)
_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "neg", "abs", "floordiv", "floormod", "truncdiv", "truncmod", "min", "max"}
    | {"bit_and", "bit_or", "bit_xor", "bit_not", "check_index", "min_ordered", "max_ordered"}
    | {"min_nan", "max_nan"}
)
# The low bits of their results depend on the low bits of their operands alone.
_MODULAR = frozenset({"add", "sub", "mul", "neg", "bit_and", "bit_or", "bit_xor", "bit_not"})


def narrow_indices(func: PrimFunc, model: GpuModel) -> PrimFunc:
    """Give each access one index, and use int32 for all int64 arithmetic that provably fits.

    A target with 32-bit indices takes sizes to fit, and refuses arithmetic that is known not to.

    Before:  B[bx, i] = A[n * bx + i]                  with bx < 64, i < 128, and all in int64
    After:   B_flat[bx * 128 + i] = A[n * T.int64(bx) + T.int64(i)]    with bx and i in int32
    """
    launch = launch_of(func)
    narrower = _Narrower(model, func)
    narrowed = narrower.descend(launch, analyzer_for(func))
    outer = [node.buffer for node in walk(func.body[:-1]) if isinstance(node, DeclBuffer)]
    outer += [param for param in func.params if isinstance(param, Buffer)]
    views = [DeclBuffer(view) for view in dict.fromkeys(narrower.flat.get(each) for each in outer) if view]
    # The arena stays first.
    place = next((n for n, node in enumerate(narrowed.body) if not isinstance(node, Allocate)), 0)
    return with_launch(func, replace(narrowed, body=(*narrowed.body[:place], *views, *narrowed.body[place:])))


def _fits(bounds: tuple[int, int]) -> bool:
    # Without the lowest value, negating and dividing cannot overflow.
    return bounds[0] > _LOWEST and bounds[1] <= _HIGHEST


class _Narrower(ScopedRewriter):
    """The analyser is always asked about the original expressions."""

    def __init__(self, model: GpuModel, func: PrimFunc) -> None:
        self._model, self._params = model, set(func.params)
        self._assumes_fit = model.index_bits == 32
        self._narrowed: dict[Var, Var] = {}
        self._unbounded: set[Var] = set()  # variables whose range comes from sizes or from data
        self._counters: dict[Buffer, Buffer] = {}
        self._span: Span | None = None
        self.flat: dict[Buffer, Buffer] = {}

    def descend(self, node: Node, known: Analyzer) -> Any:
        if not isinstance(node, Launch):
            return super().descend(node, known)
        known = known.fork()
        for var, extent in zip(node.block_vars, node.grid, strict=True):
            known = known.in_loop(var, build.index(0), extent)
            known.set_range(var, (0, min(known.bounds(var)[1], _HIGHEST - 1)))
            self._note_origin(var, (extent,))
        for var, count in zip(node.thread_vars, node.threads, strict=True):
            known.set_range(var, (0, count - 1))
        blocks, threads = (tuple(map(self._rename, each)) for each in (node.block_vars, node.thread_vars))
        return replace(node, block_vars=blocks, thread_vars=threads, body=self.body(node.body, known))

    def _rename(self, var: Var) -> Var:
        self._narrowed[var] = replace(build.var(var.name, int32), span=var.span)
        return self._narrowed[var]

    def _is_unbounded(self, values: tuple[Expr, ...]) -> bool:
        return any(var not in self._narrowed or var in self._unbounded for var in free_vars(values))

    def _note_origin(self, var: Var, values: tuple[Expr, ...]) -> None:
        if self._assumes_fit and self._is_unbounded(values):
            self._unbounded.add(var)

    # Statements and accesses

    def visit(self, node: Node, known: Analyzer) -> Any:
        if isinstance(node, Stmt):
            self._span = node.span or self._span
        match node:
            case Allocate(buffer) if self._assumes_fit and (buffer.scope, buffer.dtype) == (Scope.VAR, int64):
                # A loop's counter: such a target has refused the user's own int64 memory.
                self._counters[buffer] = build.buffer(buffer.name, (), int32, Scope.VAR)
                return replace(node, buffer=self._counters[buffer])
            case BufferStore(buffer, _, value) if buffer in self._counters:
                return replace(node, buffer=self._counters[buffer], value=self._narrow(value, known) or value)
            case BufferLoad() | AddressOf() | BufferStore() | Atomic():
                others = map_children(replace(node, indices=()), lambda child: self.visit(child, known))
                return self._flattened(others, node.indices, known)
            case Allocate(buffer) | DeclBuffer(buffer) if len(buffer.shape) > 1 or buffer.strides:
                return node, DeclBuffer(self._flat(buffer), span=node.span)
            case Bind(var, value) if var.dtype == int64 and not has_effect(value):
                known.set_range(var, known.bounds(value))
                narrow = self._narrow(value, known)
                if narrow is None:
                    return replace(node, value=self._wide(value, known))
                self._note_origin(var, (value,))
                return replace(node, var=self._rename(var), value=narrow)
            case For(var, start, stop, body) if var.dtype == int64:
                first, limit = self._narrow(start, known), self._narrow(stop, known)
                if first is not None and limit is not None:
                    self._note_origin(var, (start, stop))
                    counter, inner = self._rename(var), known.in_loop(var, start, stop)
                    return replace(node, var=counter, start=first, stop=limit, body=self.body(body, inner))
            case Call(op, (a, b)) if op in COMPARISONS and a.dtype == int64:
                left, right = self._narrow(a, known), self._narrow(b, known)
                if left is not None and right is not None:
                    return replace(node, args=(left, right))
            case Cast(value) if value.dtype == int64:
                is_truncated = node.dtype.is_integer and node.dtype.bits <= 32
                narrow = self._low_bits(value, known) if is_truncated and self._assumes_fit else None
                narrow = narrow or self._narrow(value, known)
                return build.cast(narrow or self._wide(value, known), node.dtype)
            case Var() | Call() | Select() | Cast() if node.dtype == int64 and not has_effect(node):
                return self._wide(node, known)
        return self.descend(node, known)

    def _flat(self, buffer: Buffer) -> Buffer:
        if buffer not in self.flat:
            size = reduce(lambda a, b: build.call("mul", a, b), buffer.shape)
            self.flat[buffer] = replace(buffer, shape=(size,), strides=buffer.strides and (build.index(1),))
        return self.flat[buffer]

    def _flattened(self, access: Any, indices: tuple[Expr, ...], known: Analyzer) -> Any:
        buffer: Buffer = access.buffer
        if not indices:
            return access
        if self._assumes_fit:
            for index in indices:
                self._narrow(index, known)  # Refuses what is known not to fit.
        if len(indices) > 1 or buffer.strides:
            access = replace(access, buffer=self._flat(buffer))
        offset = known.simplify(element_offset(buffer, indices))
        if self._assumes_fit:
            return replace(access, indices=(self._low_bits(offset, known),))
        return replace(access, indices=(self._narrow(offset, known) or self._wide(offset, known),))

    # Expressions

    def _narrow(self, value: Expr, known: Analyzer) -> Expr | None:
        """An int32 expression of the same value, if there is one."""
        if value.dtype != int64:
            return None
        if not _fits(bounds := known.bounds(value)):
            if not self._assumes_fit:
                return None
            # The analyser has no bounds for `check_index`, whose operands are still checked below.
            is_known = bounds != (int64.min_value, int64.max_value) and not self._is_unbounded((value,))
            if is_known or self._multiplies_data(value):
                raise self._refusal()
        return self._converted(value, known, self._narrow)

    def _multiplies_data(self, value: Expr) -> bool:
        """An index never does: only a program that asks for int64 widens data before it multiplies."""
        return (
            isinstance(value, Call)
            and value.op in ("mul", "shl")
            and any(isinstance(each, Cast) and each.value not in self._params for each in value.args)
        )

    def _low_bits(self, value: Expr, known: Analyzer) -> Expr | None:
        if isinstance(value, Const):
            return build.const(value.value, int32)
        if isinstance(value, Call) and value.op in _MODULAR:
            return self._converted(value, known, self._low_bits)
        return self._narrow(value, known)

    def _converted(self, value: Expr, known: Analyzer, convert: Any) -> Expr:
        match value:
            case Var() if value in self._narrowed:
                return self._narrowed[value]
            case Var() | Const():
                return build.cast(value, int32)
            case BufferLoad(buffer) if buffer in self._counters:
                return BufferLoad(self._counters[buffer], ())
            case Cast(operand) if not operand.dtype.is_float:
                return build.cast(self.visit(operand, known), int32)
            case Select(condition, if_true, if_false):
                arms = (
                    convert(if_true, known.assuming(condition)),
                    convert(if_false, known.assuming(condition, False)),
                )
                if None not in arms:
                    return Select(self.visit(condition, known), *arms, span=value.span)
            case Call(op, args) if op in _ARITHMETIC or (
                op in ("shl", "shr") and self._shifts_alike(value, known)
            ):
                operands = tuple(convert(arg, known) for arg in args)
                if None not in operands:
                    return Call(op, operands, int32, span=value.span)
        if self._assumes_fit:
            raise self._refusal()
        return Cast(self._wide_parts(value, known), int32, span=value.span)

    def _shifts_alike(self, shift: Call, known: Analyzer) -> bool:
        low, high = known.bounds(shift.args[1])
        return self._assumes_fit or (low >= 0 and high < 32)

    def _wide(self, value: Expr, known: Analyzer) -> Expr:
        """The same int64 value, with as much of it as possible computed in int32."""
        if isinstance(value, Const) or (isinstance(value, Var) and value not in self._narrowed):
            return value
        if (narrow := self._narrow(value, known)) is not None:
            return build.cast(narrow, int64)
        if isinstance(value, Call) and value.op in ("add", "sub"):
            form = known.linear(value)
            small, large = form.partition(
                lambda term: _fits(known.form_bounds(Linear({term: form.terms[term]})))
            )
            if len(small.terms) > 1 and large.terms and _fits(known.form_bounds(small)):
                parts = (self._wide(part.to_expr(int64), known) for part in (large, small))
                return build.call("add", *parts)
        return self._wide_parts(value, known)

    def _wide_parts(self, value: Expr, known: Analyzer) -> Expr:
        if isinstance(value, BufferLoad):
            return self.visit(value, known)  # type: ignore[no-any-return]
        return self.descend(value, known)  # type: ignore[no-any-return]

    def _refusal(self) -> CompileError:
        return CompileError(
            f"this needs int64 arithmetic, which the {self._model.name} target does not have",
            hint="keep indices and the steps that compute them below 2**31",
            span=self._span,
        )
