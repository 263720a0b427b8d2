"""Turn the accesses that neighbouring iterations make to neighbouring elements into wide moves."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.gpu.groups import computed
from tilery.backends.gpu.tiles.code import located, unrolled
from tilery.backends.gpu.tiles.runs import (
    MEMORY,
    Alignment,
    alignment,
    always_stores,
    for_all_lanes,
    index_forms,
)
from tilery.backends.gpu.tiles.work import Memory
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
    LoopKind,
    Node,
    PrimFunc,
    Scope,
    Section,
    Select,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.effects import Access, accesses, memory_read, memory_written
from tilery.ir.intrinsics import has_effect
from tilery.ir.traversal import Tree, children, defined_vars, free_vars, fresh_copy, rewrite, substitute, walk
from tilery.passes.guard_accesses import unproved_bounds
from tilery.passes.scoped import ScopedRewriter
from tilery.passes.simplify import escaping_jumps, simplify_body

_ZERO = build.index(0)
_MOST_LANES = 64


class _Run(NamedTuple):
    """`length` neighbouring elements, of which each lane uses the one at `offset`."""

    buffer: Buffer
    first: tuple[Expr, ...]
    length: int
    offset: Expr
    alignment: Alignment

    def at(self, offset: Expr, known: Analyzer) -> tuple[Expr, ...]:
        return (*self.first[:-1], known.simplify(build.call("add", self.first[-1], offset)))


@dataclass(frozen=True)
class Lanes:
    """`width` iterations that one thread runs together, counted by `var`."""

    var: Var
    width: int
    vector_bytes: int
    memory: Memory
    is_async: bool = False

    def one_by_one(self, body: Body) -> Body:
        return unrolled(self.var, self.width, body)

    def together(self, body: Body, known: Analyzer) -> Body | None:
        """The iterations with wide moves, or None if there is none to make."""
        if escaping_jumps(body) or not self.vector_bytes:
            return None
        match body:
            case (Bind(_, value) as first, *rest) if self._is_common(value, body):
                inner = self.together(tuple(rest), known)
                return inner and (first, *inner)
            case (If(condition, then_body, ()) as branch,):
                return self._guarded(branch, condition, then_body, known)
            case (BufferStore(dst, to, BufferLoad(src, at)),) if dst.data is not src.data:
                target, source = self._run(dst, to, known), self._run(src, at, known)
                if target and source and self._match(target, source):
                    if moves := self._copy(target, source, known):
                        return moves
        return self._through_parts(body, known)

    def _match(self, target: _Run, source: _Run) -> bool:
        """Whether one run can move straight to the other, and no narrower than memory allows."""
        narrowest = min(target.alignment.elements, source.alignment.elements)
        holds_back = any(
            run.buffer.scope in MEMORY and run.alignment.elements > narrowest for run in (target, source)
        )
        return (
            target.offset == source.offset
            and target.length == self.width
            and (self.is_async or not holds_back)
        )

    def _is_common(self, value: Expr, body: Body) -> bool:
        is_fixed = self.var not in free_vars(value) and not has_effect(value)
        return is_fixed and memory_written(body).isdisjoint(memory_read(value))

    def _guarded(self, branch: If, condition: Expr, body: Body, known: Analyzer) -> Body | None:
        if not memory_written(body).isdisjoint(memory_read(condition)):
            return None
        found = for_all_lanes(build.conjuncts(condition), self.var, self.width, known)
        if found is None:
            return self._through_parts((branch,), known)
        whole, is_exact = found
        inner = self.together(body, known.assuming(whole).assuming(condition))
        partly = () if is_exact else fresh_copy(self.one_by_one((branch,)))
        return inner and (replace(branch, condition=whole, then_body=inner, else_body=partly),)

    def _run(self, buffer: Buffer, indices: tuple[Expr, ...], known: Analyzer) -> _Run | None:
        if not indices or buffer.data not in self.memory.aligned or self.var in free_vars(indices[:-1]):
            return None
        *leading, last = index_forms(indices, known)
        moving, fixed = last.partition(lambda term: self.var in free_vars(term))
        offsets = computed(moving.to_expr(dtypes.int64), {self.var: np.arange(self.width)})
        if offsets is None or (not moving.terms and self.width > 1):
            return None
        low, length = int(offsets.min()), len(np.unique(offsets))
        if int(offsets.max()) != low + length - 1:
            return None
        most = math.gcd(length, max(self.vector_bytes // buffer.dtype.bytes, 1))
        first = [*leading, fixed + low]
        return _Run(
            buffer,
            tuple(form.to_expr(dtypes.int64) for form in first),
            length,
            (moving - low).to_expr(dtypes.int64),
            alignment(buffer, first, most, known),
        )

    def _copy(self, target: _Run, source: _Run, known: Analyzer) -> Body | None:
        """Copy one run to another. Where bounds or alignment fail at run time, elements go one by one."""
        scopes = target.buffer.scope, source.buffer.scope
        elements = min(target.alignment.elements, source.alignment.elements)
        size_bytes = elements * source.buffer.dtype.bytes
        is_async = self.is_async and scopes == (Scope.SHARED, Scope.GLOBAL) and size_bytes >= 4
        if (elements < 2 and not is_async) or not set(scopes).intersection(MEMORY):
            return None
        piece, lane, pieces = build.var("piece"), build.var(self.var.name), source.length // elements
        known = known.in_loop(piece, _ZERO, build.index(pieces)).in_loop(lane, _ZERO, build.index(elements))
        start = build.call("mul", piece, elements)
        each = build.call("add", start, lane)
        bounds = [
            unproved_bounds(run.buffer, run.at(each, known), known) if scope is Scope.GLOBAL else []
            for run, scope in zip((target, source), scopes, strict=True)
        ]
        found = for_all_lanes(bounds[0] + bounds[1], lane, elements, known)
        if found is None or (bounds[1] and scopes[0] is not Scope.LOCAL and not is_async):
            return None
        inside, is_exact = found
        aligned = build.all_of(target.alignment.conditions + source.alignment.conditions)
        is_exact = is_exact and aligned == build.TRUE
        operands = (
            AddressOf(target.buffer, target.at(start, known), writes=True),
            AddressOf(source.buffer, source.at(start, known)),
            build.const(size_bytes, dtypes.int32),
        )
        if is_async:
            valid, inside = (inside, build.TRUE) if is_exact else (build.TRUE, inside)
            move: Stmt = Evaluate(Call("move_async", (*operands, valid), dtypes.int32))
        else:
            move = Evaluate(Call("move", operands, dtypes.int32))
        condition = build.all_of([aligned, inside])
        if condition != build.TRUE:
            dtype = source.buffer.dtype
            value = build.const(0, dtype) if is_exact else BufferLoad(source.buffer, source.at(each, known))
            rest = unrolled(lane, elements, (BufferStore(target.buffer, target.at(each, known), value),))
            move = If(condition, (move,), () if is_exact and not bounds[1] else rest)
        return unrolled(piece, pieces, (move,))

    def _through_parts(self, body: Body, known: Analyzer) -> Body | None:
        """Load runs into registers, compute there, and store runs."""
        changing = {var for node in walk(body) for var in defined_vars(node)} | memory_written(body)
        by_memory: dict[Var, list[Access]] = defaultdict(list)
        for access in accesses(body):
            by_memory[access.buffer.data].append(access)
        certain = _certain_loads(body)
        parts: dict[tuple[Buffer, tuple[Expr, ...]], tuple[Buffer, Expr]] = {}
        before: list[Stmt] = []
        after: list[Stmt] = []
        for found in by_memory.values():
            elements = dict.fromkeys((access.buffer, access.indices) for access in found)
            writes = any(access.writes for access in found)
            is_plain = all(isinstance(access.node, BufferLoad | BufferStore) for access in found)
            if found[0].buffer.scope not in MEMORY or not is_plain or (writes and len(elements) > 1):
                continue
            for buffer, indices in elements:
                assert indices is not None
                run = self._run(buffer, indices, known) if changing.isdisjoint(free_vars(indices)) else None
                if run is None or (writes and (run.length < self.width or not always_stores(body, buffer))):
                    continue
                # A load that the program might not make must neither race nor fault.
                is_harmless = buffer.data in self.memory.read_only and not memory_read(indices)
                if not (writes or is_harmless or BufferLoad(buffer, indices) in certain):
                    continue
                part = build.buffer(f"{buffer.name}_part", (run.length,), buffer.dtype, Scope.LOCAL)
                own = _Run(part, (_ZERO,), run.length, run.offset, Alignment(run.length, []))
                load = self._copy(own, run, known) if any(access.reads for access in found) else ()
                store = self._copy(run, own, known) if writes else ()
                if load is not None and store is not None:
                    parts[buffer, indices] = part, run.offset
                    before += (Allocate(part), *load)
                    after += store

        def in_part(node: Node) -> Any:
            if isinstance(node, BufferLoad | BufferStore) and (
                part := parts.get((node.buffer, node.indices))
            ):
                return replace(node, buffer=part[0], indices=(part[1],))
            return node

        return (*before, *self.one_by_one(rewrite(body, in_part)), *after) if parts else None


def widen_vectorized_loops(func: PrimFunc, vector_bytes: int, memory: Memory) -> PrimFunc:
    """Give wide moves to the loops that the program itself marks as `T.vectorized`."""

    class Widener(ScopedRewriter):
        def visit(self, node: Node, known: Analyzer) -> Any:
            if not isinstance(node, Stmt):
                return node
            if is_marked(node) and (width := build.as_int(node.stop) or 0) <= _MOST_LANES:
                lane = build.var(node.var.name)
                inner = known.in_loop(lane, _ZERO, build.index(width))
                body = simplify_body(
                    substitute(node.body, {node.var: build.cast(lane, node.var.dtype)}), inner
                )
                if width > 1 and (moves := Lanes(lane, width, vector_bytes, memory).together(body, inner)):
                    return located(moves, node.span)
            return self.descend(node, known)

    def is_marked(node: Node) -> TypeGuard[For]:
        if not isinstance(node, For) or node.kind is not LoopKind.VECTORIZED or build.as_int(node.start) != 0:
            return False
        # Threads in lockstep could pass values to each other through memory that is both read and written.
        written = {each.buffer.data for each in accesses(node) if each.writes and each.buffer.scope in MEMORY}
        is_plain = not any(isinstance(each, Section) or has_effect(each) for each in walk(node))
        return is_plain and written.isdisjoint(memory_read(node))

    return Widener().run(func) if any(map(is_marked, walk(func))) else func


def _certain_loads(tree: Tree) -> set[BufferLoad]:
    match tree:
        case If(condition) | Select(condition) | While(condition) | Call("and" | "or", (condition, _)):
            return _certain_loads(condition)
        case For():
            return set()
    found = {load for child in children(tree) for load in _certain_loads(child)}
    return found | {tree} if isinstance(tree, BufferLoad) else found
