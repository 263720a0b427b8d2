"""A loop body for all values of a lane counter at once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilery.arith import Analyzer
from tilery.backends.cpu import vectors
from tilery.backends.cpu.vectorize.cost import trip_count
from tilery.backends.cpu.vectorize.dependences import Reduction
from tilery.backends.cpu.vectorize.expressions import (
    SMALL_STRIDES,
    NotVectorizable,
    VectorExpressions,
    is_safe,
    within,
)
from tilery.ir import (
    AddressOf,
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Evaluate,
    Expr,
    For,
    If,
    Scope,
    Select,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import accesses
from tilery.ir.traversal import fresh_copy, substitute
from tilery.passes.simplify import simplify_body
from tilery.passes.strides import stride


class VectorStatements(VectorExpressions):
    def __init__(self, lane: Var, lanes: int, reductions: Mapping[Var, Reduction]) -> None:
        super().__init__(lane, lanes)
        self._reductions = reductions
        self.partials = {
            data: build.buffer(f"{data.name}_lanes", (), reduction.cell.dtype.with_lanes(lanes), Scope.VAR)
            for data, reduction in reductions.items()
        }

    def body(self, body: Body, mask: Expr | None, known: Analyzer) -> Body:
        return tuple(
            part if part.span else replace(part, span=node.span)
            for node in body
            for part in self._statement(node, mask, known)
        )

    def _statement(self, node: Stmt, mask: Expr | None, known: Analyzer) -> Body:
        match node:
            case Allocate(buffer):
                self.private[buffer] = build.buffer(
                    buffer.name, buffer.shape, buffer.dtype.with_lanes(self.lanes), buffer.scope
                )
                return (Allocate(self.private[buffer]),)
            case Bind(var, value):
                # Under a mask, a lane that was left out may hold anything.
                if var.dtype.is_integer and mask is None:
                    known.set_range(var, known.bounds(value))
                value = self.expr(value, mask, known)
                if value.dtype.lanes > 1:
                    self.names[var] = build.var(var.name, value.dtype)
                return (Bind(self.names.get(var, var), value),)
            case For(var, start, stop, body):
                if self.varies(start) or self.varies(stop):
                    raise NotVectorizable
                if self._interleaves(node, known):
                    first, last = build.static_ints((start, stop))
                    steps = (
                        fresh_copy(substitute(body, {var: build.index(step)})) for step in range(first, last)
                    )
                    return self.body(simplify_body(sum(steps, ()), known), mask, known)
                return (replace(node, body=self.body(body, mask, known.in_loop(var, start, stop))),)
            case If():
                return self._branches(node, mask, known)
            case Evaluate(Call("prefetch", (AddressOf(buffer, indices),))):
                offsets = self.lane_offsets(buffer, indices, known) or [0]
                return tuple(
                    vectors.prefetch(buffer, tuple(self.in_lane(index, position, known) for index in indices))
                    for position, offset in enumerate(offsets)
                    if offset * buffer.dtype.bytes % vectors.CACHE_LINE_BYTES == 0
                    and offset not in offsets[:position]
                )
        assert isinstance(node, BufferStore)
        return self._store(node, mask, known)

    def _interleaves(self, loop: For, known: Analyzer) -> bool:
        """Whether `loop` visits the few elements between one lane's and the next, which unrolling shows."""
        trips = trip_count(loop)
        return trips in SMALL_STRIDES and any(
            stride(access, self._lane, known) == trips and stride(access, loop.var, known) == 1
            for access in accesses(loop.body)
        )

    def _branches(self, node: If, mask: Expr | None, known: Analyzer) -> Body:
        condition = self.expr(node.condition, mask, known)
        if condition.dtype.lanes == 1:
            then_body = self.body(node.then_body, mask, known.assuming(node.condition))
            return (
                If(
                    condition,
                    then_body,
                    self.body(node.else_body, mask, known.assuming(node.condition, False)),
                ),
            )
        taken = build.var("taken", condition.dtype)
        parts: list[Stmt] = [Bind(taken, within(mask, condition))]
        parts.append(If(vectors.any_lane(taken), self.body(node.then_body, taken, known)))
        if node.else_body:
            others = build.var("others", condition.dtype)
            parts.append(Bind(others, within(mask, build.call("not", taken))))
            parts.append(If(vectors.any_lane(others), self.body(node.else_body, others, known)))
        return tuple(parts)

    def _store(self, node: BufferStore, mask: Expr | None, known: Analyzer) -> Body:
        buffer, indices = node.buffer, node.indices
        if reduction := self._reductions.get(buffer.data):
            operand, partial = reduction.operand(node.value), self.partials[buffer.data]
            if operand is None:
                raise NotVectorizable
            return (
                self._keep_others(
                    partial,
                    (),
                    build.call(reduction.op, self.vector(operand, mask, known), BufferLoad(partial, ())),
                    mask,
                ),
            )
        if buffer in self.private:
            indices = self.private_indices(indices, mask, known)
            return (
                self._keep_others(self.private[buffer], indices, self.vector(node.value, mask, known), mask),
            )
        if not any(map(self.varies, (node.value, *indices))):
            return (node,)  # A masked body runs only if some lane does.
        value = self.vector(node.value, mask, known)
        if self.lane_offsets(buffer, indices, known) != list(range(self.lanes)):
            return self._scatter(node, value, mask, known)
        first = tuple(self.in_lane(index, 0, known) for index in indices)
        # No other worker can be using the lanes that an on-chip store leaves alone.
        if (
            mask is not None
            and buffer.scope is not Scope.GLOBAL
            and is_safe(BufferLoad(buffer, indices), known)
        ):
            value, mask = Select(mask, value, vectors.load(buffer, first, self.lanes)), None
        return (vectors.store(buffer, first, value, mask),)

    def _keep_others(self, buffer: Buffer, indices: tuple[Expr, ...], value: Expr, mask: Expr | None) -> Stmt:
        return BufferStore(
            buffer, indices, value if mask is None else Select(mask, value, BufferLoad(buffer, indices))
        )

    def _scatter(self, node: BufferStore, value: Expr, mask: Expr | None, known: Analyzer) -> Body:
        self.spend_on_lanes(node.indices)
        values = build.var("values", value.dtype)
        parts: list[Stmt] = [Bind(values, value)]
        for position in range(self.lanes):
            indices = tuple(self.in_lane(index, position, known) for index in node.indices)
            store = BufferStore(node.buffer, indices, vectors.lane(values, position))
            parts.append(store if mask is None else If(vectors.lane(mask, position), (store,)))
        return tuple(parts)
