"""Lists a stage's entries in any order and sorts them, in time and memory that follow their number.

This is a stable radix sort from the last key to the first. Its digits grow with the number of entries, so
that it is one counting sort where an extent is small beside them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilery.dtypes import int64
from tilery.formats import Format
from tilery.notation import numbers
from tilery.notation.assembly import scan_counts
from tilery.notation.chunks import count_chunks, share
from tilery.notation.code import ONE, ZERO, Array, Code, Scalar, bit_length, maximum, minimum, scalar, select
from tilery.notation.levels import Storage, Values, values_shape
from tilery.notation.merging import Range
from tilery.notation.nests import Context, Coordinates, Sink, launch_nest
from tilery.notation.numbers import Number
from tilery.notation.planner import Method, Stage
from tilery.notation.terms import Indices, Read, Tensor

_MIN_DIGIT_BITS, _MAX_DIGIT_BITS = 3, 12
_ENTRIES_PER_CHUNK = 32768
_MAX_CHUNKS = 64

Keys = Callable[[Coordinates], Sequence[Scalar]]
Start = Callable[[Scalar, Range], Scalar]  # of a chunk's entries in the list


def sort_entries(context: Context, stage: Stage) -> Stage:
    """Make a sorted list of the entries of `stage`, and give the stage that packs it into the target."""
    code, dtype = context.code, stage.target.dtype
    target, keys_of = _unblocked(context, stage.target)
    name, rank = f"{target.tensor.name}_list", len(target.indices)
    sizes = tuple(context.sizes[index] for index in target.by_level)

    chunks = count_chunks(code, context.work_of(stage), context.sizes[stage.loops[0]])
    count, start_of = _count_entries(context, stage, chunks, name)

    # Each pass moves the entries to the other side, and the last leaves them on side 0.
    keys = code.allocate(f"{name}_crd", (2, count, rank), context.index_dtype, holds_positions=True)
    values = Values(
        code.allocate(f"{name}_values", values_shape((2, count), dtype), numbers.part_type(dtype)), dtype
    )
    sort = _RadixSort(code, count, sizes[: _unsorted_keys(stage.loops, target.by_level)])
    side = code.let("side", sort.passes & 1)
    launch_nest(
        context,
        stage,
        chunks,
        _Lister(code, start_of, keys.within(side), values.within(side), keys_of),
    )
    sort.run(keys, values, rank)

    listed = Tensor(name, Format.parse("coo", rank), dtype)
    crd = {level: keys.within(0, last=(level,)) for level in range(rank)}
    has_duplicates = len(stage.loops) > len(stage.target.indices)
    context.storages[listed] = Storage(
        name, listed.format, sizes, values.within(0), {}, crd, None, has_duplicates
    )
    return Stage(target, target.by_level, Read(listed, target.by_level), Method.DIRECT)


def _count_entries(context: Context, stage: Stage, chunks: Scalar, name: str) -> tuple[Scalar, Start]:
    code, body = context.code, stage.body
    if isinstance(body, Read) and body.by_level == stage.loops and body.sparse_indices:
        source = context.storages[body.tensor]
        if source.format.block is None:  # A transpose lists each entry at its own position.
            return source.values.array.length, lambda _, within: source.starts(code, within.low)[-1]
    counts = code.allocate(f"{name}_offsets", (1, chunks + 1), int64)
    launch_nest(context, stage, chunks, _Counter(code, counts.within(0)))
    scan_counts(code, counts, 1, chunks)
    return code.let(f"{name}_count", counts[0, chunks]), lambda chunk, _: counts[0, chunk]


def _unblocked(context: Context, target: Read) -> tuple[Read, Keys]:
    """`target` as plain levels, and their coordinates. Blocks add two dense levels."""
    block = target.tensor.format.block
    if block is None:
        return target, lambda coordinates: [coordinates[index] for index in target.by_level]
    modes = list(zip(target.indices, block, strict=True))
    sizes = {f"{index} block": context.sizes[index] // extent for index, extent in modes}
    sizes |= {f"{index} in block": scalar(extent) for index, extent in modes}
    context.sizes.update(sizes)

    def keys_of(at: Coordinates) -> list[Scalar]:
        return [at[index] // extent for index, extent in modes] + [
            at[index] % extent for index, extent in modes
        ]

    return Read(replace(target.tensor, format=Format.parse("dsdd")), tuple(sizes)), keys_of


def _unsorted_keys(loops: Indices, wanted: Indices) -> int:
    """How many leading keys a stable sort needs, when entries come in the order of `loops`."""
    for count in range(len(wanted)):
        rest = tuple(index for index in loops if index not in wanted[:count])
        if rest[: len(wanted) - count] == wanted[count:]:
            return count
    return len(wanted)


class _Counter(Sink):
    def __init__(self, code: Code, counts: Array) -> None:
        self._code, self._counts = code, counts

    @contextmanager
    def chunk(self, chunk: Scalar, within: Range) -> Iterator[None]:
        self._count = self._code.variable("count", 0)
        yield
        self._code.set(self._counts[chunk + 1], self._count)

    def put(self, coordinates: Coordinates, value: Number) -> None:
        self._code.add_to(self._count, 1)


class _Lister(Sink):
    def __init__(self, code: Code, start_of: Start, keys: Array, values: Values, keys_of: Keys) -> None:
        self._code, self._start_of, self._keys, self._values, self._keys_of = (
            code,
            start_of,
            keys,
            values,
            keys_of,
        )

    @contextmanager
    def chunk(self, chunk: Scalar, within: Range) -> Iterator[None]:
        self._next = self._code.variable("next", self._start_of(chunk, within))
        yield

    def put(self, coordinates: Coordinates, value: Number) -> None:
        for level, key in enumerate(self._keys_of(coordinates)):
            self._code.set(self._keys[self._next, level], key)
        self._values.store(self._code, self._next, value)
        self._code.add_to(self._next, 1)


class _RadixSort:
    def __init__(self, code: Code, count: Scalar, sizes: Sequence[Scalar]) -> None:
        self._code, self._count = code, count
        self._chunks = code.let("sort_chunks", minimum(count // _ENTRIES_PER_CHUNK + 1, _MAX_CHUNKS))
        self._digit_bits = code.let(
            "digit_bits", minimum(maximum(bit_length(count) - 1, _MIN_DIGIT_BITS), _MAX_DIGIT_BITS)
        )
        # For each key, from the last: its level, its first pass and the bits that each of its passes takes.
        self._schedule: list[tuple[Scalar | int, ...]] = []
        self.passes = ZERO
        for level, size in reversed(list(enumerate(sizes))):
            bits = code.let("key_bits", bit_length(maximum(size - 1, 1)))
            passes = code.let("key_passes", (bits - 1) // self._digit_bits + 1)
            self._schedule.append((level, self.passes, (bits - 1) // passes + 1))
            self.passes = code.let("passes", self.passes + passes)

    def run(self, keys: Array, values: Values, rank: int) -> None:
        code, chunks = self._code, self._chunks
        if not self._schedule:
            return
        places = code.allocate("places", (chunks, 1 << self._digit_bits), int64)
        with code.loop("sort_pass", 0, self.passes) as number:
            level, first, width = (scalar(each) for each in self._schedule[0])
            for later in self._schedule[1:]:
                level, first, width = (
                    code.let("chosen", select(number >= later[1], new, old))
                    for new, old in zip(later, (level, first, width), strict=True)
                )
            level, width = code.let("key", level), code.let("width", width)
            shift, digits = code.let("shift", (number - first) * width), code.let("digits", 1 << width)
            source = code.let("source", (self.passes - number) & 1)

            @contextmanager
            def each_entry(chunk: Scalar) -> Iterator[tuple[Scalar, Scalar]]:
                with code.loop(
                    "entry", share(self._count, chunk, chunks), share(self._count, chunk + 1, chunks)
                ) as entry:
                    yield (
                        entry,
                        places[
                            chunk, code.let("digit", (keys[source, entry, level] >> shift) & (digits - 1))
                        ],
                    )

            with code.launch(chunks) as chunk:
                code.fill(places.within(chunk), 0, digits, 0)
                with each_entry(chunk) as (_, place):
                    code.add_to(place, 1)
            with code.launch(ONE):
                total = code.variable("total", 0)
                with code.loop("digit", 0, digits) as digit, code.loop("chunk", 0, chunks) as chunk:
                    count = code.let("count", places[chunk, digit])
                    code.set(places[chunk, digit], total)
                    code.add_to(total, count)
            with code.launch(chunks) as chunk, each_entry(chunk) as (entry, place):
                to = code.let("to", place)
                code.set(place, to + 1)
                for each in range(rank):
                    code.set(keys[1 - source, to, each], keys[source, entry, each])
                values.store(code, (1 - source, to), values[source, entry])
