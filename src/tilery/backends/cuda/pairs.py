"""Rounds to halves two at a time, which takes one instruction where two and a merge would take three."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.ir import (
    Bind,
    Body,
    Break,
    Buffer,
    BufferStore,
    Call,
    Cast,
    Continue,
    DeclBuffer,
    Expr,
    For,
    LoopKind,
    Node,
    PrimFunc,
    Scope,
    build,
)
from tilery.ir.traversal import fresh_copy, rewrite, substitute, walk

_HALVES = (dtypes.float16, dtypes.bfloat16)  # in the order of the instruction's words


def pair_conversions(func: PrimFunc) -> PrimFunc:
    """Before:  for v in T.unroll(8): halves[v] = T.float16(x[v])
    After:   for v in T.unroll(4): words[v] = cvt_pair(x[2 * v], x[2 * v + 1])
    """

    def rule(node: Node) -> Any:
        if isinstance(node, For) and node.kind is LoopKind.UNROLL and build.as_int(node.start) == 0:
            return _paired(node) or node
        return node

    return rewrite(func, rule)


def _paired(loop: For) -> Body | None:
    count = build.as_int(loop.stop)
    store = loop.body[-1] if loop.body else None
    if not (count and count % 2 == 0 and isinstance(store, BufferStore) and _rounds(store)):
        return None
    halves, parts = store.buffer, list(walk(loop.body))
    uses = sum(isinstance(part, Buffer) and part.data is halves.data for part in parts)
    if uses > 1 or any(isinstance(part, Break | Continue | For) for part in parts):
        return None

    stop = build.const(count // 2, loop.var.dtype)
    known = Analyzer().in_loop(loop.var, loop.start, stop)
    even = build.call("mul", loop.var if count > 2 else loop.start, 2)
    *before_low, low = substitute(loop.body, {loop.var: even})
    *before_high, high = fresh_copy(substitute(loop.body, {loop.var: build.call("add", even, 1)}))
    assert isinstance(low, BufferStore) and isinstance(high, BufferStore)
    first, second = (known.linear(each.indices[0]) for each in (low, high))
    word, rest = first.divmod(2)
    if rest.terms or rest.constant or (second - first).terms or (second - first).constant != 1:
        return None

    wide = _operand(low)
    if before_high:  # They may change what it reads.
        before_low.append(Bind(named := build.var("low", dtypes.float32), wide, span=store.span))
        wide = named
    words = replace(halves, dtype=dtypes.uint32, shape=(build.call("floordiv", halves.shape[0], 2),))
    kind = build.const(_HALVES.index(halves.dtype), dtypes.int32)
    pair = Call("cvt_pair", (wide, _operand(high), kind), dtypes.uint32)
    paired = BufferStore(words, (word.to_expr(store.indices[0].dtype),), pair, span=store.span)
    body = (*before_low, *before_high, paired)
    return DeclBuffer(words, span=loop.span), *((replace(loop, stop=stop, body=body),) if count > 2 else body)


def _rounds(store: BufferStore) -> bool:
    buffer, value = store.buffer, store.value
    is_local = buffer.scope is Scope.LOCAL and len(store.indices) == 1
    return is_local and buffer.dtype in _HALVES and isinstance(value, Cast) and value.value.dtype == "float32"


def _operand(store: BufferStore) -> Expr:
    assert isinstance(store.value, Cast)
    return store.value.value
