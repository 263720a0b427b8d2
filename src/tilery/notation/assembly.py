"""Builds a sparse tensor of any format from entries that come in order: count, scan, allocate, fill.

A position of a sparse level is tentative while its children are visited, and is kept if any of them was.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tilery.dtypes import float64, int32, int64
from tilery.formats import Format
from tilery.notation import numbers
from tilery.notation.code import FALSE, ONE, TRUE, ZERO, Array, Code, Scalar, ScalarLike, select
from tilery.notation.levels import Storage, Values, values_shape
from tilery.notation.merging import Range
from tilery.notation.nests import Context, Coordinates, Sink
from tilery.notation.numbers import Number
from tilery.notation.terms import Read

TOO_MANY_ENTRIES = "the result has too many entries for 32-bit indices"
OTHER_PATTERN = "the result has another pattern than `out`"
_MAX_POSITIONS = 2.0**58


def groups_of(format: Format) -> dict[int, int]:
    """The first level of each compressed level with its singletons, by the last."""
    firsts = [level for level in range(format.rank) if format.has_pos(level)]
    lasts = [level for level in range(format.rank) if format.has_crd(level) and not format.repeats(level)]
    return dict(zip(lasts, firsts, strict=True))


def scan_counts(code: Code, counts: Array, rows: int, chunks: Scalar) -> None:
    """Turn the count at `[row, chunk + 1]` into where that chunk ends."""
    with code.launch(ONE), code.loop("row", 0, rows) as row:
        code.set(counts[row, 0], 0)
        with code.loop("chunk", 0, chunks) as chunk:
            code.add_to(counts[row, chunk + 1], counts[row, chunk])


def assemble(
    context: Context, target: Read, chunks: Scalar, run: Callable[[Appender], None], *, is_output: bool
) -> Storage:
    """`run` launches the loops that make the entries."""
    code, tensor, name = context.code, target.tensor, target.tensor.name
    groups, sizes = groups_of(tensor.format), tuple(context.sizes[index] for index in target.by_level)
    counts = code.allocate(f"{name}_offsets", (len(groups), chunks + 1), int64)
    offsets = {last: counts.within(row) for row, last in enumerate(groups)}
    run(_Counter(code, target, sizes, offsets))
    scan_counts(code, counts, len(groups), chunks)

    def indices(kind: str, level: int, length: Scalar) -> Array:
        return code.allocate(
            f"{name}{level}_{kind}", (length,), context.index_dtype, holds_positions=True, is_output=is_output
        )

    totals = {
        first: code.let(f"{name}{first}_count", offsets[last][chunks]) for last, first in groups.items()
    }
    for total in totals.values() if context.index_dtype == int32 else ():
        code.require(total <= int32.max_value, TOO_MANY_ENTRIES)
    pos, crd, positions = {}, {}, ONE
    for level, size in enumerate(sizes):
        if level in totals:
            pos[level], positions = indices("pos", level, positions + 1), totals[level]
        if tensor.format.has_crd(level):
            crd[level] = indices("crd", level, positions)
        else:
            code.require(
                positions.to(float64) * size.to(float64) < _MAX_POSITIONS,
                f"the dense levels of {name} are too large",
            )
            positions *= size
    shape = values_shape((positions,), tensor.dtype)
    values = code.allocate(f"{name}_values", shape, numbers.part_type(tensor.dtype), is_output=is_output)
    storage = Storage(name, tensor.format, sizes, Values(values, tensor.dtype), pos, crd)
    run(_Filler(code, target, storage, chunks, offsets))
    return storage


class Appender(Sink):
    """Keeps the next free position of each group. Subclasses say what is written there."""

    needs_order = takes_values = False

    def __init__(self, code: Code, target: Read, sizes: tuple[Scalar, ...]) -> None:
        self._code, self._target, self._sizes = code, target, sizes
        self._groups = groups_of(target.tensor.format)
        self._next: dict[int, Scalar] = {}
        self._position = ZERO
        self._touched: Scalar | None = None  # whether the dense levels at the end got any entry

    def _start(self, starts: Mapping[int, Scalar]) -> None:
        name = self._target.tensor.name
        self._next = {last: self._code.variable(f"{name}{last}_next", starts[last]) for last in self._groups}

    @contextmanager
    def enter(self, index: str, coordinates: Coordinates) -> Iterator[None]:
        code, level, parent = self._code, self._target.by_level.index(index), self._position
        below = next((last for last in self._groups if last > level), None)
        if level in self._groups:
            self._position = code.let(f"p{self._target.tensor.name}{level}", self._next[level])
        elif self._target.tensor.format.levels[level] == "d":
            self._position = parent * self._sizes[level] + coordinates[index]
        if below is None:
            keeps = level in self._groups and level < len(self._sizes) - 1
            touched = self._touched = code.variable("touched", FALSE) if keeps else self._touched
            yield
            if keeps and touched is not None:
                with code.when(touched):
                    self._keep(level, coordinates)
        else:
            start = code.let("start", self._next[below])
            yield
            with code.when(self._next[below] > start):
                if self._groups[below] == level + 1:
                    self._close_parent(below, self._position, start)
                if level in self._groups:
                    self._keep(level, coordinates)
        self._position = parent

    def put(self, coordinates: Coordinates, value: Number) -> None:
        self._write_value(self._position, value)
        if self._touched is None:
            self._keep(len(self._sizes) - 1, coordinates)
        else:
            self._code.set(self._touched, TRUE)

    def expected(self) -> Scalar | None:
        """The last coordinate of the next entry, if it is known beforehand."""
        return None

    def _keep(self, last: int, coordinates: Coordinates) -> None:
        self._code.add_to(self._next[last], 1)

    def _close_parent(self, last: int, parent: Scalar, start: Scalar) -> None:
        """The children of `parent` began at `start`."""

    def _write_value(self, position: Scalar, value: Number) -> None:
        pass


class _Counter(Appender):
    def __init__(
        self, code: Code, target: Read, sizes: tuple[Scalar, ...], counts: Mapping[int, Array]
    ) -> None:
        super().__init__(code, target, sizes)
        self._counts = counts

    @contextmanager
    def chunk(self, chunk: Scalar, within: Range) -> Iterator[None]:
        self._start(dict.fromkeys(self._groups, ZERO))
        yield
        for last, count in self._next.items():
            self._code.set(self._counts[last][chunk + 1], count)


class _Filler(Appender):
    needs_order = takes_values = True

    def __init__(
        self, code: Code, target: Read, storage: Storage, chunks: Scalar, offsets: Mapping[int, Array]
    ) -> None:
        super().__init__(code, target, storage.sizes)
        self._storage, self._chunks, self._offsets = storage, chunks, offsets

    def _starts(self, chunk: Scalar, coordinate: Scalar) -> list[Scalar]:
        """Where a chunk starts in each level."""
        found: list[Scalar] = []
        for level, size in enumerate(self._sizes):
            if level in self._storage.crd:
                found.append(self._offsets[min(last for last in self._groups if last >= level)][chunk])
            else:
                found.append(found[-1] * size if found else coordinate)
        return found

    @contextmanager
    def chunk(self, chunk: Scalar, within: Range) -> Iterator[None]:
        code, storage = self._code, self._storage
        starts = [code.let("start", each) for each in self._starts(chunk, within.low)]
        stops = [code.let("stop", each) for each in self._starts(chunk + 1, within.high)]
        self._start(dict(enumerate(starts)))
        self._values_stop = stops[-1]
        # The first parent whose entry in `pos` is still to be written.
        self._open = {
            last: code.variable(f"{storage.name}{first}_open", starts[first - 1])
            for last, first in self._groups.items()
            if first
        }
        for part in storage.values.parts if storage.format.levels[-1] == "d" else ():
            code.fill(part, starts[-1], stops[-1], 0)
        yield
        is_last = (chunk + 1).equals(self._chunks)
        for last, first in self._groups.items():
            self._finish(self._next[last], stops[last])
            if first:
                self._close_parent(last, stops[first - 1] - select(is_last, 0, 1), self._next[last])
                continue
            with code.when(is_last):
                self._write(storage.pos[0], ZERO, 0)
                self._write(storage.pos[0], ONE, self._next[last])

    def _keep(self, last: int, coordinates: Coordinates) -> None:
        for level in range(self._groups[last], last + 1):
            self._write(self._storage.crd[level], self._next[last], coordinates[self._target.by_level[level]])
        super()._keep(last, coordinates)

    def _close_parent(self, last: int, parent: Scalar, start: Scalar) -> None:
        first_open = self._open[last]
        with self._code.while_(first_open <= parent):
            self._write(self._storage.pos[self._groups[last]], first_open, start)
            self._code.add_to(first_open, 1)

    def _write_value(self, position: Scalar, value: Number) -> None:
        self._storage.values.store(self._code, position, value)

    def _write(self, array: Array, at: Scalar, value: ScalarLike) -> None:
        self._code.set(array[at], value)

    def _finish(self, reached: Scalar, stop: Scalar) -> None:
        pass


class Refiller(_Filler):
    """Writes only values, and stops at the first index that differs from the one already there."""

    needs_order = False

    def __init__(self, code: Code, target: Read, storage: Storage, chunks: Scalar) -> None:
        super().__init__(code, target, storage, chunks, {})

    def _starts(self, chunk: Scalar, coordinate: Scalar) -> list[Scalar]:
        return self._storage.starts(self._code, coordinate)

    def expected(self) -> Scalar:
        last = len(self._sizes) - 1
        self._code.require(self._next[last] < self._storage.crd[last].length, OTHER_PATTERN)
        return self._storage.crd[last][self._next[last]]

    def _write_value(self, position: Scalar, value: Number) -> None:
        self._code.require(position < self._values_stop, OTHER_PATTERN)
        super()._write_value(position, value)

    def _write(self, array: Array, at: Scalar, value: ScalarLike) -> None:
        self._code.require((at < array.length) & array[at].equals(value), OTHER_PATTERN)

    def _finish(self, reached: Scalar, stop: Scalar) -> None:
        self._code.require(reached.equals(stop), OTHER_PATTERN)
