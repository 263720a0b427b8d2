"""Ask for later rows of large arrays while the current row is being computed.

The processor follows a stream by itself only while loads keep coming and stay within a page. It loses
the short rows of a tile, and idles through a row's arithmetic.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tilery.arith import Analyzer
from tilery.backends.cpu import vectors
from tilery.backends.cpu.vectorize.cost import cost, trip_count
from tilery.backends.cpu.vectorize.expressions import SMALL_STRIDES
from tilery.ir import Bind, Body, Buffer, Expr, For, If, Node, PrimFunc, Scope, Stmt, Var, build
from tilery.ir.effects import Access, accesses, memory_read
from tilery.ir.traversal import defined_vars, free_vars, substitute, walk
from tilery.passes.scoped import ScopedRewriter, throughout
from tilery.passes.strides import stride

# About what memory delivers in the time that one request takes.
_DISTANCE_BYTES = 4096
# Memory delivers pieces shorter than this at well under its full rate.
_BURST_BYTES = 2048
# Smaller arrays are likely to be in the cache already.
_SMALLEST_ARRAY_BYTES = 1 << 20
# With long work on each piece a needless request costs little, and a model has many small weights.
_SMALLEST_STREAM_BYTES = 1 << 15
_LONGEST_ROW_BYTES = 1 << 16
_PAGE_BYTES = 4096


def prefetch_rows(func: PrimFunc) -> PrimFunc:
    """Before:  for i: for j: S[i, j] = A[r + i, c + j]
    After:   for i: for j: prefetch(A[r + i + 8, c + j]); S[i, j] = A[r + i, c + j]
    """
    if any(vectors.is_prefetch(node) for node in walk(func)):
        return func  # Its matrix products fetch whole tiles ahead.
    return _Prefetcher().run(func)


class _Row(NamedTuple):
    """Neighbouring elements of a large array, which `loop` visits."""

    loop: For
    access: Access
    indices: tuple[Expr, ...]
    length: int

    @property
    def size_bytes(self) -> int:
        return self.length * self.access.buffer.dtype.bytes


class _Prefetcher(ScopedRewriter):
    def __init__(self) -> None:
        self._counters: list[Var] = []

    def visit(self, node: Node, known: Analyzer) -> Any:
        if not isinstance(node, For):
            return self.descend(node, known) if isinstance(node, Stmt) else node
        self._counters.append(node.var)
        node = self.descend(node, known)
        self._counters.pop()
        if not _is_innermost(node):
            node = replace(node, body=(*self._later_pieces(node, known), *node.body))
        loops = [inner for inner in node.body if isinstance(inner, For) and _is_innermost(inner)]
        if not loops:
            return node
        known = throughout((node,), known)
        slowest = max(loops, key=lambda loop: cost(loop, {}))
        alike = (loop for loop in loops if (loop.start, loop.stop) == (slowest.start, slowest.stop))
        rows = {
            (row.access.buffer, _line(substitute(row.indices, {loop.var: slowest.var}), row, known)): row
            for loop in alike
            for row in _rows(node, loop, known)
        }
        if sum(row.size_bytes >= _PAGE_BYTES for row in rows.values()) > len({key[0] for key in rows}):
            return node  # Several long rows of one array at once keep the memory busy by themselves.
        fetches = dict.fromkeys(_later_row(row, node.var, slowest.var) for row in rows.values())
        body = (replace(each, body=(*fetches, *each.body)) if each is slowest else each for each in node.body)
        bursts = (part for row in rows.values() for part in self._rest_of_row(row, node.var, known))
        return replace(node, body=(*bursts, *body))

    def _later_pieces(self, loop: For, known: Analyzer) -> Body:
        """Where `loop` reads a piece of an array for its inner loops, and an outer one takes the next."""
        known, trips = throughout((loop,), known), build.as_int(loop.stop)
        inner = {var for node in walk(loop.body) for var in defined_vars(node)}
        places: defaultdict[Buffer, dict[tuple[Expr, ...], Access]] = defaultdict(dict)
        for access in accesses(tuple(node for node in loop.body if isinstance(node, Bind))):
            indices = access.indices
            if indices and not memory_read(indices) and inner.isdisjoint(free_vars(indices)):
                if _is_large(access.buffer, _SMALLEST_STREAM_BYTES) and stride(access, loop.var, known) == 1:
                    places[access.buffer][indices] = access
        fetches: list[Stmt] = []
        for buffer, reads in places.items() if trips else ():
            length, first = (trips or 0) * len(reads), next(iter(reads.values()))
            counter = next((each for each in self._counters if stride(first, each, known) == length), None)
            if counter is not None:
                ahead = build.call("add", counter, -(-_DISTANCE_BYTES // (length * buffer.dtype.bytes)))
                fetches += (vectors.prefetch(buffer, substitute(each, {counter: ahead})) for each in reads)
        return tuple(fetches)

    def _rest_of_row(self, row: _Row, counter: Var, known: Analyzer) -> Body:
        """Where an outer loop moves a tile along its rows, they take turns to fetch several steps at once."""
        steps = _BURST_BYTES // row.size_bytes
        if steps < 2 or not self._counters or stride(row.access, self._counters[-1], known) != row.length:
            return ()
        line, buffer = build.var("line"), row.access.buffer
        *outer, first = substitute(row.indices, {row.loop.var: row.loop.start})
        offset = build.call("mul", line, vectors.CACHE_LINE_BYTES // buffer.dtype.bytes)
        fetch = vectors.prefetch(
            buffer, (*outer, build.call("add", build.call("add", first, row.length), offset))
        )
        lines = build.index(steps * row.size_bytes // vectors.CACHE_LINE_BYTES)
        turn = build.call("floormod", build.call("add", counter, self._counters[-1]), steps)
        return (If(build.call("eq", turn, 0), (For(line, build.index(0), lines, (fetch,)),)),)


def _line(indices: tuple[Expr, ...], row: _Row, known: Analyzer) -> tuple[Expr, ...]:
    """The same for neighbouring elements, which one fetch brings."""
    last = known.linear(indices[-1])
    within_line = last.constant % max(vectors.CACHE_LINE_BYTES // row.access.buffer.dtype.bytes, 1)
    return (*indices[:-1], (last + -within_line).to_expr(indices[-1].dtype))


def _later_row(row: _Row, counter: Var, position: Var) -> Stmt:
    ahead = build.call("add", counter, -(-_DISTANCE_BYTES // row.size_bytes))
    return vectors.prefetch(
        row.access.buffer, substitute(row.indices, {counter: ahead, row.loop.var: position})
    )


def _is_large(buffer: Buffer, least_bytes: int = _SMALLEST_ARRAY_BYTES) -> bool:
    sizes = [build.as_int(size) or _SMALLEST_ARRAY_BYTES for size in buffer.shape]
    return buffer.scope is Scope.GLOBAL and math.prod(sizes) * buffer.dtype.bytes >= least_bytes


def _loops_in(loop: For) -> list[For]:
    return [node for node in walk(loop.body) if isinstance(node, For)]


def _is_innermost(loop: For) -> bool:
    """A loop over the few elements that a thread takes at a time does not count."""
    return all(trip_count(inner) in SMALL_STRIDES for inner in _loops_in(loop))


def _rows(outer: For, loop: For, known: Analyzer) -> Iterator[_Row]:
    trips = build.as_int(known.simplify(build.call("sub", loop.stop, loop.start)))
    few = {inner.var: inner.start for inner in _loops_in(loop)}
    inner = {var for node in walk(outer.body) for var in defined_vars(node)} - {loop.var, *few}
    found = accesses(loop.body)
    for access in found:
        if not (access.indices and _is_large(access.buffer)) or memory_read(access.indices):
            continue
        step = stride(access, loop.var, known)
        places = {each.indices for each in found if each.buffer == access.buffer}
        # A whole row whose length only the call tells is taken to fill a page.
        is_whole = trips is None and known.simplify(loop.stop) == known.simplify(
            build.cast(access.buffer.shape[-1], loop.stop.dtype)
        )
        length = _PAGE_BYTES // access.buffer.dtype.bytes if is_whole else trips or 0
        row = _Row(loop, access, substitute(access.indices, few), length * step)
        if (
            vectors.CACHE_LINE_BYTES <= row.size_bytes <= _LONGEST_ROW_BYTES
            and step <= SMALL_STRIDES[-1] * len(places)
            and inner.isdisjoint(free_vars(access.indices))
            and stride(access, outer.var, known) >= row.length
        ):
            yield row
