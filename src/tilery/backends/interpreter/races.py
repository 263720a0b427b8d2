"""Races between blocks, and between the iterations of a `Parallel`.

Two parties race on a cell if one writes it and the other reads or writes it, except that atomics do not
race with atomics, nor stores with stores of the same bits. A party that reads a cell after storing to
it can only see those bits, so that read does not count.
"""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

import numpy as np

from tilery.backends.interpreter.cells import Cells, Shadow, addresses, shadow, spread
from tilery.backends.interpreter.memory import View
from tilery.backends.interpreter.values import Shape, bits
from tilery.errors import KernelError, Span
from tilery.ir.evaluate import Array

ACQUIRES = ("consume", "acquire", "acq_rel", "seq_cst")
RELEASES = ("release", "acq_rel", "seq_cst")


class Use(Enum):
    READ = "reads it"
    STORE = "stores to it"
    ATOMIC = "updates it atomically"


class _Party(NamedTuple):
    name: str
    use: Use
    span: Span | None


def _race(what: str, element: str, first: _Party, second: _Party, hint: str) -> KernelError:
    action = "stores a different value" if first.use is second.use else second.use.value
    where = "" if first.span is None else f" at {first.span}"
    if first.span is not None and first.span != second.span and first.span.text:
        where += f" (`{first.span.text}`)"
    return KernelError(
        f"race between {what} on {element}: {first.name} {first.use.value}{where}, "
        f"and {second.name} {action} here",
        kind="race",
        hint=hint,
        span=second.span,
    )


def coordinates(number: int, shape: Shape) -> str:
    indices = tuple(int(index) for index in np.unravel_index(number, shape))
    return str(indices[0] if len(indices) == 1 else indices)


class Grid:
    """The blocks of a launch, which run one after another in row-major order; or so, its clusters.

    A stamp stands for a block and a line. An earlier block has larger stamps, and none is 0, so the
    maximum of a cell's stamps is that of the first block to use it. A block that has waited for later
    ones goes on after them, and is checked against the earlier ones alone.
    """

    def __init__(self, shape: Shape, spans: list[Span | None], unit: str = "block") -> None:
        self.shape = shape
        self.unit = unit
        self.count = math.prod(shape)
        self.spans = spans
        self.span_numbers = {span: number for number, span in enumerate(spans)}
        self.stamp_dtype = np.min_scalar_type((self.count + 1) * len(spans))
        self.released: set[int] = set()
        self._acquired: set[int] = set()
        # How often the grid's barrier has opened, and the threads that wait at it.
        self.epoch = self.arrivals = 0
        self.enter(0)

    def enter(self, block: int) -> None:
        self.block = block
        self.first_stamp = (self.count - block) * len(self.spans)
        self.earlier_stamp = self.first_stamp + len(self.spans)

    @property
    def has_acquired(self) -> bool:
        return self.block in self._acquired

    def open_barrier(self) -> None:
        self.epoch, self.arrivals = self.epoch + 1, 0
        self.released.clear()
        self._acquired.clear()

    def synchronize(self, order: str) -> None:
        """Note an atomic. A block that has acquired counts as ordered after all that have released."""
        if order in ACQUIRES:
            self._acquired.add(self.block)
        if order in RELEASES:
            self.released.add(self.block)

    def blocks_of(self, stamps: Array) -> Array:
        return self.count - stamps.astype(np.int64) // len(self.spans)


class BlockHistory:
    """For each cell of a global memory, the first block to use it in each way."""

    def __init__(self, grid: Grid, cell_count: int) -> None:
        self.grid = grid
        self.cell_count = cell_count
        self.first: dict[Use, Shadow] = {}
        # Where several blocks stored equal values: the last of them.
        self.restored: Shadow | None = None
        self._epoch = grid.epoch

    def note(self, use: Use, view: View, cells: Cells, stored: Array | None, span: Span | None) -> None:
        """Check a use by the current block and remember it. A store has not happened yet."""
        grid = self.grid
        if self._epoch != grid.epoch:
            self.first, self.restored, self._epoch = {}, None, grid.epoch
        parts = spread(cells, view.width)
        stamps = {kind: record.get(parts) for kind, record in self.first.items()}
        counts: Array | bool = True
        if use is Use.READ and Use.STORE in stamps:
            counts = (stamps[Use.STORE] == 0) | (stamps[Use.STORE] >= grid.earlier_stamp)
            if self.restored is not None:
                counts &= self.restored.get(parts) != grid.first_stamp
        for kind, seen in stamps.items():
            if (kind is use and use is not Use.STORE) or seen.max() < grid.earlier_stamp:
                continue
            clashes = (seen >= grid.earlier_stamp) & counts
            if kind is use:
                assert stored is not None
                clashes &= bits(view.data.get(cells)) != bits(stored)
                self.restored = self.restored or shadow(self.cell_count, grid.stamp_dtype)
                self.restored.set(parts, grid.first_stamp)
            if grid.has_acquired and clashes.any():
                clashes &= ~np.isin(grid.blocks_of(seen), list(grid.released))
            if clashes.any():
                cell = int(addresses(parts)[clashes][0])
                raise self._error(view.element_name(cell), kind, seen[clashes][0], use, span)
        stamp = np.asarray(grid.first_stamp + grid.span_numbers[span], grid.stamp_dtype) * counts
        if use not in self.first:
            self.first[use] = shadow(self.cell_count, grid.stamp_dtype)
        self.first[use].set(parts, np.maximum(stamps[use], stamp) if use in stamps else stamp)

    def _error(self, element: str, earlier: Use, stamp: Array, use: Use, span: Span | None) -> KernelError:
        grid = self.grid
        other = coordinates(int(grid.blocks_of(stamp)), grid.shape)
        return _race(
            f"{grid.unit}s",
            element,
            _Party(f"{grid.unit} {other}", earlier, grid.spans[int(stamp) % len(grid.spans)]),
            _Party(f"{grid.unit} {coordinates(grid.block, grid.shape)}", use, span),
            "blocks run in any order: give each its own elements, combine results with T.atomic_add, "
            "or read them in a later T.Kernel",
        )


