"""Gathers the scattered entries of one row at a time, and hands them on in order (Gustavson's method).

A coordinate is its own slot, unless the row is far longer than the operands have entries. Slots are then
found by hashing, so that memory follows the entries.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tilery.dtypes import int64
from tilery.notation import numbers
from tilery.notation.assembly import OTHER_PATTERN, Appender
from tilery.notation.code import (
    FALSE,
    TRUE,
    ZERO,
    Array,
    Code,
    Scalar,
    bit_length,
    call,
    maximum,
    minimum,
    select,
)
from tilery.notation.levels import Values, values_shape
from tilery.notation.merging import Range
from tilery.notation.nests import Context, Coordinates, Sink
from tilery.notation.numbers import Number
from tilery.notation.planner import Stage
from tilery.notation.terms import Read, Term, fold_pattern, reads_of

_FIBONACCI = 0x1E3779B97F4A7C15
_RANKED = 96  # rows up to this long are sorted by counting smaller coordinates, with no branch
_GROUP = 16  # coordinates that one step of that compares


@dataclass(frozen=True)
class Capacity:
    slots: Scalar
    is_hashed: Scalar
    longest_row: Scalar


def plan_capacity(context: Context, stage: Stage) -> Capacity:
    code, index = context.code, stage.loops[-1]
    size = context.sizes[index]

    def leaf(node: Term) -> bool | None:
        return index not in node.sparse_indices if isinstance(node, Read) else None

    if fold_pattern(stage.body, leaf, all, any):
        return Capacity(size, FALSE, size)
    holders = dict.fromkeys(read for read in reads_of(stage.body) if index in read.sparse_indices)
    entries = code.let(
        "entries", sum((context.storages[read.tensor].values.array.length for read in holders), ZERO)
    )
    is_hashed = code.let("is_hashed", size > entries * 8 + 1024)
    slots = code.let("slots", select(is_hashed, 2 << bit_length(entries), size))
    return Capacity(slots, is_hashed, code.let("longest_row", minimum(size, entries)))


class Workspace(Sink):
    def __init__(self, context: Context, stage: Stage, capacity: Capacity, rows: Appender) -> None:
        self._context, self._code, self._capacity, self._rows = context, context.code, capacity, rows
        self._is_hashed = capacity.is_hashed
        self._dtype = stage.target.dtype
        *self._outer, self._index = stage.target.by_level

    def _indices(self, name: str, length: Scalar) -> Array:
        return self._code.allocate(name, (length,), self._context.index_dtype, holds_positions=True)

    @contextmanager
    def chunk(self, chunk: Scalar, within: Range) -> Iterator[None]:
        code, slots, size = self._code, self._capacity.slots, self._context.sizes[self._index]
        # A slot is in use if it has the row's stamp, so that nothing is cleared between rows.
        self._stamps, self._stamp = self._indices("stamps", slots), code.variable("stamp", 1)
        self._keys = self._indices("keys", select(self._capacity.is_hashed, slots, 0))
        self._found = self._indices("found", self._capacity.longest_row + _GROUP)
        self._sorted = self._indices("sorted", self._capacity.longest_row)
        array = code.allocate("sums", values_shape((slots,), self._dtype), numbers.part_type(self._dtype))
        self._sums = Values(array, self._dtype)
        self._bits = [
            code.allocate(name, ((slots >> shift) + 1,), int64)
            for name, shift in (("bits", 6), ("words", 12))
        ]
        for cleared in (self._stamps, *self._sums.parts, *self._bits):
            code.fill(cleared, 0, cleared.length, 0)
        with ExitStack() as stack:
            stack.enter_context(self._rows.chunk(chunk, within if self._outer else Range(ZERO, size)))
            if not self._outer:
                stack.enter_context(self._row({}))
            yield

    @contextmanager
    def enter(self, index: str, coordinates: Coordinates) -> Iterator[None]:
        with ExitStack() as stack:
            if index in self._outer:
                stack.enter_context(self._rows.enter(index, coordinates))
            if [index] == self._outer[-1:]:
                stack.enter_context(self._row(coordinates))
            yield

    def versions(self, depth: int) -> Iterator[None]:
        # Hashing would take the registers of the plain loop, even where it does not run.
        if depth != len(self._outer) or self._capacity.is_hashed == FALSE:
            yield
            return
        with self._code.when(self._capacity.is_hashed):
            self._is_hashed = TRUE
            yield
        with self._code.otherwise():
            self._is_hashed = FALSE
            yield
        self._is_hashed = self._capacity.is_hashed

    def put(self, coordinates: Coordinates, value: Number) -> None:
        code, coordinate = self._code, coordinates[self._index]
        slot = self._slot(coordinate)
        code.set(self._found[self._count], coordinate)
        code.add_to(self._count, self._stamps[slot].differs(self._stamp))
        code.set(self._stamps[slot], self._stamp)
        self._sums.store(code, slot, value, adds=True)

    def _slot(self, coordinate: Scalar) -> Scalar:
        code, capacity = self._code, self._capacity
        if self._is_hashed == FALSE:
            return coordinate
        slot = code.variable("slot", coordinate)
        with code.when(self._is_hashed):
            code.set(
                slot, ((coordinate * _FIBONACCI) >> (65 - bit_length(capacity.slots))) & (capacity.slots - 1)
            )
            with code.while_(self._stamps[slot].equals(self._stamp) & self._keys[slot].differs(coordinate)):
                code.set(slot, (slot + 1) & (capacity.slots - 1))
            code.set(self._keys[slot], coordinate)
        return slot

    @contextmanager
    def _row(self, outer: Coordinates) -> Iterator[None]:
        code = self._code
        self._count = code.variable("count", 0)
        yield
        count = code.let("length", self._count)
        with code.when(count > 0):
            self._hand_on(outer, count)
            code.add_to(self._stamp, 1)

    def _hand_on(self, outer: Coordinates, count: Scalar) -> None:
        code = self._code
        if self._rows.needs_order:
            self._sort(count)
        with code.loop("entry", 0, count) as entry:
            expected = self._rows.expected()
            coordinate = code.let(self._index, self._sorted[entry] if expected is None else expected)
            slot, coordinates = (
                self._slot(coordinate) if self._rows.takes_values else ZERO,
                {**outer, self._index: coordinate},
            )
            if expected is not None:
                code.require(self._stamps[slot].equals(self._stamp), OTHER_PATTERN)
            with self._rows.enter(self._index, coordinates):
                self._rows.put(coordinates, self._sums[slot])
            self._sums.store(code, slot, numbers.constant(0, self._dtype))

    # From `found` to `sorted`

    def _sort(self, count: Scalar) -> None:
        code, found = self._code, self._found
        with code.when(count <= _RANKED):
            self._sort_by_rank(count)
        with code.otherwise():
            low, high = code.variable("least", found[0]), code.variable("greatest", found[0])
            with code.loop("entry", 1, count) as entry:
                code.set(low, minimum(low, found[entry]))
                code.set(high, maximum(high, found[entry]))
            with code.when(~self._capacity.is_hashed & ((high - low) >> 12 <= count * 32)):
                self._sort_by_bits(count, low, high)
            with code.otherwise():
                _heap_sort(code, found, count, self._sorted)

    def _sort_by_rank(self, count: Scalar) -> None:
        code, narrow = self._code, Array(self._found.buffer)
        dtype = narrow.buffer.dtype
        with code.loop("pad", 0, _GROUP, vectorized=True) as pad:
            code.set(narrow[count + pad], dtype.max_value)
        with code.loop("group", 0, (count + (_GROUP - 1)) // _GROUP) as group:
            ranks = code.allocate("ranks", (_GROUP,), dtype)
            with code.loop("lane", 0, _GROUP, vectorized=True) as lane:
                own, rank = (
                    code.let("own", narrow[group * _GROUP + lane]),
                    code.variable("rank", ZERO.to(dtype)),
                )
                with code.loop("other", 0, count) as other:
                    code.add_to(rank, narrow[other] < own)
                code.set(ranks[lane], rank)
            with code.loop("lane", 0, minimum(count - group * _GROUP, _GROUP)) as lane:
                code.set(self._sorted[ranks[lane].to(int64)], narrow[group * _GROUP + lane])

    def _sort_by_bits(self, count: Scalar, low: Scalar, high: Scalar) -> None:
        """Set a bit for each coordinate, and one for each word that has any; then read and clear them."""
        code, (bits, words) = self._code, self._bits
        with code.loop("entry", 0, count) as entry:
            coordinate = code.let(self._index, self._found[entry])
            code.set(bits[coordinate >> 6], bits[coordinate >> 6] | (1 << (coordinate & 63)))
            code.set(words[coordinate >> 12], words[coordinate >> 12] | (1 << ((coordinate >> 6) & 63)))
        done = code.variable("done", 0)
        with (
            code.loop("top", low >> 12, (high >> 12) + 1) as top,
            _each_bit(code, words, top, "word") as word,
            _each_bit(code, bits, word, self._index) as coordinate,
        ):
            code.set(self._sorted[done], coordinate)
            code.add_to(done, 1)


@contextmanager
def _each_bit(code: Code, bits: Array, word: Scalar, name: str) -> Iterator[Scalar]:
    rest = code.variable("rest", bits[word])
    code.set(bits[word], 0)
    with code.while_(rest.differs(0)):
        yield code.let(name, word * 64 + 63 - call("clz", rest & -rest))
        code.set(rest, rest & (rest - 1))


def _heap_sort(code: Code, heap: Array, count: Scalar, out: Array) -> None:
    # The first `count // 2` steps build the heap, and each later one takes its top.
    with code.loop("step", 0, count // 2 + count) as step:
        end = code.let("end", minimum(count, count // 2 + count - 1 - step))
        hole = code.variable("hole", maximum(count // 2 - 1 - step, 0))
        moving = code.let("moving", heap[select(end < count, end, hole)])
        with code.when(end < count):
            code.set(out[end], heap[0])
        with code.while_(hole * 2 + 1 < end):
            left = code.let("left", hole * 2 + 1)
            child = code.let("child", left + (heap[minimum(left + 1, end - 1)] > heap[left]).to(int64))
            code.break_if(heap[child] < moving)
            code.set(heap[hole], heap[child])
            code.set(hole, child)
        code.set(heap[hole], moving)
