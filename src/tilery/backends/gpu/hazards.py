"""Whether two accesses can reach one element from different threads.

The part of an index that depends on thread indices and constant loops is enumerated. Parts that both
accesses share cancel, and what is left of the rest is a modulus.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.arith import Analyzer, Linear
from tilery.arith.analyzer import reads_memory
from tilery.backends.gpu.groups import Group, Variances, computed, thread_indices, whole_block
from tilery.ir import Buffer, Expr, Launch, Var, build
from tilery.ir.traversal import free_vars

_MOST_ENUMERATED = 1 << 17

Counter = tuple[Var, int, int]  # with its start and stop


@dataclass(frozen=True, slots=True, eq=False)
class Touch:
    """An access, as it is seen from outside the branches and loops that it has been lifted out of."""

    buffer: Buffer
    indices: tuple[Expr, ...] | None  # None for any element
    # "read", "write", or the operator of an atomic whose result is unused. A "signal" is an arrival at a
    # barrier in memory or a wait for one, which speaks for the accesses of all threads in lockstep.
    kind: str
    group: Group
    elements: int = 1  # consecutive ones
    conditions: tuple[Expr, ...] = ()
    counters: tuple[Counter, ...] = ()
    stale: frozenset[Var] = frozenset()  # may have another value where it is seen from
    ordered_within: Group | None = None  # a barrier of these threads lies between it and that place
    is_concurrent: bool = False  # made by a role that does its own synchronising
    barrier: Expr | None = None  # of a signal

    def under(self, *conditions: Expr) -> Touch:
        return replace(self, conditions=self.conditions + conditions) if conditions else self


class _Index(NamedTuple):
    enumerated: Linear
    steady: dict[Expr, int]  # terms with one value in all threads, here and where it is seen from
    modulus: int  # divides the coefficient of every other term


class Hazards:
    def __init__(self, launch: Launch, variances: Variances, definitions: Mapping[Var, Expr]) -> None:
        self._threads = thread_indices(launch)
        self._count = math.prod(launch.threads)
        self._variances, self._variance = variances, variances[whole_block(launch)]
        self._known = Analyzer(definitions)

    def cross_threads(self, a: Touch, b: Touch) -> bool:
        """Of two accesses to one memory."""
        if a.indices is None or b.indices is None:
            return len(np.union1d(self._reaching(a), self._reaching(b))) > 1
        is_flat = a.buffer != b.buffer or max(a.elements, b.elements) > 1
        if is_flat and not all(_is_dense(each.buffer) for each in (a, b)):
            if a.buffer != b.buffer:
                return True
            is_flat = False
        a, b = self._bounded(a), self._bounded(b)
        unit = math.gcd(*(each.buffer.dtype.bytes for each in (a, b)))
        axes = list(zip(*(self._axes(each, unit if is_flat else None) for each in (a, b)), strict=True))
        moduli = [_modulus(*pair) for pair in axes]
        places = [
            self._places(each, [pair[side].enumerated for pair in axes], moduli, unit)
            for side, each in enumerate((a, b))
        ]
        return _shared_by_two(*places)

    def leaves_out(self, signal: Touch, access: Touch) -> bool:
        """Whether a thread can make `access` and take no part in `signal`."""
        varies = self._variances[signal.group].varies
        if signal.barrier is not None and varies(signal.barrier):
            return len(np.union1d(self._reaching(signal), self._reaching(access))) > 1
        unknown = (each for each in signal.conditions if computed(each, self._threads) is None)
        if any(each not in access.conditions and varies(each) for each in unknown):
            return True
        return not np.isin(self._reaching(access), self._reaching(signal)).all()

    def _reaching(self, touch: Touch) -> NDArray[np.int64]:
        reached = np.ones(self._count, bool)
        for condition in touch.conditions:
            if (holds := computed(condition, self._threads)) is not None:
                reached &= holds
        first, count = touch.group
        return first + np.flatnonzero(reached[first : first + count])

    def _bounded(self, touch: Touch) -> Touch:
        """`touch` without the outermost counters, if it has too many places to enumerate."""
        used = free_vars((*(touch.indices or ()), *touch.conditions))
        size, kept = self._count * touch.elements, []
        for var, start, stop in touch.counters:
            if (var in used or self._is_named(used)) and size * (stop - start) <= _MOST_ENUMERATED:
                size *= max(stop - start, 1)
                kept.append((var, start, stop))
        return replace(touch, counters=tuple(kept))

    def _is_named(self, used: Mapping[Var, None]) -> bool:
        return any(self._known.linear(var).terms != {var: 1} for var in used if var.dtype.is_integer)

    def _axes(self, touch: Touch, unit: int | None) -> list[_Index]:
        assert touch.indices is not None
        forms = [self._known.linear(index) for index in touch.indices]
        if unit is not None:
            flat = Linear()
            for form, extent in zip(forms, build.static_ints(touch.buffer.shape), strict=True):
                flat = flat * extent + form
            forms = [flat * (touch.buffer.dtype.bytes // unit)]
        return [self._split(form, touch) for form in forms or [Linear()]]

    def _split(self, form: Linear, touch: Touch) -> _Index:
        enumerated, steady, modulus = {}, {}, 0
        for term, coefficient in form.terms.items():
            if self._is_enumerable(term, touch):
                enumerated[term] = coefficient
            elif reads_memory(term) or self._variance.varies(term) or touch.stale & free_vars(term).keys():
                modulus = math.gcd(modulus, coefficient)
            else:
                steady[term] = coefficient
        return _Index(Linear(enumerated, form.constant), steady, modulus)

    def _is_enumerable(self, value: Expr, touch: Touch) -> bool:
        counters = {var for var, _, _ in touch.counters}
        return all(var in self._threads or var in counters for var in free_vars(value))

    def _places(
        self, touch: Touch, forms: list[Linear], moduli: list[int], unit: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """A row of coordinates for each element that a thread touches, and that thread."""
        width = touch.elements * touch.buffer.dtype.bytes // unit
        ranges = [np.arange(start, stop) for _, start, stop in touch.counters]
        first, count = touch.group
        threads, offsets, *counts = np.ix_(np.arange(first, first + count), np.arange(width), *ranges)
        values = {var: indices[threads] for var, indices in self._threads.items()}
        values.update(
            (var, each.astype(var.dtype.numpy))
            for (var, _, _), each in zip(touch.counters, counts, strict=True)
        )
        reached = np.ones(np.broadcast_shapes(*(each.shape for each in (threads, offsets, *counts))), bool)
        for condition in touch.conditions:
            if (holds := computed(self._known.simplify(condition), values)) is not None:
                reached = reached & holds
        columns = []
        for axis, (form, modulus) in enumerate(zip(forms, moduli, strict=True)):
            column = computed(form.to_expr(build.index(0).dtype), values)
            if column is None:
                column, modulus = np.zeros((), np.int64), 1
            if axis == len(forms) - 1:
                column = column + offsets
            columns.append(np.broadcast_to(column % modulus if modulus else column, reached.shape)[reached])
        return np.stack(columns, axis=1), np.broadcast_to(threads, reached.shape)[reached]


def _is_dense(buffer: Buffer) -> bool:
    return buffer.strides is None and all(build.as_int(extent) is not None for extent in buffer.shape)


def _modulus(a: _Index, b: _Index) -> int:
    return math.gcd(a.modulus, b.modulus, *(Linear(a.steady) - Linear(b.steady)).terms.values())


def _shared_by_two(
    a: tuple[NDArray[np.int64], NDArray[np.int64]], b: tuple[NDArray[np.int64], NDArray[np.int64]]
) -> bool:
    """Whether some place is touched through `a` by one thread and through `b` by another."""
    if not len(a[1]) or not len(b[1]):
        return False
    places, threads = np.concatenate([a[0], b[0]]), np.concatenate([a[1], b[1]])
    order = np.lexsort(places.T)
    places, threads, is_b = places[order], threads[order], order >= len(a[1])
    starts = np.flatnonzero(np.concatenate([[True], (places[1:] != places[:-1]).any(axis=1)]))
    has_both = np.logical_or.reduceat(is_b, starts) & np.logical_or.reduceat(~is_b, starts)
    has_two = np.minimum.reduceat(threads, starts) != np.maximum.reduceat(threads, starts)
    return bool((has_both & has_two).any())
