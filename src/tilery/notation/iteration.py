"""Loops that visit the entries of a term, and the term's value at each.

A merge lattice has a point for each set of operands that may still hold entries, so it can be exponential.
It is written out only for two operands. Otherwise one loop stands for all of its points: each operand has
a flag that says whether it is present, and an absent one has no children.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilery.notation import numbers
from tilery.notation.code import FALSE, TRUE, ZERO, Code, Scalar, all_of, any_of, maximum, minimum, select
from tilery.notation.costs import trailing_dense
from tilery.notation.levels import Cursor, Fiber, Storage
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
    reads_of,
    walk,
)


class Range(NamedTuple):
    low: Scalar
    high: Scalar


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
        """Whether `term` may have entries here. It is exact once all indices are bound and all sums have run."""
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
        total = tuple(code.variable(f"sum_{term.index}", zero) for zero in numbers.constant(0, term.dtype))
        found = code.variable(f"found_{term.index}", FALSE)
        always = self.presence(term.body, point) == TRUE

        def visit(inner: Point) -> None:
            nonlocal always
            always &= self.presence(term.body, inner) == TRUE
            with self.where_present(term.body, inner) as here:
                always &= len(here.totals) == len(point.totals)
                for place, part in zip(total, self.value(term.body, here, is_present=True), strict=True):
                    code.add_to(place, part)
                code.set(found, TRUE)

        runs = self.iterate(term.index, term.body, point, visit)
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
        self, index: str, term: Term, point: Point, visit: Visit, within: Range | None = None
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

            return _Merge(
                self, code, index, term, outer, fibers, within or Range(ZERO, self._sizes[index]), enter
            ).emit()


def _pending_reads(term: Term, point: Point) -> dict[Read, None]:
    if isinstance(term, Read):
        return {term: None}
    parts = () if isinstance(term, Loop) and term in point.totals else parts_of(term)
    return {read: None for part in parts for read in _pending_reads(part, point)}


@dataclass(frozen=True)
class _Merge:
    """One loop over the `fibers` of the operands that are sparse in `index`."""

    walker: Walker
    code: Code
    index: str
    term: Term
    point: Point
    fibers: Mapping[Read, Fiber]
    range: Range
    enter: Callable[..., None]

    def emit(self) -> Scalar | None:
        if self._presence_with(set()) == TRUE or not self.fibers:
            self._over_all_coordinates()
            return None
        if len(self.fibers) == 1 and self._presence_with(set()) == FALSE:
            ((read, fiber),) = self.fibers.items()
            with fiber.each(self.code, self.index) as (coordinate, child):
                self.enter(coordinate, {read: child})
            return fiber.begin < fiber.end
        is_union = self._presence_with(set()) == FALSE and all(
            self._presence_with({read}) == TRUE for read in self.fibers
        )
        is_innermost = not any(
            isinstance(node, Loop) for node in walk(self.term)
        ) and self.term.free.issubset({*self.point.coordinates, self.index})
        if is_union and is_innermost and len(self.fibers) == 2:
            self._two_way_union()
        else:
            self._leapfrog(is_union)
        return None

    def _presence_with(self, present: set[Read]) -> Scalar:
        children = {
            read: replace(fiber.parent, present=TRUE if read in present else FALSE)
            for read, fiber in self.fibers.items()
        }
        return self.walker.presence(
            self.term, replace(self.point, cursors={**self.point.cursors, **children})
        )

    def _places(self) -> dict[Read, Scalar]:
        return {
            read: self.code.variable(f"{fiber.name}_at", fiber.begin) for read, fiber in self.fibers.items()
        }

    def _take(self, places: Mapping[Read, Scalar], coordinate: Scalar) -> dict[Read, Cursor]:
        return {
            read: fiber.take(self.code, places[read], coordinate, fiber.holds(places[read], coordinate))
            for read, fiber in self.fibers.items()
        }

    def _over_all_coordinates(self) -> None:
        places = self._places()
        is_dense = all(
            self.index in trailing_dense(read) for read in reads_of(self.term) if self.index in read.free
        )
        with self.code.loop(self.index, *self.range, vectorized=is_dense) as coordinate:
            self.enter(coordinate, self._take(places, coordinate))

    def _two_way_union(self) -> None:
        """The lattice of a sum: a loop while both have entries, and then one for the rest of each."""
        code, places = self.code, self._places()

        def step(coordinate: Scalar, *present: Read) -> None:
            children = {
                read: fiber.take(code, places[read], coordinate, TRUE)
                if read in present
                else replace(fiber.parent, level=len(read.by_level), stop=None, present=FALSE)
                for read, fiber in self.fibers.items()
            }
            self.enter(coordinate, children)

        a, b = self.fibers
        remains = {read: places[read] < fiber.end for read, fiber in self.fibers.items()}
        with code.while_(all_of(remains.values())):
            left, right = (
                code.let(f"{self.index}{fiber.name}", fiber.coordinate(places[read]))
                for read, fiber in self.fibers.items()
            )
            with code.when(left.equals(right)):
                step(left, a, b)
            with code.otherwise():
                with code.when(left < right):
                    step(left, a)
                with code.otherwise():
                    step(right, b)
        for read, fiber in self.fibers.items():
            with code.while_(remains[read]):
                step(code.let(self.index, fiber.coordinate(places[read])), read)

    def _leapfrog(self, is_union: bool) -> None:
        """Go to the least coordinate that the pattern allows: the minimum over a sum, the maximum over a product."""
        code, places, (low, high) = self.code, self._places(), self.range
        least = code.variable(f"least_{self.index}", low)
        with code.while_(TRUE):
            heads = {
                read: code.let(
                    f"{self.index}{fiber.name}",
                    select(places[read] < fiber.end, fiber.coordinate(places[read]), high),
                )
                for read, fiber in self.fibers.items()
            }

            def candidate(node: Term) -> Scalar | None:
                if isinstance(node, Read) and node in heads:
                    return heads[node]
                is_leaf = isinstance(node, Read) or node in self.point.totals
                return select(self.walker.presence(node, self.point), least, high) if is_leaf else None

            def latest(parts: list[Scalar]) -> Scalar:
                return maximum(*[part for part in parts if part != least] or [least])

            found = fold_pattern(self.term, candidate, latest, lambda parts: minimum(*parts))
            coordinate = code.let(self.index, minimum(*heads.values()) if is_union else found)
            code.break_if(coordinate >= high)
            code.set(least, coordinate + 1)
            if is_union:
                children = {
                    read: fiber.take(code, places[read], coordinate, heads[read].equals(coordinate))
                    for read, fiber in self.fibers.items()
                }
            else:
                for read, fiber in self.fibers.items():
                    fiber.seek(code, places[read], coordinate)
                children = self._take(places, coordinate)
            is_masked = any(read.tensor.is_masked for read in reads_of(self.term))
            self.enter(coordinate, children, is_present=is_union and not is_masked)
