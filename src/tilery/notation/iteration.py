"""Walks down the operands of a term: where it is present, its value there, and its sums."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from tilery.notation import numbers
from tilery.notation.code import FALSE, TRUE, ZERO, Code, Scalar, all_of, any_of, select
from tilery.notation.costs import is_vector_index
from tilery.notation.levels import Cursor, Storage
from tilery.notation.merging import Merge, Range
from tilery.notation.numbers import Number
from tilery.notation.terms import (
    Apply,
    Constant,
    Loop,
    Read,
    Tensor,
    Term,
    fold_pattern,
    is_full,
    parts_of,
    walk,
)


class _Total(NamedTuple):
    present: Scalar
    value: Number


@dataclass(frozen=True)
class Point:
    """What is known inside some loops."""

    coordinates: Mapping[str, Scalar] = field(default_factory=dict)
    cursors: Mapping[Read, Cursor] = field(default_factory=dict)
    totals: Mapping[Term, _Total] = field(default_factory=dict)  # of the sums that have run
    assured: frozenset[Term] = frozenset()  # terms that are known to be present, as far as the rest shows


Visit = Callable[[Point], None]


class Walker:
    def __init__(self, code: Code, storages: Mapping[Tensor, Storage], sizes: Mapping[str, Scalar]) -> None:
        self._code = code
        self._storages = storages
        self._sizes = sizes

    # Presence

    def _cursor(self, read: Read, point: Point) -> Cursor:
        return point.cursors.get(read) or Cursor(self._storages[read.tensor])

    def _own_presence(self, term: Term, point: Point) -> Scalar | None:
        if term in point.assured:
            return TRUE
        if isinstance(term, Loop) and term in point.totals:
            return point.totals[term].present
        if not isinstance(term, Read):
            return None
        mask = self._storages[term.tensor].mask
        if mask is not None and term.free.issubset(point.coordinates):
            return mask[tuple(point.coordinates[index] for index in term.by_level)].differs(0)
        return self._cursor(term, point).present

    def presence(self, term: Term, point: Point) -> Scalar:
        """Whether `term` may have entries here. Exact once all indices are bound and sums have run."""
        return fold_pattern(term, lambda node: self._own_presence(node, point), all_of, any_of)

    @contextmanager
    def where_present(self, term: Term, point: Point) -> Iterator[Point]:
        """Skip an absent `term`, and run the sums in it that can run."""
        with ExitStack() as guards:
            guards.enter_context(self._code.when(self.presence(term, point)))
            point = self._assuming(term, point)
            if (summed := self.run_sums(term, point)) is not point:
                guards.enter_context(self._code.when(self.presence(term, summed)))
                point = self._assuming(term, summed)
            yield point

    @staticmethod
    def _assuming(term: Term, point: Point) -> Point:
        def leaf(node: Term) -> frozenset[Term] | None:
            is_join = isinstance(node, Apply) and node.op in ("add", "sub")
            return frozenset({node}) if is_join or isinstance(node, Read) or node in point.totals else None

        def union(parts: list[frozenset[Term]]) -> frozenset[Term]:
            return frozenset().union(*parts)

        needed = fold_pattern(term, leaf, union, union)
        cursors = {
            read: replace(at, present=TRUE) if read in needed else at for read, at in point.cursors.items()
        }
        totals = {
            loop: total._replace(present=TRUE) if loop in needed else total
            for loop, total in point.totals.items()
        }
        return Point(point.coordinates, cursors, totals, point.assured | needed)

    # Values

    def run_sums(self, term: Term, point: Point) -> Point:
        """Run each sum in `term` whose indices are bound."""
        if not isinstance(term, Loop) or not term.free.issubset(point.coordinates):
            for part in parts_of(term):
                point = self.run_sums(part, point)
            return point
        if term in point.totals:
            return point
        total = self._sum(term, point)
        return replace(point, totals={**point.totals, term: total}, assured=frozenset())

    def _sum(self, term: Loop, point: Point) -> _Total:
        code = self._code
        # Two sums halve the chain of additions, which is what bounds a scalar loop over a long row.
        is_scalar = not any(is_vector_index(index, term) for index in term.free)
        in_pairs = is_scalar and term.dtype.kind == "f" and not _has_sums(term.body) and not is_full(term)
        zero = numbers.constant(0, term.dtype)
        totals = [
            tuple(code.variable(f"sum_{term.index}", part) for part in zero) for _ in range(1 + in_pairs)
        ]
        turns = itertools.cycle(totals)
        found = code.variable(f"found_{term.index}", FALSE)
        always = self.presence(term.body, point) == TRUE

        def visit(inner: Point) -> None:
            nonlocal always
            always &= self.presence(term.body, inner) == TRUE
            with self.where_present(term.body, inner) as here:
                always &= len(here.totals) == len(point.totals)
                for place, part in zip(
                    next(turns), self.value(term.body, here, is_present=True), strict=True
                ):
                    code.add_to(place, part)
                code.set(found, TRUE)

        runs = self.iterate(term.index, term.body, point, visit, in_pairs=in_pairs)
        total = tuple(reduce(Scalar.__add__, parts) for parts in zip(*totals, strict=True))
        # A flag that no loop carries costs nothing in a vector loop around this one.
        return _Total(TRUE if is_full(term) else runs if always and runs is not None else found, total)

    def value(self, term: Term, point: Point, *, is_present: bool = False) -> Number:
        """Of a term whose sums have run. It is 0 where the term is absent."""
        match term:
            case Constant(value, dtype):
                return numbers.constant(value, dtype)
            case Read(tensor) if tensor.format.is_dense:
                return self._storages[tensor].values[
                    tuple(point.coordinates[index] for index in term.by_level)
                ]
            case Read():
                return point.cursors[term].value(self._code)
            case Apply(op, args, dtype):
                is_needed = is_present and op in ("mul", "neg", "group")
                values = [self.value(arg, point, is_present=is_needed) for arg in args]
                result = numbers.apply(self._code, op, values, dtype)
                if is_present or op not in ("mul", "div"):
                    return result
                present = self._code.let("present", self.presence(term, point))
                return tuple(select(present, part, 0) for part in result)
        return point.totals[term].value

    # Loops

    def iterate(
        self,
        index: str,
        term: Term,
        point: Point,
        visit: Visit,
        within: Range | None = None,
        *,
        in_pairs: bool = False,
    ) -> Scalar | None:
        """Visit in ascending order the coordinates at which `term` may have entries.

        Gives the condition that any was visited, where that is known without the loop.
        """
        code = self._code
        with self.where_present(term, point) as outer:
            outer = replace(outer, assured=frozenset())
            reads = [read for read in _pending_reads(term, outer) if not read.tensor.format.is_dense]
            fibers = {
                read: cursor.fiber(code)
                for read in reads
                if (cursor := self._cursor(read, outer)).level in cursor.storage.crd
                and read.by_level[cursor.level] == index
            }
            if within is not None:
                fibers = {read: fiber.between(code, *within) for read, fiber in fibers.items()}

            def enter(
                coordinate: Scalar, children: Mapping[Read, Cursor], *, is_present: bool = False
            ) -> None:
                coordinates = {**outer.coordinates, index: coordinate}
                cursors = dict(outer.cursors)
                for read in reads:
                    cursor = children.get(read) or self._cursor(read, outer)
                    while cursor.level < len(read.by_level) and read.by_level[cursor.level] in coordinates:
                        cursor, is_present = (
                            cursor.locate(code, coordinates[read.by_level[cursor.level]]),
                            False,
                        )
                    cursors[read] = cursor
                visit(Point(coordinates, cursors, outer.totals, frozenset({term} if is_present else ())))

            def leaf_presence(node: Term) -> Scalar | None:
                return self.presence(node, outer) if isinstance(node, Read) or node in outer.totals else None

            bounds = within or Range(ZERO, self._sizes[index])
            is_innermost = term.free.issubset({*outer.coordinates, index}) and not _has_sums(term)
            merge = Merge(code, index, term, fibers, bounds, leaf_presence, enter)
            return merge.emit(is_innermost=is_innermost, in_pairs=in_pairs)


def _has_sums(term: Term) -> bool:
    return any(isinstance(node, Loop) for node in walk(term))


def _pending_reads(term: Term, point: Point) -> dict[Read, None]:
    if isinstance(term, Read):
        return {term: None}
    parts = () if isinstance(term, Loop) and term in point.totals else parts_of(term)
    return {read: None for part in parts for read in _pending_reads(part, point)}
