"""How a product is cut into register tiles."""

from __future__ import annotations

from dataclasses import dataclass

from tilery.dtypes import DType
from tilery.targets.cpu import CpuModel

# More rows than this gain nothing, and cost an address register each.
_MOST_ROWS = 12


@dataclass(frozen=True, slots=True)
class Run:
    """`count` tiles in a row, each `size` elements long, from element `start`."""

    start: int
    size: int
    count: int


def panel_width(columns: int, dtype: DType, cpu: CpuModel) -> int:
    return min(columns, cpu.panel_lanes(dtype))


def panels(columns: int, width: int) -> list[Run]:
    runs = Run(0, width, columns // width), Run(columns - columns % width, columns % width, 1)
    return [run for run in runs if run.size and run.count]


def vector_widths(columns: int, dtype: DType, cpu: CpuModel) -> list[int]:
    """The lanes of each register in one row of a tile: whole vectors, then ever narrower ones."""
    widths: list[int] = []
    lanes = cpu.vector_bytes // dtype.bytes
    while columns:
        while lanes > columns:
            lanes //= 2
        widths.append(lanes)
        columns -= lanes
    return widths


def tallest_tile(registers_per_row: int, cpu: CpuModel) -> int:
    """How many rows of sums fit in registers beside a row of B and an element of A."""
    return max(1, min(_MOST_ROWS, (cpu.vector_registers - registers_per_row - 2) // registers_per_row))


def row_runs(rows: int, registers_per_row: int, cpu: CpuModel) -> list[Run]:
    """The fewest tiles that fit in registers, of even heights."""
    count = -(-rows // tallest_tile(registers_per_row, cpu))
    height, taller = divmod(rows, count)
    runs = Run(0, height + 1, taller), Run(taller * (height + 1), height, count - taller)
    return [run for run in runs if run.count]
