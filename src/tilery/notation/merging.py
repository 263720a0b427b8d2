"""One loop that merges the fibers of the operands of a term.

A merge lattice has a point for each set of operands that may still hold entries, so it can be exponential.
It is written out only for two operands. Otherwise one loop stands for all of its points: each operand has
a flag that says whether it is present, and an absent one has no children.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilery.notation.code import FALSE, TRUE, Code, Scalar, all_of, any_of, maximum, minimum, select
from tilery.notation.costs import is_vector_index
from tilery.notation.levels import Cursor, Fiber
from tilery.notation.terms import Read, Term, fold_pattern, reads_of


class Range(NamedTuple):
    low: Scalar
    high: Scalar


@dataclass(frozen=True)
class Merge:
    """One loop over the `fibers` of the operands that are sparse in `index`."""

    code: Code
    index: str
    term: Term
    fibers: Mapping[Read, Fiber]
    range: Range
    presence: Callable[[Term], Scalar | None]  # of a read or a finished sum, outside the loop
    enter: Callable[..., None]

    def emit(self, *, is_innermost: bool, in_pairs: bool) -> Scalar | None:
        """Gives the condition that the body ran, where that is known without the loop."""
        if self._presence_with(set()) == TRUE or not self.fibers:
            self._over_all_coordinates()
            return None
        if len(self.fibers) == 1 and self._presence_with(set()) == FALSE:
            ((read, fiber),) = self.fibers.items()
            if in_pairs and not fiber.repeats and not read.tensor.format.block:
                for coordinate, child in fiber.in_pairs(self.code, self.index):
                    self.enter(coordinate, {read: child})
            else:
                with fiber.each(self.code, self.index) as (coordinate, child):
                    self.enter(coordinate, {read: child})
            return fiber.begin < fiber.end
        is_union = self._presence_with(set()) == FALSE and all(
            self._presence_with({read}) == TRUE for read in self.fibers
        )
        if is_union and is_innermost and len(self.fibers) == 2:
            self._two_way_union()
        else:
            self._leapfrog(is_union)
        return None

    def _presence_with(self, present: set[Read]) -> Scalar:
        def leaf(node: Term) -> Scalar | None:
            if isinstance(node, Read) and node in self.fibers:
                return TRUE if node in present else FALSE
            return self.presence(node)

        return fold_pattern(self.term, leaf, all_of, any_of)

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
        is_dense = is_vector_index(self.index, self.term)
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
        """Leap to the least possible coordinate: the minimum over a sum, the maximum over a product."""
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
                present = self.presence(node)
                return None if present is None else select(present, least, high)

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
