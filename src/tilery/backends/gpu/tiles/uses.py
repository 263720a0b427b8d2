"""How the layout of a loop's iterations and the layouts of the fragments in it follow from each other.

`pushed` and `pulled` only propose. `fit` judges, by going through every thread and register.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tilery.arith import Linear
from tilery.backends.gpu.groups import computed
from tilery.backends.gpu.tiles.code import weighted
from tilery.backends.gpu.tiles.places import Counter, counter_of
from tilery.dtypes import int64
from tilery.ir import Body, Buffer, Expr, For, Scope, Var, build
from tilery.ir.effects import accesses
from tilery.ir.traversal import free_vars, walk
from tilery.layout.threads import (
    Digit,
    Digits,
    Table,
    ThreadLayout,
    count_of,
    finest,
    gaps,
    is_positional,
    merged,
    offsets,
    strides_of,
)

# The most accesses that are worth going through.
_MOST_POINTS = 1 << 21


@dataclass(eq=False)
class Use:
    """The accesses of a loop to a fragment at one index."""

    fragment: Buffer
    indices: tuple[Expr, ...]
    vars: tuple[Var, ...]
    shape: tuple[int, ...] | None
    counters: tuple[Counter, ...]  # of the serial loops in the index
    reads: bool = False
    writes: bool = False
    _fits: dict[tuple[ThreadLayout, ThreadLayout], Choice | None] = field(default_factory=dict)

    @property
    def trips(self) -> int:
        return math.prod(counter.trips for counter in self.counters)

    @property
    def tells_iteration(self) -> bool:
        used = free_vars(self.indices)
        return all(var in used or n == 1 for var, n in zip(self.vars, self.shape or (), strict=True))

    def at(self, points: Table, trips: int = 1) -> Table | None:
        """The index, by axis, iteration and trip, for iterations given by axis."""
        known = {
            var: row[:, None].astype(var.dtype.numpy) for var, row in zip(self.vars, points, strict=True)
        }
        trip = np.arange(trips)
        for var, start, count in self.counters:
            known[var], trip = (trip % count + start).astype(var.dtype.numpy), trip // count
        found = np.zeros((len(self.indices), points.shape[1], trips), np.int64)
        for axis, index in enumerate(self.indices):
            values = computed(index, known)
            if values is None:
                return None
            found[axis] = values
        return found

    @cached_property
    def elements(self) -> Table | None:
        """The row-major number of the element, by iteration and trip, if each is known and in range."""
        if self.shape is None or (size := math.prod(self.shape)) * self.trips > _MOST_POINTS:
            return None
        indices = self.at(np.indices(self.shape).reshape(len(self.shape), size), self.trips)
        if indices is None:
            return None
        elements = _numbered(indices, build.static_ints(self.fragment.shape))
        return elements if elements.min() >= 0 else None


def uses_in(
    body: Body, variables: tuple[Var, ...], shape: tuple[int, ...] | None, unrolled: Sequence[Counter]
) -> dict[Buffer, list[Use]]:
    found = [access for access in accesses(body) if access.buffer.scope is Scope.FRAGMENT]
    inner = [counter for node in walk(body) if isinstance(node, For) and (counter := counter_of(node))]
    uses: dict[Buffer, dict[tuple[Expr, ...], Use]] = {}
    for _, buffer, indices, reads, writes in found:
        assert indices is not None
        used = free_vars(indices)
        counters = tuple(counter for counter in (*unrolled, *inner) if counter.var in used)
        use = uses.setdefault(buffer, {}).setdefault(
            indices, Use(buffer, indices, variables, shape, counters)
        )
        use.reads, use.writes = use.reads or reads, use.writes or writes
    return {buffer: list(by_index.values()) for buffer, by_index in uses.items()}


def _numbered(indices: Table, shape: tuple[int, ...]) -> Table:
    """Row-major numbers, with -1 outside `shape`."""
    numbers, inside = np.zeros(indices.shape[1:], np.int64), np.ones(indices.shape[1:], bool)
    for index, extent in zip(indices, shape, strict=True):
        numbers = numbers * extent + index
        inside &= (index >= 0) & (index < extent)
    return np.where(inside, numbers, -1)


class Choice(NamedTuple):
    """A register, as a constant plus digits of the loop's own register and of each serial counter."""

    first: int
    digits: tuple[Digits, ...]

    def register(self, own: Expr, use: Use) -> Expr:
        numbers = [own] + [
            build.call("sub", build.cast(counter.var, int64), counter.start) for counter in use.counters
        ]
        return sum(map(weighted, numbers, self.digits), Linear({}, self.first)).to_expr(int64)


def fit(use: Use, loop: ThreadLayout, fragment: ThreadLayout, threads: int) -> Choice | None:
    """The register of `use`, if each thread has what it needs in the same one, and every replica is kept."""
    if (loop, fragment) not in use._fits:
        use._fits[loop, fragment] = _fit(use, loop, fragment, threads)
    return use._fits[loop, fragment]


