"""Cuts a stage's first loop into chunks of equal work, by the data alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from tilery.dtypes import float64, int64
from tilery.notation.code import ONE, ZERO, Code, Scalar, bit_length, call, maximum, minimum, scalar
from tilery.notation.costs import is_vector_index
from tilery.notation.levels import Storage
from tilery.notation.merging import Range
from tilery.notation.terms import Indices, Loop, Read, Tensor, Term, fold_pattern, parts_of

# In trips of a scalar loop: a few microseconds, which is what handing work to another thread takes.
TRIPS_PER_CHUNK = 4000
MAX_CHUNKS = 256
_LANES = 6  # how much faster a dense loop is


def estimate_work(
    code: Code, loops: Indices, body: Term, storages: Mapping[Tensor, Storage], sizes: Mapping[str, Scalar]
) -> Scalar:
    """The trips of all loops, as a float, if every fiber had the mean length of its level."""

    def trips(index: str, term: Term) -> Scalar:
        extent = sizes[index].to(float64)
        if is_vector_index(index, term):
            return extent if index == loops[0] and len(loops) > 1 else extent / _LANES + 1

        def leaf(node: Term) -> Scalar | None:
            if not isinstance(node, Read) or index not in node.sparse_indices:
                return None
            storage, level = storages[node.tensor], node.by_level.index(index)
            return storage.positions(level).to(float64) / maximum(storage.positions(level - 1), 1).to(float64)

        def join(parts: list[Scalar]) -> Scalar:
            return extent if extent in parts else reduce(Scalar.__add__, parts)

        return fold_pattern(
            term, leaf, lambda parts: minimum(*[each for each in parts if each != extent] or [extent]), join
        )

    counts: list[Scalar] = []

    def enter(index: str, term: Term, around: dict[str, Scalar], needed: frozenset[str]) -> dict[str, Scalar]:
        outer = [count for each, count in around.items() if each in needed][-1:]
        counts.append(code.let(f"{index}_trips", reduce(Scalar.__mul__, outer, trips(index, term))))
        return {**around, index: counts[-1]}

    def add_sums(term: Term, around: dict[str, Scalar]) -> None:
        if isinstance(term, Loop):
            around = enter(term.index, term.body, around, term.free)
        for part in parts_of(term):
            add_sums(part, around)

    path: dict[str, Scalar] = {}
    for index in loops:
        path = enter(index, body, path, frozenset(loops))
    add_sums(body, path)
    return code.let("work", reduce(Scalar.__add__, counts))


def count_chunks(code: Code, work: Scalar, *limits: Scalar) -> Scalar:
    """A power of two, which most thread counts divide. More work gives both more chunks and larger ones."""
    most = code.let("most_chunks", work / TRIPS_PER_CHUNK)
    wanted = minimum(most, call("sqrt", most * 3), MAX_CHUNKS, *(limit.to(float64) for limit in limits))
    return code.let("chunks", 1 << (bit_length(maximum(wanted, 1).to(int64)) - 1))


def share(total: Scalar, chunk: Scalar, chunks: Scalar) -> Scalar:
    """Where a chunk of `total` equal things starts."""
    return total // chunks * chunk + minimum(chunk, total % chunks)


def chunk_range(code: Code, drivers: Sequence[Storage], size: Scalar, chunk: Scalar, chunks: Scalar) -> Range:
    """The coordinates of one chunk, which holds an equal share of the `drivers`' entries and rows."""
    if chunks == ONE:
        return Range(ZERO, size)
    if not drivers:
        return Range(
            *(code.let(name, share(size, chunk + side, chunks)) for side, name in enumerate(("low", "high")))
        )
    total = code.let("weight", sum((each.positions(0) + each.values.array.length for each in drivers), ZERO))
    low, high = code.variable("low", 0), code.variable("high", size)
    with code.loop("cut", maximum(chunk, 1), minimum(chunk + 2, chunks)) as cut:
        goal = code.let("goal", share(total, cut, chunks))
        left, right = code.variable("left", low), code.variable("right", size)
        with code.while_(left < right):
            middle = code.let("middle", left + ((right - left) >> 1))
            starts = [each.starts(code, middle) for each in drivers]
            with code.when(sum((each[0] + each[-1] for each in starts), scalar(0)) < goal):
                code.set(left, middle + 1)
            with code.otherwise():
                code.set(right, middle)
        with code.when(cut.equals(chunk)):
            code.set(low, left)
        with code.otherwise():
            code.set(high, left)
    return Range(code.let("first", low), code.let("stop", high))
