"""Give each loop nest a second, unguarded version for when all of it lies in range."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilery.arith import Analyzer, Linear
from tilery.arith.analyzer import reads_memory
from tilery.dtypes import int64
from tilery.ir import (
    Atomic,
    Bind,
    Body,
    BufferLoad,
    BufferStore,
    Call,
    Const,
    Expr,
    For,
    If,
    Node,
    PrimFunc,
    Scope,
    Section,
    Select,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import memory_read, memory_written
from tilery.ir.traversal import defined_vars, free_vars, fresh_copy, rewrite, walk
from tilery.passes.guard_accesses import unproved_bounds
from tilery.passes.scoped import ScopedRewriter, throughout

# A term that could be large enough to wrap a sum is first checked to be within this.
_MODERATE = 1 << 40
_MODERATE_IN_32_BITS = 1 << 27


def version_loops(func: PrimFunc) -> PrimFunc:
    """Test once, before a nest, what would be tested in each iteration. `simplify` then drops the tests.

    Before:  for i in T.serial(64): S[i] = A[bx * 64 + i]
    After:   if bx * 64 + 63 < n: (the loop) else: (the loop)
    """
    return _Versioner().run(func)


class _Versioner(ScopedRewriter):
    def visit(self, node: Node, known: Analyzer) -> Any:
        if not isinstance(node, Stmt):
            return node
        if not isinstance(node, For) or any(isinstance(inner, Section) for inner in walk(node)):
            return self.descend(node, known)
        if not _wishes(node, known):
            return node
        binds, loop = _hoist_index_loads(node)
        binds = self.body(binds, known)
        interior = interior_condition(loop, known)
        if interior == build.TRUE:
            return self.descend(node, known)
        # Rows of an edge tile are not worth a third version, but the steps of a deeper nest are.
        edge = self.descend(loop, known) if _depth(loop) > 2 else loop
        return (*binds, If(interior, (loop,), (fresh_copy(edge),), span=node.span))


def _depth(loop: For) -> int:
    return 1 + max((_depth(inner) for inner in walk(loop.body) if isinstance(inner, For)), default=0)


def _wishes(loop: For, known: Analyzer) -> list[Call]:
    """The comparisons in `loop` that are expected to hold in all but the edge tiles."""
    finder = _WishFinder()
    finder.visit(loop, known)
    return [wish for wish in dict.fromkeys(finder.wishes) if isinstance(wish, Call)]


class _WishFinder(ScopedRewriter):
    def __init__(self) -> None:
        self.wishes: list[Expr] = []

    def visit(self, node: Node, known: Analyzer) -> Any:
        match node:
            case BufferLoad() | BufferStore() | Atomic():
                self.wishes += unproved_bounds(node.buffer, node.indices, known)
            case If(condition, _, else_body) if not else_body or _touches_global(node.then_body):
                self.wishes += _comparisons(condition)
            case Select(condition, if_true) if _touches_global(if_true):
                self.wishes += _comparisons(condition)
        self.descend(node, known)
        return node


def _touches_global(tree: Expr | Body) -> bool:
    return any(
        isinstance(node, BufferLoad | BufferStore) and node.buffer.scope is Scope.GLOBAL
        for node in walk(tree)
    )


def _comparisons(condition: Expr) -> Iterator[Expr]:
    """The parts of a conjunction that order two indices."""
    for part in build.conjuncts(condition):
        match part:
            case Call("lt" | "le" | "gt" | "ge", (a, _)) if a.dtype == int64:
                yield part


def _hoist_index_loads(loop: For) -> tuple[Body, For]:
    """Load before the loop each part of an index that the loop cannot change."""
    inner = {var for node in walk(loop) for var in defined_vars(node)}
    written = memory_written(loop)
    hoisted: dict[Expr, Var] = {}

    def is_safe(load: BufferLoad) -> bool:
        # The loop might never have made this load, so it must not be one that can fault.
        return load.buffer.scope is Scope.GLOBAL or all(
            isinstance(index, Const) and isinstance(size, Const) and 0 <= index.value < size.value
            for index, size in zip(load.indices, load.buffer.shape, strict=True)
        )

    def rule(node: Node) -> Node:
        if (
            isinstance(node, BufferLoad)
            and node.dtype.is_integer
            and is_safe(node)
            and inner.isdisjoint(free_vars(node))
            and written.isdisjoint(memory_read(node))
        ):
            return hoisted.setdefault(node, build.var(f"{node.buffer.name}_value", node.dtype))
        return node

    loop = rewrite(loop, rule)
    return tuple(Bind(var, load, span=loop.span) for load, var in hoisted.items()), loop


def interior_condition(loop: For, known: Analyzer, index_bits: int = 64) -> Expr:
    """A test, made of values from outside `loop`, that grants as many of its wishes as it can."""
    inner = {var for node in walk(loop) for var in defined_vars(node)}
    loops = {node.var: node for node in walk(loop) if isinstance(node, For)}
    ranges = throughout((loop,), known)
    conditions: list[Expr] = []
    moderate = _MODERATE if index_bits == 64 else _MODERATE_IN_32_BITS

    def changes(term: Expr) -> bool:
        return reads_memory(term) or not inner.isdisjoint(free_vars(term))

    for wish in _wishes(loop, known):
        low, high = wish.args if wish.op in ("lt", "le") else reversed(wish.args)
        slack = ranges.linear(high) - ranges.linear(low) - (wish.op in ("lt", "gt"))
        moving, fixed = _at_worst_iteration(slack, loops, ranges).partition(changes)
        least = ranges.form_bounds(moving)[0]
        if abs(least) > moderate or any(map(reads_memory, moving.terms)):
            continue
        needed = _nonnegative(fixed + least, known, index_bits)
        if not any(known.proves(condition, False) for condition in needed):
            for condition in needed:
                if not known.proves(condition):
                    conditions.append(condition)
                    known = known.assuming(condition)
    return build.all_of(conditions)


def _at_worst_iteration(slack: Linear, loops: dict[Var, For], ranges: Analyzer) -> Linear:
    """Replace each loop counter by whichever of its ends makes `slack` least, from the inside out."""
    for var, loop in reversed(loops.items()):
        if coefficient := slack.terms.get(var):
            end = ranges.linear(loop.start) if coefficient > 0 else ranges.linear(loop.stop) - 1
            slack += (end - Linear({var: 1})) * coefficient
    return slack


def _nonnegative(form: Linear, known: Analyzer, index_bits: int) -> list[Expr]:
    """Comparisons that say `form >= 0`, after any that it takes to rule out a wrap."""
    conditions: list[Expr] = []
    for term, coefficient in form.terms.items():
        low, high = (end * abs(coefficient) for end in known.bounds(term))
        moderate, harmless = _MODERATE, _MODERATE << 18
        if index_bits == 32:
            moderate, harmless = _MODERATE_IN_32_BITS // abs(coefficient), _MODERATE_IN_32_BITS
        if low < -harmless:
            conditions.append(build.call("ge", term, -moderate))
        if high > harmless:
            conditions.append(build.call("le", term, moderate))
    taken, left = form.partition(lambda term: form.terms[term] < 0)

    return [*conditions, build.call("le", (taken * -1).to_expr(int64), left.to_expr(int64))]
