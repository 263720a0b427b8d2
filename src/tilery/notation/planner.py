"""Chooses the stages of a computation and the loop order of each, by estimated cost.

Any order is correct, since whatever does not follow it can be computed beforehand into a temporary that
does. Transposing an operand and splitting a product are both that one step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from tilery.formats import Format
from tilery.notation.costs import Costs, Path, follows, leading_dense, trailing_dense
from tilery.notation.terms import (
    Apply,
    Constant,
    Indices,
    Loop,
    Read,
    Sum,
    Tensor,
    Term,
    flatten,
    is_full,
    product,
    reads_of,
    summed,
)

# Relative to one trip of a scalar loop.
_VECTOR_TRIP = 0.25
_STRIDED_ACCESS = 3.0
_MAX_PERMUTED = 4  # more indices are ordered by local search
_MAX_FUSED = 6  # a product of more indices is split without trying it whole
_MAX_VISITS = 15_000  # of terms and loops; the search then takes the first choice everywhere


class Method(Enum):
    """How a stage's entries reach its target."""

    DENSE = auto()  # stored or added in place
    DIRECT = auto()  # they come in order, and are appended
    WORKSPACE = auto()  # each row is gathered, sorted and appended
    SORT = auto()  # all are listed, sorted and merged


_COST_PER_ENTRY = {Method.DIRECT: 2.0, Method.WORKSPACE: 4.0, Method.SORT: 20.0}


@dataclass(frozen=True)
class Stage:
    """One loop nest, which adds `body` into `target` at each point of `loops`."""

    target: Read
    loops: Indices
    body: Term
    method: Method


class _Choice(NamedTuple):
    cost: float
    term: Term


class _Planned(NamedTuple):
    cost: float
    stage: Stage


_Option = TypeVar("_Option", _Choice, _Planned)


def plan(result: Read, value: Term) -> list[Stage]:
    """The stages that compute `result`, each after those that it reads."""
    planner = _Planner(result, reads_of(value))
    ordered: dict[Tensor, Stage] = {}

    def add(stage: Stage) -> None:
        for read in reads_of(stage.body):
            if read.tensor in planner.temporaries and read.tensor not in ordered:
                add(planner.temporaries[read.tensor])
        ordered[stage.target.tensor] = stage

    add(planner.stage(result, value).stage)
    return list(ordered.values())


def _cheapest(options: Sequence[_Option] | Iterator[_Option]) -> _Option:
    return min(options, key=lambda option: option.cost)


def _nested(term: Term, loops: Indices) -> Term:
    """The product in `term`, summed by `loops` in that order, with each factor as far out as it can be."""
    factors = flatten(term)[1]
    for index in reversed(loops):
        inner = product([factor for factor in factors if index in factor.free], term.dtype)
        factors = [*(factor for factor in factors if index not in factor.free), Loop(index, inner)]
    return product(factors, term.dtype)


