"""The table at the start of a block's scratch memory, which `runtime/fibers.h` clears and reads."""

from __future__ import annotations

from enum import IntEnum

from tilery import dtypes
from tilery.errors import Span
from tilery.ir import AddressOf, Buffer, BufferLoad, BufferStore, Call, Evaluate, Expr, Scope, build

COLUMNS = 4
# Row 0 is the block's: whether it moved in this call, and how often each larger barrier has opened.
MOVED, CLUSTER_PHASE, GRID_PHASE = range(3)
# Each fiber has a row after it: where it stopped (0 at first, -1 at the end), and its arrivals at those.
PLACE, CLUSTER_ARRIVALS, GRID_ARRIVALS = range(3)
_MOST_ROWS = 1 << 20


class Reason(IntEnum):
    MBARRIER = 0
    NAMED_BARRIER = 1
    ROLES = 2
    CLUSTER = 3
    GRID = 4
    MULTICAST = 5
    FLAG = 6


# Each completes "they wait for ...".
REASONS = {
    Reason.MBARRIER: "a phase of an mbarrier",
    Reason.NAMED_BARRIER: "more threads at a named barrier",
    Reason.ROLES: "the other threads that share this line",
    Reason.CLUSTER: "the rest of the cluster",
    Reason.GRID: "the rest of the grid",
    Reason.MULTICAST: "the other blocks of this multicast",
    Reason.FLAG: "a flag that nobody is left to change",
}


def effect(op: str, *operands: Expr | int, span: Span | None) -> Evaluate:
    args = tuple(each if isinstance(each, Expr) else build.index(int(each)) for each in operands)
    return Evaluate(Call(op, args, dtypes.int32), span=span)


def wait_until(condition: Expr, reason: Reason, span: Span | None) -> Evaluate:
    return effect("fiber_wait", condition, reason, span=span)


class Table:
    """Further rows are counters, which start at 0. `buffer` has room for any number until `final`."""

    def __init__(self, fiber_count: int) -> None:
        self.buffer = build.buffer("fibers", (_MOST_ROWS, COLUMNS), dtypes.int64, Scope.SHARED)
        self._rows = 1 + fiber_count
        self._taken: dict[object, int] = {}

    def rows(self, purpose: object, count: int) -> int:
        """The first of the `count` rows that serve it."""
        if purpose not in self._taken:
            self._taken[purpose], self._rows = self._rows, self._rows + count
        return self._taken[purpose]

    def final(self) -> Buffer:
        shape = build.index(self._rows), build.index(COLUMNS)
        return Buffer(self.buffer.name, self.buffer.data, self.buffer.dtype, shape)

    def _at(self, row: Expr | int, column: int) -> tuple[Expr, Expr]:
        return row if isinstance(row, Expr) else build.index(row), build.index(column)

    def load(self, row: Expr | int, column: int) -> BufferLoad:
        return BufferLoad(self.buffer, self._at(row, column))

    def store(self, row: Expr | int, column: int, value: Expr | int) -> BufferStore:
        stored = value if isinstance(value, Expr) else build.index(value)
        return BufferStore(self.buffer, self._at(row, column), stored)

    def increment(self, row: Expr | int, column: int) -> BufferStore:
        return self.store(row, column, build.call("add", self.load(row, column), 1))

    def address(self, row: Expr | int) -> AddressOf:
        return AddressOf(self.buffer, self._at(row, 0), writes=True)
