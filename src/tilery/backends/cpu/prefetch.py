"""Ask for later rows of large arrays while the current row is being computed.

The processor follows a stream by itself only while loads keep coming and stay within a page. It loses
the short rows of a tile, and idles through a row's arithmetic.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilery.arith import Analyzer
from tilery.backends.cpu import vectors
from tilery.backends.cpu.strides import stride
from tilery.backends.cpu.vectorize.cost import cost, trip_count
from tilery.backends.cpu.vectorize.expressions import SMALL_STRIDES
from tilery.ir import Buffer, For, Node, PrimFunc, Scope, Stmt, build
from tilery.ir.effects import accesses, memory_read
from tilery.ir.traversal import defined_vars, free_vars, substitute, walk
from tilery.passes.scoped import ScopedRewriter, throughout

# About what memory delivers in the time that one request takes.
_DISTANCE_BYTES = 4096
# Smaller arrays are likely to be in the cache already.
_SMALLEST_ARRAY_BYTES = 1 << 20
_LONGEST_ROW_BYTES = 1 << 16


def prefetch_rows(func: PrimFunc) -> PrimFunc:
    """Before:  for i: for j: S[i, j] = A[r + i, c + j]
    After:   for i: for j: prefetch(A[r + i + 8, c + j]); S[i, j] = A[r + i, c + j]
    """
    if any(vectors.is_prefetch(node) for node in walk(func)):
        return func  # Its matrix products fetch whole tiles ahead.
    return _Prefetcher().run(func)


def _is_large(buffer: Buffer) -> bool:
    sizes = [build.as_int(size) or _SMALLEST_ARRAY_BYTES for size in buffer.shape]
    return buffer.scope is Scope.GLOBAL and math.prod(sizes) * buffer.dtype.bytes >= _SMALLEST_ARRAY_BYTES


class _Prefetcher(ScopedRewriter):
    def visit(self, node: Node, known: Analyzer) -> Any:
        if not isinstance(node, Stmt):
            return node
        node = self.descend(node, known)
        if not isinstance(node, For):
            return node
        rows = [inner for inner in node.body if isinstance(inner, For) and _is_row(inner)]
        if not rows:
            return node
        slowest = max(rows, key=lambda row: cost(row, {}))
        ranges = throughout((node,), known)
        fetches = {
            fetch: None
            for row in rows
            if (row.start, row.stop) == (slowest.start, slowest.stop)
            for fetch in _fetches(node, row, slowest, ranges)
        }
        body = (replace(each, body=(*fetches, *each.body)) if each is slowest else each for each in node.body)
        return replace(node, body=tuple(body)) if fetches else node


def _loops_in(row: For) -> list[For]:
    return [node for node in walk(row.body) if isinstance(node, For)]


def _is_row(loop: For) -> bool:
    """Whether `loop` is innermost, but for the few elements that a thread takes at a time."""
    return all(trip_count(inner) in SMALL_STRIDES for inner in _loops_in(loop))


def _fetches(outer: For, row: For, place: For, known: Analyzer) -> list[Stmt]:
    trips = build.as_int(known.simplify(build.call("sub", row.stop, row.start))) or 0
    few = {inner.var: inner.start for inner in _loops_in(row)}
    inner = {var for node in walk(outer.body) for var in defined_vars(node)} - {row.var, *few}
    fetches = []
    for access in accesses(row.body):
        if not (access.indices and _is_large(access.buffer)) or memory_read(access.indices):
            continue
        step = stride(access, row.var, known)
        row_bytes = trips * step * access.buffer.dtype.bytes
        if (
            vectors.CACHE_LINE_BYTES <= row_bytes <= _LONGEST_ROW_BYTES
            and step <= SMALL_STRIDES[-1]
            and inner.isdisjoint(free_vars(access.indices))
            and stride(access, outer.var, known) >= trips * step
        ):
            ahead = build.call("add", outer.var, -(-_DISTANCE_BYTES // row_bytes))
            indices = substitute(access.indices, {outer.var: ahead, row.var: place.var, **few})
            fetches.append(vectors.prefetch(access.buffer, indices))
    return fetches
