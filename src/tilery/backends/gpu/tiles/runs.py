"""Find the runs of neighbouring elements that a loop touches in memory, and how they are aligned."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilery import dtypes
from tilery.arith import Analyzer, Linear
from tilery.backends.gpu.tiles.work import Loop, Memory
from tilery.ir import (
    Atomic,
    Bind,
    Body,
    Buffer,
    BufferStore,
    Call,
    Const,
    Expr,
    If,
    Scope,
    Var,
    build,
)
from tilery.ir.effects import Access, accesses, memory_read
from tilery.ir.storage import element_strides
from tilery.ir.traversal import defined_vars, free_vars, substitute, walk
from tilery.layout.blocked import ROW_THREADS, blocked
from tilery.layout.threads import ThreadLayout, finest, strides_of

MEMORY = (Scope.GLOBAL, Scope.SHARED)
# A term with wider bounds comes from the arguments or from data, and its alignment is tested at run time.
_UNKNOWN = 1 << 30
_HALF_SECTOR_BYTES = 16


class Alignment(NamedTuple):
    elements: int
    conditions: list[Expr]  # under which it holds


def alignment(buffer: Buffer, indices: Sequence[Linear], most: int, known: Analyzer) -> Alignment:
    """The largest power of two up to `most` that divides the offset of an element."""
    strides = [known.linear(stride) for stride in element_strides(buffer)]
    conditions = []
    if strides[-1] != Linear({}, 1):
        if not strides[-1].terms:
            return Alignment(0, [])
        conditions.append(build.call("eq", strides[-1].to_expr(dtypes.int64), 1))
    elements, open_factors = most, []
    for index, stride in zip(indices, [*strides[:-1], Linear({}, 1)], strict=True):
        unknown, rest = index.partition(lambda term: max(map(abs, known.bounds(term))) > _UNKNOWN)
        if stride.terms:
            open_factors += [(stride, divisor(index))]
        elif abs(stride.constant) == 1:
            elements, open_factors = math.gcd(elements, divisor(rest)), [*open_factors, (unknown, 1)]
        else:
            elements = math.gcd(elements, divisor(index) * stride.constant)
    for factor, other in open_factors:
        if divisor(factor) * other % elements:
            conditions.append(_divides(elements, factor, known))
    return Alignment(elements, [each for each in conditions if not known.proves(each)])


def _divides(number: int, form: Linear, known: Analyzer) -> Expr:
    if divisor(form) % number == 0:
        return build.TRUE
    remainder = known.simplify(build.call("floormod", form.to_expr(dtypes.int64), number))
    return build.call("eq", remainder, 0)


def divisor(form: Linear) -> int:
    return math.gcd(form.constant, *form.terms.values())


def index_forms(indices: Sequence[Expr], known: Analyzer) -> list[Linear]:
    return [known.linear(build.cast(index, dtypes.int64)) for index in indices]


class _Stream(NamedTuple):
    """An access that moves along contiguous memory with one variable of a loop. Widths count iterations."""

    access: Access
    limit: int  # that fill one move
    aligned: int  # that can go in one move
    conditions: list[Expr]  # if these hold


def _streams(loop: Loop, axis: int, memory: Memory, most: int = 128) -> Iterator[_Stream]:
    var, known, vector_bytes = loop.vars[axis], loop.known, loop.place.site.model.vector_bytes
    for access in accesses(loop.body) if vector_bytes else ():
        node, buffer, indices, _, _ = access
        if buffer.scope not in MEMORY or not indices:
            continue
        *leading, last = index_forms(indices, known)
        moving, fixed = last.partition(lambda term: var in free_vars(term))
        if var in free_vars(indices[:-1]) or list(moving.terms.values()) != [1]:
            continue
        match next(iter(moving.terms)):
            case Call("floordiv", (operand, Const(int(repeats)))) if operand is var and repeats in (2, 4, 8):
                pass
            case term if term is var:
                repeats = 1
            case _:
                continue
        limit = max(vector_bytes // buffer.dtype.bytes, 1)
        is_movable = buffer.data in memory.aligned and not isinstance(node, Atomic)
        found = alignment(buffer, [*leading, fixed], min(limit, max(most // repeats, 1)), known)
        aligned, conditions = found if is_movable else (1, [])
        if aligned:
            yield _Stream(access, limit * repeats, aligned * repeats, conditions)


def widest(loop: Loop, axis: int, memory: Memory) -> int:
    """How many neighbouring iterations along `axis` some access could serve with one move."""
    streams = list(_streams(loop, axis, memory))
    return min([max([1, *(each.aligned for each in streams)]), *(each.limit for each in streams)])


def alignment_condition(loop: Loop, axis: int, width: int, memory: Memory) -> Expr:
    """What can be tested once, before `loop`, for its runs of `width` to be aligned."""
    inner = {*loop.vars, *(var for node in walk(loop.body) for var in defined_vars(node))}
    return build.all_of(
        condition
        for stream in _streams(loop, axis, memory, width)
        for condition in stream.conditions
        if inner.isdisjoint(free_vars(condition)) and not memory_read(condition)
    )


def _coalesced(loop: Loop, axis: int, memory: Memory) -> int:
    """`widest`, but no wider than the bulk of the global accesses can go: the others would leave gaps."""
    width, body = widest(loop, axis, memory), loop.body
    counters = {var for var, extent in zip(loop.vars, loop.extents, strict=True) if build.as_int(extent) != 1}
    for (node, buffer, indices, _, _), _, aligned, _ in _streams(loop, axis, memory):
        if loop.is_async:  # It has no registers in which to regroup elements.
            width = min(width, aligned)
        if buffer.scope is Scope.GLOBAL and (
            counters.issubset(free_vars(indices or ())) or isinstance(node, Atomic)
        ):
            is_scalar = isinstance(node, BufferStore) and not always_stores(
                _guarded(body, loop, axis), buffer
            )
            width = min(width, 1 if is_scalar else aligned)
    return width


def _guarded(body: Body, loop: Loop, axis: int) -> Body:
    """What is left inside the guards that can be tested for a whole run along `axis`."""
    var = loop.vars[axis]
    match body:
        case (Bind(_, value), *rest) if var not in free_vars(value):
            return _guarded(tuple(rest), loop, axis)
        case (If(condition, then_body, ()),) if for_all_lanes(build.conjuncts(condition), var, 1, loop.known):
            return _guarded(then_body, loop, axis)
    return body


def always_stores(body: Body, buffer: Buffer) -> bool:
    """Whether every way through `body` stores to `buffer`."""
    return any(
        always_stores(node.then_body, buffer) and always_stores(node.else_body, buffer)
        if isinstance(node, If)
        else isinstance(node, BufferStore) and node.buffer == buffer
        for node in body
    )


def for_all_lanes(
    conditions: Sequence[Expr], lane: Var, width: int, known: Analyzer
) -> tuple[Expr, bool] | None:
    """When `conditions` hold in every lane, and whether otherwise they hold in none."""
    whole, is_exact = [], True
    for condition in conditions:
        if lane not in free_vars(condition):
            whole.append(condition)
            continue
        match condition:
            case Call("lt" | "le" | "gt" | "ge" as op, (a, b)) if a.dtype == dtypes.int64:
                low, high = (a, b) if op in ("lt", "le") else (b, a)
            case _:
                return None
        slack = known.linear(high) - known.linear(low) - (op in ("lt", "gt"))
        moving, fixed = slack.partition(lambda term: lane in free_vars(term))
        if moving.terms.keys() - {lane} or memory_read(condition):
            return None
        step = moving.terms.get(lane, 0)
        agree = (
            width == 1
            or not step
            or (abs(step) == 1 and known.proves(_divides(width, fixed + (step < 0), known)))
        )
        worst = width - 1 if step < 0 and not agree else 0
        whole.append(known.simplify(substitute(condition, {lane: build.index(worst)})))
        is_exact = is_exact and agree
    return build.all_of(whole), is_exact


def preferred_order(loop: Loop, memory: Memory) -> tuple[list[int], int]:
    """The axes, with the one along which memory is contiguous first, and the run to take along it."""
    votes: Counter[Var] = Counter()
    weights = {Scope.GLOBAL: 64, Scope.SHARED: 8, Scope.FRAGMENT: 1}
    for _, buffer, indices, _, writes in accesses(loop.body):
        moving = [index for index in indices or () if not set(loop.vars).isdisjoint(free_vars(index))]
        if buffer.strides is not None and indices and build.index(1) in buffer.strides:
            moving = [indices[buffer.strides.index(build.index(1))]]
        steps = {
            var: abs(coefficient)
            for form in index_forms(moving[-1:], loop.place.site.known)
            for term, coefficient in form.terms.items()
            for var in free_vars(term)
            if var in loop.vars and loop.extents[loop.vars.index(var)] != build.index(1)
        }
        if steps:
            is_contiguous = indices is not None and (buffer.strides is not None or moving[-1] is indices[-1])
            weight = weights.get(buffer.scope, 0) * (2 + writes) * (4 if is_contiguous else 1)
            votes[min(steps, key=steps.__getitem__)] += weight
    order = list(reversed(range(len(loop.vars))))
    if not order:
        return order, 1
    first = max(order, key=lambda axis: votes[loop.vars[axis]])
    order.insert(0, order.pop(order.index(first)))
    width = _coalesced(loop, first, memory)
    if loop.shape is not None:
        threads = 1 if loop.team else loop.place.site.group.count
        # Wide moves are not worth leaving most threads with nothing to do, nor a tail on short rows.
        while width > 1 and (
            loop.size < width * threads // 2 or (loop.shape[first] % width and loop.shape[first] < 8 * width)
        ):
            width //= 2
    return order, width


def transposes(loop: Loop, axis: int) -> bool:
    """Whether, as `axis` advances, `loop` goes down the columns of a tile."""
    var, others = loop.vars[axis], set(loop.vars) - {loop.vars[axis]}
    return any(
        buffer.scope in (Scope.SHARED, Scope.FRAGMENT)
        and var in free_vars(indices[:-1])
        and not others.isdisjoint(free_vars(indices[-1]))
        for _, buffer, indices, _, _ in accesses(loop.body)
        if indices
    )


def natural_layout(loop: Loop, order: Sequence[int], width: int) -> ThreadLayout:
    """The layout that suits the memory accesses of `loop`."""
    assert loop.shape is not None
    # Runs put threads `width` rows apart in a transposed tile. A warp then needs as many columns of it to
    # reach all banks.
    row_threads = max(ROW_THREADS // width, 8) if width > 1 and transposes(loop, order[0]) else ROW_THREADS
    return blocked(loop.shape, loop.place.site.group.count, order, width, row_threads)


def scattered_bytes(loop: Loop, layout: ThreadLayout, axis: int) -> int:
    """The global memory, contiguous along `axis`, of which a warp in `layout` would take only crumbs."""
    if loop.size < 4 * loop.place.site.group.count:
        return 0
    digits = finest(layout.threads)
    in_warp = [digit for digit, stride in zip(digits, strides_of(digits), strict=True) if stride < 32]
    run = next((digit.size for digit in layout.registers if (digit.axis, digit.step) == (axis, 1)), 1)
    for digit in sorted(in_warp, key=lambda digit: digit.step):
        run *= digit.size if (digit.axis, digit.step) == (axis, run) else 1
    var = loop.vars[axis]
    return sum(
        loop.size * buffer.dtype.bytes
        for _, buffer, indices, _, _ in accesses(loop.body)
        if buffer.scope is Scope.GLOBAL
        and indices
        and run < min(layout.shape[axis], _HALF_SECTOR_BYTES // buffer.dtype.bytes)
        and index_forms(indices[-1:], loop.known)[0].terms.get(var) == 1
    )
