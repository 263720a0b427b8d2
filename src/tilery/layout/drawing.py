"""A picture, in text, of which thread holds each element of a tile."""

from __future__ import annotations

import numpy as np

from tilery.layout.threads import Table, ThreadLayout


def holders(layout: ThreadLayout) -> tuple[Table, Table]:
    """For each element, the first thread that holds it, and its register there."""
    table = layout.table(layout.thread_count)
    is_held = np.broadcast_to(layout.leaders(layout.thread_count)[:, None], table.shape[1:]).copy()
    elements = np.zeros(table.shape[1:], np.int64)
    for index, extent in zip(table, layout.shape, strict=True):
        is_held &= index < extent
        elements = elements * extent + index
    order = np.argsort(elements[is_held])
    threads, registers = (numbers[order].reshape(layout.shape) for numbers in np.nonzero(is_held))
    return threads, registers


def draw(layout: ThreadLayout, first_thread: int = 0) -> str:
    """Neighbours with one holder share a cell, and a pattern that repeats is drawn once."""
    threads = holders(layout)[0] + first_thread
    notes = []
    for axis, extent in enumerate(layout.shape):
        reaches = [digit.step * digit.size for digit in layout.threads if digit.axis == axis]
        if (period := max(reaches, default=extent)) < extent:
            threads = threads.take(range(period), axis)
            notes.append(f"axis {axis} repeats every {period}")
    threads = np.atleast_1d(threads)
    columns = _runs(np.moveaxis(threads, -1, 0))
    rows = [["", *(_label(*run) for run in columns)]]
    for outer in np.ndindex(threads.shape[:-2]):
        matrix = np.atleast_2d(threads[outer])
        for start, stop in _runs(matrix):
            name = ", ".join([*map(str, outer), _label(start, stop)]) if threads.ndim > 1 else ""
            rows.append([name, *(str(matrix[start, column]) for column, _ in columns)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{row[0]:>{widths[0]}} | " + " ".join(map(str.rjust, row[1:], widths[1:])) for row in rows]
    lines.insert(1, "-" * widths[0] + "-+" + "-" * (sum(widths[1:]) + len(columns)))
    return "\n".join(lines + notes)


def _runs(lines: Table) -> list[tuple[int, int]]:
    """The ranges of equal neighbours along the first axis."""
    starts = [n for n in range(len(lines)) if not n or (lines[n] != lines[n - 1]).any()]
    return list(zip(starts, [*starts[1:], len(lines)], strict=True))


def _label(start: int, stop: int) -> str:
    return str(start) if stop == start + 1 else f"{start}:{stop}"