class _Entry(NamedTuple):
    use: Use
    view: View
    span: Span | None
    cells: Array
    iterations: Array
    stored: Array


class IterationLog:
    """Every use of one memory by the iterations of one run of a `Parallel`, in order."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []

    def note(
        self, use: Use, view: View, cells: Array, iterations: Array, stored: Array | None, span: Span | None
    ) -> None:
        """The arrays have one axis, with an element for each active lane."""
        parts = addresses(spread(cells, view.width)).T.reshape(-1)
        unit = f"u{view.storage.cell_bytes}"
        words = np.zeros(len(parts), unit) if stored is None else np.ascontiguousarray(stored).view(unit)
        self.entries.append(_Entry(use, view, span, parts, np.repeat(iterations, view.width), words))

    def check(self, extents: Shape) -> None:
        entries = self.entries
        if all(entry.use is Use.READ for entry in entries):
            return
        cells = np.concatenate([entry.cells for entry in entries])
        order = np.argsort(cells, kind="stable")
        iterations = np.concatenate([entry.iterations for entry in entries])
        if not (np.diff(iterations[order])[np.diff(cells[order]) == 0]).any():
            return
        # By cell, then by iteration, then in the order of execution.
        order = np.lexsort((iterations, cells))
        sources = np.repeat(np.arange(len(entries)), [len(entry.cells) for entry in entries])[order]
        uses = {use: np.array([entry.use is use for entry in entries])[sources] for use in Use}
        stored = np.concatenate([entry.stored for entry in entries])[order]
        cells, iterations = cells[order], iterations[order]
        pair = _find_clash(cells, iterations, stored, uses)
        if pair is None:
            return
        pair.sort(key=lambda n: (sources[n], iterations[n]))
        first, second = (entries[sources[n]] for n in pair)
        names = [f"iteration {coordinates(iterations[n], extents)}" for n in pair]
        raise _race(
            "T.Parallel iterations",
            second.view.element_name(int(cells[pair[0]])),
            _Party(names[0], first.use, first.span),
            _Party(names[1], second.use, second.span),
            "iterations run in any order: use T.serial, a reduction such as T.reduce_sum, T.atomic_add, "
            "or a second T.Parallel loop",
        )


def _find_clash(cells: Array, iterations: Array, stored: Array, uses: dict[Use, Array]) -> list[int] | None:
    """The positions of two uses that race, in a sorted log."""
    new_cell = np.diff(cells, prepend=-1) != 0
    starts = np.flatnonzero(new_cell)
    stores, atomics = uses[Use.STORE], uses[Use.ATOMIC]
    positions = np.arange(len(cells))
    run_starts = np.maximum.accumulate(positions * (new_cell | (np.diff(iterations, prepend=-1) != 0)))
    last_stores = np.maximum.accumulate(np.where(stores, positions, -1))
    reads = uses[Use.READ] & (last_stores < run_starts)

    def varies(values: Array, among: Array) -> Array:
        """For each cell, whether the uses `among` have two different `values`."""
        low = np.minimum.reduceat(np.where(among, values, values.max()), starts)
        return np.asarray(low < np.maximum.reduceat(np.where(among, values, values.min()), starts))

    for left, right in ((reads, stores | atomics), (stores, atomics), (stores, stores)):
        racy = np.logical_or.reduceat(left, starts) & np.logical_or.reduceat(right, starts)
        racy &= varies(iterations, left | right)
        if left is right:
            racy &= varies(stored, stores)
        if racy.any():
            in_cell = cells == cells[starts[racy][0]]
            candidates = np.flatnonzero(right & in_cell)
            for one in np.flatnonzero(left & in_cell):
                clashes = iterations[candidates] != iterations[one]
                if left is right:
                    clashes &= stored[candidates] != stored[one]
                if clashes.any():
                    return [int(one), int(candidates[clashes][0])]
    return None
