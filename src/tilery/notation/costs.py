"""How often loops run, on nominal sizes that are far enough apart for asymptotic order to decide."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from tilery.notation.terms import Indices, Read, Sum, Term, fold_pattern, is_full, reads_of

_LONG = 1e5  # an index along which some operand is sparse
_SHORT = 100.0  # any other
_ENTRIES_PER_FIBER = 32.0


class Path(NamedTuple):
    """The loops around a term, outermost first, and how often the body at each depth runs.

    `counts` assumes that the sums inside are computed beforehand, and `worst` that none is.
    """

    order: Indices = ()
    counts: tuple[float, ...] = (1.0,)
    worst: tuple[float, ...] = (1.0,)

    def up_to(self, indices: Collection[str]) -> Path:
        """The outer loops that it takes to bind `indices`."""
        depth = max(map(self.order.index, indices), default=-1) + 1
        return Path(self.order[:depth], self.counts[: depth + 1], self.worst[: depth + 1])


def trailing_dense(read: Read) -> Indices:
    """The indices of the dense levels that no sparse level follows."""
    return read.by_level[len(read.tensor.format.levels.rstrip("d")) :]


def is_vector_index(index: str, term: Term) -> bool:
    """Whether a loop over `index` leaves the pattern of `term` the same in each trip."""
    return all(index in trailing_dense(read) for read in reads_of(term) if index in read.free)


def leading_dense(read: Read) -> Indices:
    levels = read.tensor.format.levels
    return read.by_level[: len(levels) - len(levels.lstrip("d"))]


def follows(read: Read, order: Sequence[str]) -> bool:
    """Whether loops in `order` reach each sparse level after those above it."""
    deepest = -1
    for level, (index, kind) in enumerate(zip(read.by_level, read.tensor.format.levels, strict=True)):
        depth = order.index(index)
        if kind != "d" and depth < deepest and index not in read.by_level[:level]:
            return False
        deepest = max(deepest, depth)
    return True


class Costs:
    def __init__(self, operands: Iterable[Read]) -> None:
        self.long = {
            index
            for read in operands
            for index in read.by_level[: len(read.by_level) - len(trailing_dense(read))]
        }

    def extent(self, index: str) -> float:
        return _LONG if index in self.long else _SHORT

    def volume(self, indices: Iterable[str]) -> float:
        return math.prod(map(self.extent, indices))

    def trips(self, term: Term, index: str, bound: Indices, *, expands_sums: bool = True) -> float:
        """Of a loop over `index` that visits the entries of `term`."""
        extent = self.extent(index)

        def leaf(node: Term) -> float | None:
            if index not in node.free:
                return extent
            if isinstance(node, Sum) and not expands_sums and index in self.long and not is_full(node):
                return extent if node.free.isdisjoint(bound) else _ENTRIES_PER_FIBER
            if not isinstance(node, Read):
                return None
            if index not in node.sparse_indices:
                is_transposed = not set(bound).issuperset(node.by_level[: node.by_level.index(index)])
                is_thinned = not node.sparse_indices.isdisjoint(bound)
                is_leading = index in leading_dense(node)
                return _ENTRIES_PER_FIBER if is_thinned and (is_transposed or is_leading) else extent
            return 0.9 * extent if node.free.isdisjoint(bound) else _ENTRIES_PER_FIBER

        def fewest(parts: list[float]) -> float:
            return min(parts, default=extent)

        most: Callable[[list[float]], float] = max
        return fold_pattern(term, leaf, fewest, most)

    def deeper(self, path: Path, term: Term, index: str) -> Path:
        count = path.counts[-1] * self.trips(term, index, path.order, expands_sums=False)
        worst = path.worst[-1] * self.trips(term, index, path.order)
        return Path((*path.order, index), (*path.counts, count), (*path.worst, worst))
