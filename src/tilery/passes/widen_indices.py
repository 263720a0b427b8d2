"""Make index arithmetic exact, whatever dtype the user's program gives it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.dtypes import int32, int64
from tilery.ir import (
    AddressOf,
    Atomic,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Const,
    Expr,
    For,
    If,
    Launch,
    Node,
    Parallel,
    PrimFunc,
    Region,
    Section,
    Select,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.intrinsics import COMPARISONS, INDEX_ARITHMETIC
from tilery.ir.traversal import defined_vars, free_vars, map_children, walk


def widen_indices(func: PrimFunc) -> PrimFunc:
    """Compute in int64 the arithmetic on block, thread, loop and size values that feeds an index.

    Before:  row = bx * 128 + i; B[row] = A[P[i] * 2 + row] + row
    After:   row = bx * 128 + i; B[row] = A[T.int64(P[i] * 2) + row] + T.int32(row)

    with `bx`, `i` and `row` in int64. Arithmetic on loaded data keeps its dtype and wraps, except for
    the last additions that make it an index. Comparisons of such values count as indices, since they
    guard them. A `T.ceildiv` of them that feeds no index takes a form that cannot wrap.
    """
    return _Widener(func).function(func)


class _Widener:
    def __init__(self, func: PrimFunc) -> None:
        self._scalars = {param for param in func.params if isinstance(param, Var)}
        sizes = [
            var
            for param in func.params
            if isinstance(param, Buffer)
            for var in free_vars(param.shape + (param.strides or ()))
            if var not in self._scalars
        ]
        counters = [
            var
            for node in walk(func)
            if isinstance(node, For | Parallel | Launch)
            for var in defined_vars(node)
        ]
        self._wide = {var: _widened(var) for var in sizes + counters}
        self._counting = set(self._wide)  # values that come from a counter or a size
        self._pure = self._counting | self._scalars  # values that no loaded data reaches
        self._values: dict[Var, Expr] = {}
        self._buffers: dict[Buffer, Buffer] = {}
        for node in walk(func):
            if isinstance(node, Bind) and node.var.dtype == int32:
                self._values[node.var] = node.value
                if self._is_pure(node.value):
                    self._pure.add(node.var)
                if self._counts(node.value):
                    self._counting.add(node.var)

    def _is_pure(self, expr: Expr) -> bool:
        match expr:
            case Call(op, args):
                return op in INDEX_ARITHMETIC and all(map(self._is_pure, args))
            case Select(_, if_true, if_false):
                return self._is_pure(if_true) and self._is_pure(if_false)
        return isinstance(expr, Const) or expr in self._pure

    def _counts(self, expr: Expr) -> bool:
        match expr:
            case Call(op, args) if op in ("add", "sub") or self._is_pure(expr):
                return any(map(self._counts, args))
            case Select(_, if_true, if_false):
                return self._counts(if_true) or self._counts(if_false)
        return expr in self._counting

    def _is_widened(self, expr: Expr) -> bool:
        return expr.dtype == int32 and (self._is_pure(expr) or self._counts(expr))

    def _exact(self, expr: Expr) -> Expr:
        if isinstance(expr, Var) and expr in self._values and self._is_widened(expr):
            self._wide.setdefault(expr, _widened(expr))
        match expr:
            case Var() if expr in self._wide:
                return self._wide[expr]
            case Call(op, args) if self._is_widened(expr):
                return Call(op, self._all_exact(args), int64, span=expr.span)
            case Select(condition, if_true, if_false) if self._is_widened(expr):
                return Select(
                    self._node(condition), self._exact(if_true), self._exact(if_false), span=expr.span
                )
        return build.cast(self._node(expr), int64)

    def _all_exact(self, exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(map(self._exact, exprs))

    def _buffer(self, buffer: Buffer) -> Buffer:
        if buffer not in self._buffers:
            strides = buffer.strides and self._all_exact(buffer.strides)
            self._buffers[buffer] = replace(buffer, shape=self._all_exact(buffer.shape), strides=strides)
        return self._buffers[buffer]

    def function(self, func: PrimFunc) -> PrimFunc:
        # A name is widened once an index is seen to use it. The first walk finds those names, so that
        # the second rewrites all their uses.
        self._body(func.body)
        self._buffers.clear()
        params = tuple(self._buffer(param) if isinstance(param, Buffer) else param for param in func.params)
        return replace(func, params=params, body=self._body(func.body))

    def _body(self, body: Body) -> Body:
        # Backwards, so that a name's uses come before its definition.
        return tuple(reversed([self._statement(statement) for statement in reversed(body)]))

    def _statement(self, node: Stmt) -> Any:
        match node:
            case Bind(var, value) if var in self._wide:
                return replace(node, var=self._wide[var], value=self._exact(value))
            case For(var, start, stop, body):
                start, stop = self._all_exact((start, stop))
                return replace(node, var=self._wide[var], start=start, stop=stop, body=self._body(body))
            case Parallel(counters, extents, body):
                wide = self._counters(counters)
                return replace(node, vars=wide, extents=self._all_exact(extents), body=self._body(body))
            case Launch(trusted=True):
                return node  # Its generator counts in int64.
            case Launch(block_vars, grid, thread_vars, _, body):
                return replace(
                    node,
                    block_vars=self._counters(block_vars),
                    grid=self._all_exact(grid),
                    thread_vars=self._counters(thread_vars),
                    body=self._body(body),
                )
            case If(condition, then_body, else_body):
                return If(self._node(condition), self._body(then_body), self._body(else_body), span=node.span)
            case While(condition, body):
                return While(self._node(condition), self._body(body), span=node.span)
            case Section(_, body):
                return replace(node, body=self._body(body))
        return self._node(node)

    def _counters(self, counters: tuple[Var, ...]) -> tuple[Var, ...]:
        return tuple(self._wide[var] for var in counters)

    def _node(self, node: Node) -> Any:
        match node:
            case Var() if node in self._wide:
                return build.cast(self._wide[node], node.dtype)
            case Buffer():
                return self._buffer(node)
            case Region(buffer, starts, extents):
                return Region(
                    self._buffer(buffer), self._all_exact(starts), self._all_exact(extents), span=node.span
                )
            case BufferLoad() | AddressOf() | BufferStore() | Atomic():
                others = map_children(replace(node, indices=()), self._node)
                return replace(others, indices=self._all_exact(node.indices))
            case Cast(value) if node.dtype == int64:
                return self._exact(value)
            case Call(
                "floordiv", (Call("add", (value, Const(int(padding)))), Const(int(size)) as divisor)
            ) if padding == size - 1 > 0 and node.dtype == int32 and self._is_pure(value):
                value = self._node(value)
                extra = build.call("min", build.call("floormod", value, divisor), 1)
                return build.call("add", build.call("floordiv", value, divisor), extra)
            case Call(op, args) if (
                op in COMPARISONS and args[0].dtype == int32 and any(map(self._counts, args))
            ):
                return replace(node, args=self._all_exact(args))
        return map_children(node, self._node)


def _widened(var: Var) -> Var:
    return var if var.dtype == int64 else replace(build.var(var.name, int64), span=var.span)