def _fit(use: Use, loop: ThreadLayout, fragment: ThreadLayout, threads: int) -> Choice | None:
    if use.elements is None or threads * loop.register_count * use.trips > 4 * _MOST_POINTS:
        return None
    iterations = _numbered(loop.table(threads), loop.shape)
    runs = iterations >= 0
    wanted = use.elements[iterations]  # by thread, register and trip
    held = _numbered(fragment.table(threads), fragment.shape)
    in_first_thread = np.full(math.prod(fragment.shape) + 1, -1)
    in_first_thread[held[0]] = np.arange(fragment.register_count)
    seen = in_first_thread[wanted[0]]

    first = int(seen[0, 0])
    own = _weighed(finest(loop.registers), np.where(runs[0], seen[:, 0] - first, 0))
    digits, stride = [own], 1
    for counter in use.counters:
        digits.append(_weighed(finest([Digit(counter.trips)]), seen[0, ::stride] - first))
        stride *= counter.trips
    by_trip = offsets(tuple(digit for part in digits[1:] for digit in part), 1, use.trips)
    registers = first + offsets(own, 1, loop.register_count).T + by_trip
    if registers.min() < 0 or registers.max() >= fragment.register_count:
        return None
    if not (held[:, registers] == wanted)[runs].all():
        return None
    if use.writes:
        # A thread must run every iteration that may write an element that it holds.
        cells = np.arange(threads)[:, None, None] * fragment.register_count + registers
        made = np.bincount(cells[runs].ravel(), minlength=held.size).reshape(held.shape)
        needed = np.bincount(use.elements.ravel(), minlength=math.prod(fragment.shape) + 1)
        if not (made == needed[held]).all():
            return None
    return Choice(first, tuple(digits))


def _weighed(digits: Digits, values: Table) -> Digits:
    """`digits`, each with the step that it makes in `values`."""
    steps = (int(values[stride]) for stride in strides_of(digits))
    return merged(Digit(digit.size, 0, step) for digit, step in zip(digits, steps, strict=True))


def pushed(use: Use, loop: ThreadLayout) -> ThreadLayout | None:
    """The layout in which the fragment has what each iteration uses."""
    digits = finest(loop.threads + loop.registers)
    points = np.zeros((len(loop.shape), len(digits) + 1), np.int64)
    for column, digit in enumerate(digits, start=1):
        if digit.axis is not None:
            points[digit.axis, column] = digit.step
    indices = use.at(points)
    if indices is None:
        return None
    images = []
    for digit, move in zip(digits, (indices[:, 1:, 0] - indices[:, :1, 0]).T, strict=True):
        axes = np.flatnonzero(move)
        if len(axes) > 1 or move.min(initial=0) < 0:
            return None
        images.append(Digit(digit.size, int(axes[0]), int(move.sum())) if len(axes) else Digit(digit.size))
    shape, split = build.static_ints(use.fragment.shape), len(finest(loop.threads))
    if not all(is_positional(images, axis) for axis in range(len(shape))):
        return None
    missing = [digit for axis in reversed(range(len(shape))) for digit in gaps(images, axis, shape[axis])]
    registers = [digit for digit in images[split:] if digit.axis is not None] + missing
    return ThreadLayout(shape, tuple(images[:split]), tuple(registers))


def pulled(use: Use, fragment: ThreadLayout, vector: tuple[int, int]) -> ThreadLayout | None:
    """The layout in which each iteration runs where its element is.

    Iterations that use one element are spread over its replicas, but for a `vector` (axis, width).
    """
    assert use.shape is not None
    shape = use.shape
    length = 2 * max([1, *shape, *map(fragment.reach, range(len(fragment.shape)))])
    moves = []
    for axis in range(len(shape)):
        points = np.zeros((len(shape), length), np.int64)
        points[axis] = np.arange(length)
        indices = use.at(points)
        if indices is None:
            return None
        moves.append(indices[:, :, 0] - indices[:, :1, 0])

    def source(digit: Digit) -> Digit | None:
        if digit.axis is None:
            return digit
        found = []
        for axis, move in enumerate(moves):
            steps = np.flatnonzero((move[digit.axis] == digit.step) & (np.abs(move).sum(0) == digit.step))
            found += [Digit(digit.size, axis, int(step)) for step in steps[:1]]
        return min(found, key=lambda each: each.step / shape[each.axis or 0], default=None)

    sources = [source(digit) for digit in finest(fragment.threads)]
    threads = [digit for digit in sources if digit is not None]
    # A register digit that leads out of the loop is left out, unless it holds up a thread's digit.
    registers = [
        digit
        for digit in map(source, finest(fragment.registers))
        if digit is not None and digit.step < shape[digit.axis or 0]
    ]
    if len(threads) < len(sources) or not all(
        is_positional(threads + registers, axis) for axis in range(len(shape))
    ):
        return None
    for axis in sorted(range(len(shape)), key=lambda axis: (axis != vector[0], -axis)):
        is_free = all(digit.axis != axis for digit in threads + registers)
        if is_free and axis == vector[0] and vector[1] > 1 and shape[axis] % vector[1] == 0:
            registers.insert(0, Digit(vector[1], axis, 1))
        for position, digit in enumerate(threads if is_free else ()):
            reach = count_of(each for each in threads + registers if each.axis == axis)
            left = -(-shape[axis] // reach)
            if digit.axis is None and (left % digit.size == 0 or left > 2 * digit.size):
                threads[position] = Digit(digit.size, axis, reach)
        registers += gaps(threads + registers, axis, shape[axis])
    return ThreadLayout(shape, tuple(threads), tuple(registers))
