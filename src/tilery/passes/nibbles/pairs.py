"""Lets one iteration of a loop store both halves of a byte, which then takes no atomic operation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.ir import (
    Bind,
    Body,
    Break,
    Buffer,
    BufferStore,
    Call,
    Continue,
    Expr,
    For,
    If,
    Parallel,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import memory_read, memory_written
from tilery.ir.traversal import Tree, defined_vars, free_vars, fresh_copy, substitute, walk
from tilery.passes.scoped import counters_of

# The bytes under a buffer, if it is packed.
BytesOf = Callable[[Buffer], Buffer | None]


def pair_stores(loop: For | Parallel, bytes_of: BytesOf, known: Analyzer) -> tuple[For | Parallel, ...]:
    """An extent that may be odd leaves a second loop, for the last iteration.

    Before:  for j in T.Parallel(64): Q[j] = x[j]
    After:   for j in T.Parallel(32): low = x[2 * j]; Q_bytes[j] = code(low) | code(x[2 * j + 1]) << 4
    """
    if any(isinstance(node, Break | Continue) for node in walk(loop)):
        return (loop,)
    for axis, (var, start, extent) in enumerate(counters_of(loop)):
        body = build.as_int(start) == 0 and _Pairing(loop, var, bytes_of, known).body(loop.body)
        if not body or memory_read(extent):
            continue
        if (half := half_of(extent, known)) is not None:
            return (_resized(loop, axis, half, body),)
        count = build.call("max", extent, 0)
        half, rest = build.call("floordiv", count, 2), build.call("floormod", count, 2)
        last = substitute(loop.body, {var: build.call("sub", extent, 1)})
        return _resized(loop, axis, half, body), fresh_copy(_resized(loop, axis, rest, last))
    return (loop,)


def _resized(loop: For | Parallel, axis: int, extent: Expr, body: Body) -> For | Parallel:
    if isinstance(loop, For):
        return replace(loop, stop=extent, body=body)
    return replace(loop, extents=(*loop.extents[:axis], extent, *loop.extents[axis + 1 :]), body=body)


def half_of(value: Expr, known: Analyzer) -> Expr | None:
    """Of a value that is certainly even."""
    half, rest = known.linear(value).divmod(2)
    return None if rest.terms or rest.constant else half.to_expr(value.dtype)


class _Pairing:
    def __init__(self, loop: For | Parallel, var: Var, bytes_of: BytesOf, known: Analyzer) -> None:
        self._loop, self._var, self._bytes_of, self._known = loop, var, bytes_of, known
        self._changing = {var, *memory_written(loop), *(v for n in walk(loop.body) for v in defined_vars(n))}

    def body(self, body: Body) -> Body | None:
        match body:
            case (If(condition, inner, ()) as branch,) if self._is_fixed(self._known.simplify(condition)):
                paired = self.body(inner)
                return paired and (replace(branch, then_body=paired),)
        places = {at: place for at in range(len(body)) if (place := self._place(body, at))}
        if not places:
            return None
        even = build.call("mul", self._var, 2)
        low: list[Stmt] = list(substitute(body, {self._var: even}))
        high: list[Stmt] = list(fresh_copy(substitute(body, {self._var: build.call("add", even, 1)})))
        for at, (buffer, indices) in places.items():
            first, second = low[at], high[at]
            assert isinstance(first, BufferStore) and isinstance(second, BufferStore)
            low[at] = Bind(named := build.var("low", dtypes.uint8), _code(first.value), span=first.span)
            byte = build.call("bit_or", named, build.call("shl", _code(second.value), 4))
            high[at] = BufferStore(buffer, indices, build.cast(byte, buffer.dtype), span=second.span)
        return (*low, *high)

    def _is_fixed(self, tree: Tree) -> bool:
        return self._changing.isdisjoint(free_vars(tree))

    def _place(self, body: Body, at: int) -> tuple[Buffer, tuple[Expr, ...]] | None:
        """The byte that two iterations fill, if the statement stores a nibble in each."""
        store = body[at]
        if not isinstance(store, BufferStore) or not store.indices:
            return None
        buffer = self._bytes_of(store.buffer)
        # Parallel iterations cannot read what their neighbours store.
        later = body[at + 1 :] if isinstance(self._loop, Parallel) else body
        if buffer is None or store.buffer.data in memory_read(later) | memory_written(
            body[:at] + body[at + 1 :]
        ):
            return None
        *outer, last = store.indices
        rows = tuple(map(self._known.simplify, outer))
        start = self._known.simplify(build.call("sub", last, self._var))
        first = half_of(start, self._known)
        if first is None or not self._is_fixed((*rows, start)):
            return None
        return buffer, (*rows, build.call("add", first, self._var))


def _code(value: Expr) -> Expr:
    return build.cast(Call("reinterpret", (value,), dtypes.uint4), dtypes.uint8)