class _Planner:
    def __init__(self, result: Read, operands: list[Read]) -> None:
        self.temporaries: dict[Tensor, Stage] = {}
        self._costs = Costs(operands)
        # The caller already holds an array as large as each of these sets of indices.
        self._held = [set(leading_dense(read)) for read in (result, *operands)]
        self._stored: dict[tuple[Term, Indices], _Choice] = {}
        self._placed: dict[tuple[Term, Path], _Choice] = {}
        self._visits = 0

    # Stages

    def stage(self, target: Read, term: Term) -> _Planned:
        indices = flatten(term)[0]
        splits = self._splits(term)
        options = [self.stage(target, split) for split in splits]
        if not splits or len(indices) + len(target.indices) <= _MAX_FUSED:
            options.insert(
                0,
                self._search(
                    target.by_level + indices, term, (), lambda order: self._nest(target, term, order)
                ),
            )
        return _cheapest(options)

    def _splits(self, term: Term) -> list[Term]:
        """`term`, with the factors that share one summed index held together."""
        indices, factors = flatten(term)
        found: dict[Term, float] = {}
        for index in indices:
            inside = [factor for factor in factors if index in factor.free]
            outside = [factor for factor in factors if index not in factor.free]
            if outside:
                own = [each for each in indices if not any(each in factor.free for factor in outside)]
                part = Sum(tuple(own), product(inside, term.dtype))
                rest = product([*outside, Apply("group", (part,), part.dtype)], term.dtype)
                found[summed((each for each in indices if each not in own), rest)] = self._costs.volume(
                    part.body.free
                )
        return sorted(found, key=found.__getitem__)[: 1 if len(indices) > 3 or self._is_spent else 3]

    def _nest(self, target: Read, term: Term, order: Indices) -> _Planned:
        self._visits += len(order) ** 2 // 4
        # A scalar's first loop counts as the stage's own, so that threads share it.
        loops = order[: max(map(order.index, target.indices), default=0) + 1]
        body = _nested(term, order[len(loops) :])
        method = self._method(target, loops)
        path = Path()
        for index in loops:
            path = self._costs.deeper(path, body, index)
        lane = self._lane(target, loops, body)
        if not isinstance(term, Read):
            cost, body = self._inside(body, path, lane)
        else:
            cost = self._stride_cost(term, path, lane) if follows(term, loops) else math.inf
        entries = path.counts[-1] * (_VECTOR_TRIP if lane else 1.0)
        cost += sum(path.counts[:-1]) + entries
        if method is not Method.DENSE:
            cost += path.counts[-1] * _COST_PER_ENTRY[method]
        elif target.indices:
            cost += self._stride_cost(target, path, lane) + entries * (len(loops) > len(target.indices))
            if loops[0] not in target.free:
                cost = 1.25 * cost + 4 * self._costs.volume(target.free)
        return _Planned(cost, Stage(target, loops, body, method))

    @staticmethod
    def _method(target: Read, loops: Indices) -> Method:
        format, wanted = target.tensor.format, target.by_level
        if format.is_dense:
            return Method.DENSE
        if format.block is None and loops == wanted:
            return Method.DIRECT
        is_by_rows = loops[: len(wanted) - 1] == wanted[:-1] and format.levels[-1] != "d"
        return Method.WORKSPACE if is_by_rows and format.block is None else Method.SORT

    def _lane(self, target: Read, loops: Indices, body: Term) -> str | None:
        """The stage's last loop, if it can become the lanes of vectors with all that it holds."""
        if not loops or not target.tensor.format.is_dense:
            return None
        reads, index = reads_of(body), loops[-1]
        sparse = [read for read in reads if not read.tensor.format.is_dense]
        merges = len(sparse) > 1 or any(set(read.tensor.format.levels) & set("cq") for read in sparse)
        if merges and any(not read.free.issubset(loops) for read in sparse):
            return None
        holders = [read for read in (target, *reads) if index in read.free]
        return index if all(trailing_dense(read)[-1:] == (index,) for read in holders) else None

    # Terms

    def _inside(self, term: Term, path: Path, lane: str | None) -> _Choice:
        """`term` as it is computed within the loops of `path`."""
        self._visits += 1
        match term:
            case Constant():
                return _Choice(0.0, term)
            case Read():
                return self._read(term, path, lane)
            case Apply(op, args, dtype):
                parts = [self._inside(arg, path, lane) for arg in args]
                return _Choice(
                    sum(part.cost for part in parts), Apply(op, tuple(part.term for part in parts), dtype)
                )
            case Loop(index, body):
                outer = path.up_to(term.free)
                inner = self._costs.deeper(outer, body, index)
                cost, body = self._inside(body, inner, lane)
                is_vector = lane in term.free or index not in self._costs.long
                # Every chunk would repeat a loop that lies outside the first.
                repeats = 1 if outer.order else 256
                return _Choice(
                    repeats * (cost + inner.counts[-1] * (_VECTOR_TRIP if is_vector else 1)),
                    Loop(index, body),
                )
        outer = path.up_to(term.free)
        if (term, outer) not in self._placed:
            self._placed[term, outer] = self._sum(term, outer, lane)
        return self._placed[term, outer]

    def _sum(self, term: Sum, path: Path, lane: str | None) -> _Choice:
        stored = self._store(term, path.order)
        if stored.cost <= path.worst[-1] or not path.order or self._is_spent:
            return stored
        worst = path._replace(counts=path.worst)
        in_place = self._search(
            flatten(term)[0], term, path.order, lambda loops: self._inside(_nested(term, loops), worst, lane)
        )
        return _cheapest([in_place._replace(cost=in_place.cost + path.worst[-1]), stored])

    def _read(self, read: Read, path: Path, lane: str | None) -> _Choice:
        if not follows(read, path.order):
            return self._store(read, path.order)
        in_place = _Choice(self._stride_cost(read, path, lane), read)
        is_worth_trying = read.tensor.format.is_dense and in_place.cost > 10 * self._costs.volume(read.free)
        return self._store(read, path.order) if is_worth_trying else in_place

    def _stride_cost(self, read: Read, path: Path, lane: str | None) -> float:
        if len(read.free) < 2 or not trailing_dense(read) or read.by_level[-1] == lane:
            return 0.0
        inner = path.up_to(read.free)
        return 0.0 if inner.order[-1] == read.by_level[-1] else _STRIDED_ACCESS * inner.counts[-1]

    def _store(self, term: Read | Sum, order: Indices) -> _Choice:
        """Compute `term` beforehand, into a temporary that loops in `order` can read."""
        indices = tuple(index for index in order if index in term.free)
        if (term, indices) not in self._stored:
            long = [index for index in indices if index in self._costs.long]
            is_small = self._is_held(indices) or (
                len(long) < 2 and all(self._is_held([each]) for each in indices)
            )
            if is_full(term) or (is_small and isinstance(term, Sum)):
                levels = "d" * len(indices)
            else:
                levels = ("d" if len(indices) > 1 and self._is_held(indices[:1]) else "s").ljust(
                    len(indices), "s"
                )
            format = Format.parse(levels, len(indices))
            name = (
                f"{term.tensor.name}_{''.join(indices)}"
                if isinstance(term, Read)
                else f"sum_{''.join(term.indices)}"
            )
            read = Read(Tensor(name, format, term.dtype, format.is_dense and not is_full(term)), indices)
            cost, self.temporaries[read.tensor] = self.stage(read, term)
            self._stored[term, indices] = _Choice(cost + self._costs.volume(indices) * format.is_dense, read)
        return self._stored[term, indices]

    def _is_held(self, indices: Sequence[str]) -> bool:
        return any(held.issuperset(indices) for held in self._held)

    # Orders

    @property
    def _is_spent(self) -> bool:
        return self._visits > _MAX_VISITS

    def _search(
        self, indices: Indices, term: Term, bound: Indices, estimate: Callable[[Indices], _Option]
    ) -> _Option:
        """The cheapest order of `indices`, or a good one if there are many."""
        best_order: Indices = self._first_order(indices, term, bound)
        best, tried = estimate(best_order), {best_order}
        pending = (
            list(itertools.permutations(indices))
            if len(indices) <= _MAX_PERMUTED
            else [indices, *_moves(best_order)]
        )
        while pending and not self._is_spent:
            if (order := pending.pop(0)) not in tried:
                tried.add(order)
                if (option := estimate(order)).cost < best.cost:
                    best = option
                    pending += _moves(order)
        return best

    def _first_order(self, indices: Indices, term: Term, bound: Indices) -> Indices:
        """Greedy: the index that jumps the fewest levels of operands, and then has the fewest trips."""
        reads, order = reads_of(term), bound

        def rank(index: str) -> tuple[int, float]:
            holders = [read for read in reads if index in read.free and read.sparse_indices]
            jumps = sum(
                not set(order).issuperset(read.by_level[: read.by_level.index(index)]) for read in holders
            )
            return jumps, self._costs.trips(term, index, order) / self._costs.extent(index)

        while rest := [index for index in indices if index not in order]:
            order += (min(rest, key=rank),)
        return order[len(bound) :]


def _moves(order: Indices) -> list[Indices]:
    """The orders in which one index has moved."""
    others = [(index, tuple(each for each in order if each != index)) for index in order]
    return [(*rest[:at], index, *rest[at:]) for index, rest in others for at in range(len(order))]
