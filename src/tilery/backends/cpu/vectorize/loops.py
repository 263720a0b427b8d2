"""Choose which loop of each nest becomes the lanes of vectors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilery.arith import Analyzer
from tilery.backends.cpu.vectorize.cost import cost, trip_count
from tilery.backends.cpu.vectorize.dependences import Reduction, find_reductions
from tilery.backends.cpu.vectorize.expressions import SMALL_STRIDES, NotVectorizable
from tilery.backends.cpu.vectorize.jam import even_ways, in_tiers, is_worth_jamming, jammed
from tilery.backends.cpu.vectorize.statements import VectorStatements
from tilery.backends.cpu.vectorize.transpose import as_transposes
from tilery.backends.cpu.vectors import broadcast, is_prefetch, variable
from tilery.ir import (
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Expr,
    For,
    If,
    LoopKind,
    Node,
    PrimFunc,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import accesses
from tilery.ir.traversal import fresh_copy, rewrite, substitute, walk
from tilery.passes.scoped import ScopedRewriter, is_trusted
from tilery.passes.simplify import escaping_jumps, simplify_body
from tilery.passes.strides import stride
from tilery.targets.cpu import CpuModel

_ZERO = build.index(0)
# Independent partial sums, to hide the latency of each addition.
_PARTIAL_SUMS = 4
# More than these keep no adder busier, and crowd the registers.
_MOST_SUMS = 8


def vectorize(func: PrimFunc, cpu: CpuModel) -> PrimFunc:
    """Vectorise in each nest the loop that makes it cheapest, if any does. Floats may be summed in any order.

    Before:  for i in T.serial(18): B[i] = A[i] * s
    After:   for i in T.serial(2): store(&B[i * 8], load(&A[i * 8]) * broadcast(s))
             for i in T.serial(16, 18): B[i] = A[i] * s
    """
    return rewrite(_Vectorizer(cpu, only_marked=is_trusted(func)).run(func), _without_single_trips)


def _without_single_trips(node: Node) -> Node | Body:
    if isinstance(node, For) and trip_count(node) == 1 and not escaping_jumps(node.body):
        return substitute(node.body, {node.var: node.start})
    return node


def _is_marked(node: Node) -> bool:
    return isinstance(node, For) and node.kind is LoopKind.VECTORIZED


def _widest_bytes(body: Body) -> int:
    vectors = [node.dtype for node in walk(body) if isinstance(node, Expr) and node.dtype.lanes > 1]
    return max((dtype.bytes for dtype in vectors), default=0)


class _Vectorizer(ScopedRewriter):
    def __init__(self, cpu: CpuModel, only_marked: bool) -> None:
        self._cpu = cpu
        self._only_marked = only_marked
        self._trips: dict[Var, float] = {}

    def visit(self, node: Node, known: Analyzer) -> Any:
        if self._only_marked and not any(map(_is_marked, walk(node))):
            return node
        if not isinstance(node, For) or (self._only_marked and not _is_marked(node)):
            return self.descend(node, known) if isinstance(node, Stmt) else node
        if not any(isinstance(inner, BufferStore) for inner in walk(node)):
            return node
        if transposes := as_transposes(node, self._cpu, known):
            return transposes
        serial = (self._serial(node, known),)
        is_nest = any(isinstance(inner, For) for inner in walk(node.body))
        if _widest_bytes(node.body) or (
            is_nest and any(stride(each, node.var, known) > SMALL_STRIDES[-1] for each in accesses(node))
        ):
            return serial
        vector = self._vectorized(node, self._cpu.vector_bytes // 4, known)
        return vector if vector and cost(vector, self._trips) < cost(serial, self._trips) else serial

    def _vectorized(self, loop: For, lanes: int, known: Analyzer) -> Body | None:
        extent = known.simplify(build.call("sub", loop.stop, loop.start))
        while lanes > max(known.bounds(extent)[1], 1):
            lanes //= 2
        reductions = find_reductions(loop, known) if lanes > 1 else None
        if reductions is None:
            return None
        if accesses((loop.start, loop.stop)):
            return self._with_named_bounds(loop, lanes, known)
        count = known.simplify(build.call("floordiv", build.call("max", extent, 0), lanes))
        chunk, lane = build.var(loop.var.name), build.var("lane")
        position = build.call("add", loop.start, build.call("add", build.call("mul", chunk, lanes), lane))
        inside = known.in_loop(chunk, _ZERO, count).in_loop(lane, _ZERO, build.index(lanes))
        inside = inside.assuming(build.call("lt", position, loop.stop))
        each = VectorStatements(lane, lanes, reductions)
        try:
            body = each.body(
                simplify_body(fresh_copy(substitute(loop.body, {loop.var: position})), inside), None, inside
            )
        except NotVectorizable:
            return None
        if _widest_bytes(body) > self._cpu.vector_bytes:
            return self._vectorized(loop, lanes // 2, known)
        main = For(chunk, _ZERO, count, body, span=loop.span)
        self._trips[chunk] = trip_count(main) if build.as_int(count) is not None else trip_count(loop) / lanes
        rest = replace(
            loop, start=known.simplify(build.call("add", loop.start, build.call("mul", count, lanes)))
        )
        if self._only_marked and not reductions and is_worth_jamming(main):
            narrower = lanes > 2 and self._vectorized(rest, lanes // 2, known)
            return (
                *self._jammed(main, is_widest=loop.start == _ZERO),
                *(narrower or self._remainder(rest, lanes, known)),
            )
        if not reductions and (ways := even_ways(main)) > 1:
            main = jammed(main, ways)
        return (*self._accumulating(main, reductions, each.partials), *self._remainder(rest, lanes, known))

    def _jammed(self, main: For, *, is_widest: bool) -> Body:
        loops = in_tiers(main) if is_widest else (main,)
        # Together they do the work of `main`.
        trips = self._trips[main.var]
        self._trips |= {loop.var: 0 for loop in loops}
        self._trips[loops[-1].var] = trips if is_widest else 0.5
        return loops

    def _with_named_bounds(self, loop: For, lanes: int, known: Analyzer) -> Body | None:
        """The vector loop and its remainder both use the bounds, which the body might change."""
        binds = [
            Bind(build.var(name), value, span=loop.span)
            for name, value in (("start", loop.start), ("stop", loop.stop))
        ]
        for bind in binds:
            known.set_range(bind.var, known.bounds(bind.value))
        vector = self._vectorized(replace(loop, start=binds[0].var, stop=binds[1].var), lanes, known)
        return vector and (*binds, *vector)

    def _remainder(self, loop: For, lanes: int, known: Analyzer) -> Body:
        extent = build.as_int(known.simplify(build.call("sub", loop.stop, loop.start)))
        if extent is not None and extent <= 0:
            return ()
        if extent is not None and extent >= 4 and (narrower := self._vectorized(loop, lanes // 2, known)):
            return narrower
        loop = fresh_copy(loop)
        self._trips[loop.var] = lanes / 2 if extent is None else extent
        return (self._serial(loop, known),)

    def _serial(self, loop: For, known: Analyzer) -> Stmt:
        """`loop` itself stays scalar, where a prefetch for each element would be too many."""
        body = tuple(node for node in loop.body if not is_prefetch(node))
        return self.descend(replace(loop, body=body), known)  # type: ignore[no-any-return]

    def _accumulating(
        self, main: For, reductions: Mapping[Var, Reduction], partials: Mapping[Var, Buffer]
    ) -> Body:
        """`main`, between the setting up of its partial results and their combination."""
        if not reductions:
            return (main,)
        trips = self._trips[main.var]
        is_nest = any(isinstance(node, For) for node in walk(main.body))
        ways = _PARTIAL_SUMS if trips >= 2 * _PARTIAL_SUMS and not is_nest else 1
        while ways > 1 and ways * len(reductions) > _MOST_SUMS:
            ways //= 2
        copies = [partials] + [
            {data: build.buffer(each.name, (), each.dtype, each.scope) for data, each in partials.items()}
            for _ in range(ways - 1)
        ]
        body: list[Stmt] = []
        for data, reduction in reductions.items():
            for copy in copies:
                body += variable(copy[data], broadcast(reduction.neutral, copy[data].dtype.lanes))
        body += (main,) if ways == 1 else self._interleaved(main, copies)
        for data, reduction in reductions.items():
            op, cell = reduction.op, reduction.cell
            lanes: list[Expr] = [BufferLoad(copy[data], ()) for copy in copies]
            total = Call(f"reduce_{op}", (reduce(partial(build.call, op), lanes),), cell.dtype)
            body.append(BufferStore(cell.buffer, cell.indices, build.call(op, total, cell), span=main.span))
        if build.as_int(main.stop) is None:
            return (If(build.call("gt", main.stop, 0), tuple(body), span=main.span),)
        return tuple(body)

    def _interleaved(self, main: For, copies: list[Mapping[Var, Buffer]]) -> Body:
        ways, group = len(copies), build.var(main.var.name)
        steps: Body = ()
        for way, copy in enumerate(copies):
            chunk = build.call("add", build.call("mul", group, ways), way)
            step = substitute(main.body, {copies[0][data]: buffer for data, buffer in copy.items()})
            steps += fresh_copy(substitute(step, {main.var: chunk}))
        groups = build.call("floordiv", main.stop, ways)
        whole, rest = (
            For(group, _ZERO, groups, steps, span=main.span),
            replace(main, start=build.call("mul", groups, ways)),
        )
        self._trips[group], self._trips[main.var] = divmod(self._trips[main.var], ways)
        return (whole,) if rest.start == rest.stop else (whole, rest)
