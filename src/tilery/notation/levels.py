"""A tensor's arrays in generated code, and the steps that lead down its levels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilery.formats import Format
from tilery.notation.code import ONE, TRUE, ZERO, Array, Code, Key, Scalar, ScalarLike, select
from tilery.notation.numbers import Number, convert
from tilery.notation.terms import ValueType


@dataclass(frozen=True)
class Values:
    """An array of numbers. A complex one has a last axis for the two parts."""

    array: Array
    dtype: ValueType

    @property
    def parts(self) -> list[Array]:
        return (
            [self.array.within(last=(part,)) for part in (0, 1)] if self.dtype.kind == "c" else [self.array]
        )

    def __getitem__(self, key: Key) -> Number:
        return tuple(part[key] for part in self.parts)

    def within(self, *first: ScalarLike) -> Values:
        return replace(self, array=self.array.within(*first))

    def store(self, code: Code, key: Key, value: Number, *, adds: bool = False) -> None:
        for place, part in zip(self[key], convert(value, self.dtype), strict=True):
            code.set(place, place + part if adds else part)


def values_shape(shape: Sequence[ScalarLike], dtype: ValueType) -> tuple[ScalarLike, ...]:
    return (*shape, 2) if dtype.kind == "c" else tuple(shape)


@dataclass(frozen=True)
class Storage:
    """Everything is by level. An all-dense tensor's `values` has an axis for each; any other's is flat."""

    name: str
    format: Format
    sizes: tuple[Scalar, ...]
    values: Values
    pos: Mapping[int, Array]
    crd: Mapping[int, Array]
    mask: Array | None = None
    has_duplicates: bool = False  # which are to be summed

    def repeats(self, level: int) -> bool:
        return self.has_duplicates or self.format.repeats(level)

    def positions(self, level: int) -> Scalar:
        """How many a level has. The root is level -1."""
        if level < 0:
            return ONE
        if self.format.block and level == 1:
            return self.values.array.length
        return self.crd[level].length if level in self.crd else self.positions(level - 1) * self.sizes[level]

    def starts(self, code: Code, coordinate: Scalar) -> list[Scalar]:
        """For each level, how many positions come before a `coordinate` of the first."""
        if self.format.block:
            rows, columns = self.format.block
            return [coordinate, self.pos[1][coordinate // rows] * (rows * columns)]
        found = [coordinate]
        if 0 in self.crd:
            found = [code.variable(f"{self.name}_at", 0)]
            Cursor(self).fiber(code).seek(code, found[0], coordinate)
        for level, kind in enumerate(self.format.levels[1:], 1):
            above = found[-1]
            found.append(
                above * self.sizes[level]
                if kind == "d"
                else self.pos[level][above]
                if kind in "su"
                else above
            )
        return found


@dataclass(frozen=True)
class Cursor:
    """A place above `level`. Under a coordinate that repeats it is the run from `position` to `stop`.

    The positions mean nothing unless `present`.
    """

    storage: Storage
    level: int = 0
    position: Scalar = ZERO
    stop: Scalar | None = None
    present: Scalar = TRUE

    def fiber(self, code: Code) -> Fiber:
        """The children in a sparse level. An absent parent has none."""
        storage, level = self.storage, self.level
        if self.stop is not None:
            begin, end = self.position, self.stop
        elif level == 0:
            begin, end = ZERO, storage.positions(0)
        else:
            rows, columns = storage.format.block or (1, 1)
            parent = self.position // rows if rows > 1 else self.position
            begin, end = storage.pos[level][parent] * columns, storage.pos[level][parent + 1] * columns
        name = f"{storage.name}{level}"
        begin, end = select(self.present, begin, 0), select(self.present, end, 0)
        return Fiber(self, name, code.let(f"{name}_begin", begin), code.let(f"{name}_end", end))

    def locate(self, code: Code, coordinate: Scalar) -> Cursor:
        """The child at a given coordinate."""
        if self.level not in self.storage.crd:
            position = self.position * self.storage.sizes[self.level] + coordinate
            return replace(self, level=self.level + 1, position=position)
        fiber = self.fiber(code)
        at = code.variable(f"{fiber.name}_at", fiber.begin)
        fiber.seek(code, at, coordinate)
        return fiber.take(code, at, coordinate, fiber.holds(at, coordinate))

    def value(self, code: Code) -> Number:
        """Below the last level. It is 0 if absent."""
        values = self.storage.values
        found = tuple(select(self.present, part, 0) for part in values[self.position])
        if self.stop is None:
            return found
        total = tuple(code.variable("total", part) for part in found)
        with code.loop("duplicate", self.position + 1, self.stop) as at:
            for place, part in zip(total, values[at], strict=True):
                code.add_to(place, part)
        return total


@dataclass(frozen=True)
class Fiber:
    """The children of one parent, in ascending order. A block has a place for each of its columns."""

    parent: Cursor
    name: str
    begin: Scalar
    end: Scalar

    @property
    def repeats(self) -> bool:
        return self.parent.storage.repeats(self.parent.level)

    @property
    def _crd(self) -> Array:
        return self.parent.storage.crd[self.parent.level]

    def coordinate(self, at: Scalar) -> Scalar:
        block = self.parent.storage.format.block
        return self._crd[at // block[1]] * block[1] + at % block[1] if block else self._crd[at]

    def holds(self, at: Scalar, coordinate: Scalar) -> Scalar:
        return (at < self.end) & self.coordinate(at).equals(coordinate)

    def seek(self, code: Code, at: Scalar, coordinate: Scalar) -> None:
        """Move the variable `at` past all smaller coordinates, in steps that double and halve."""
        step = code.variable("step", 1)
        with code.while_((at < self.end) & (self.coordinate(at) < coordinate)):
            with code.when((at + step < self.end) & (self.coordinate(at + step) < coordinate)):
                code.add_to(at, step)
                code.set(step, step * 2)
            with code.otherwise():
                code.add_to(at, 1)
                code.set(step, (step + 1) >> 1)

    def between(self, code: Code, low: Scalar, high: Scalar) -> Fiber:
        at = code.variable(f"{self.name}_at", self.begin)
        self.seek(code, at, low)
        begin = code.let(f"{self.name}_begin", at)
        self.seek(code, at, high)
        return replace(self, begin=begin, end=code.let(f"{self.name}_end", at))

    def take(self, code: Code, at: Scalar, coordinate: Scalar, is_there: Scalar) -> Cursor:
        """The child at the variable `at`, which moves past it if it `is_there`."""
        present, first = code.let(f"in_{self.name}", is_there), code.let(f"p{self.name}", at)
        if self.repeats:
            self.seek(code, at, coordinate + 1)
            return replace(self._child(first), stop=code.let(f"{self.name}_stop", at), present=present)
        code.add_to(at, present)
        if block := self.parent.storage.format.block:
            return replace(self._block_child(first // block[1], first % block[1]), present=present)
        return replace(self._child(first), present=present)

    @contextmanager
    def each(self, code: Code, index: str) -> Iterator[tuple[Scalar, Cursor]]:
        """A loop over the distinct coordinates and their children."""
        if self.repeats:
            at = code.variable(f"{self.name}_at", self.begin)
            with code.while_(at < self.end):
                first, coordinate = code.let(f"p{self.name}", at), code.let(index, self.coordinate(at))
                code.add_to(at, 1)
                with code.while_(self.holds(at, coordinate)):
                    code.add_to(at, 1)
                yield coordinate, replace(self._child(first), stop=code.let(f"{self.name}_stop", at))
        elif block := self.parent.storage.format.block:
            with (
                code.loop(f"p{self.name}", self.begin // block[1], self.end // block[1]) as at,
                code.loop("column", 0, block[1]) as column,
            ):
                yield code.let(index, self._crd[at] * block[1] + column), self._block_child(at, column)
        else:
            with code.loop(f"p{self.name}", self.begin, self.end) as at:
                yield code.let(index, self.coordinate(at)), self._child(at)

    def in_pairs(self, code: Code, index: str) -> Iterator[tuple[Scalar, Cursor]]:
        """The children of a plain compressed level: two in each trip of a loop, and then the odd one."""
        at = code.variable(f"p{self.name}", self.begin)
        with code.while_(at + 1 < self.end):
            for place in (at, at + 1):
                yield code.let(index, self.coordinate(place)), self._child(place)
            code.add_to(at, 2)
        with code.when(at < self.end):
            yield code.let(index, self.coordinate(at)), self._child(at)

    def _child(self, position: Scalar) -> Cursor:
        return Cursor(self.parent.storage, self.parent.level + 1, position)

    def _block_child(self, block: Scalar, column: Scalar) -> Cursor:
        rows, columns = self.parent.storage.format.block or (1, 1)
        return self._child((block * rows + self.parent.position % rows) * columns + column)
