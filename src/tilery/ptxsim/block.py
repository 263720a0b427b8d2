"""The state of one running block. A register is an array with an element for each thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.ordering import Ordering, Releases
from tilery.ptxsim.races import Access
from tilery.ptxsim.regions import Region
from tilery.ptxsim.scalars import Array, Type

WARP = 32
LANE_BITS = np.uint32(1) << np.arange(WARP, dtype=np.uint32)
Shape: TypeAlias = tuple[int, int, int]


def warp_bits(mask: Array) -> Array:
    """For each thread, the lanes of its warp that are in `mask`."""
    return np.packbits(mask, bitorder="little").view("<u4").repeat(WARP)


def coordinates(index: Any, shape: Shape) -> tuple[Any, Any, Any]:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


class Slot(NamedTuple):
    """A register or a constant, and the type that an instruction reads or writes it as."""

    number: int
    type: Type


class Undefined(NamedTuple):
    """The bits that hold no defined value, and the line that read them from memory, if one did."""

    bits: Array
    origin: Span | None


class Active:
    """The threads that run an instruction. `is_all` means every thread that has not exited."""

    __slots__ = ("is_all", "mask", "threads", "warps")

    def __init__(self, mask: Array, live_count: int) -> None:
        self.mask = mask
        self.threads = np.flatnonzero(mask)
        self.is_all = len(self.threads) == live_count
        self.warps = int(np.count_nonzero(np.packbits(mask).view(np.uint32)))


Step: TypeAlias = Callable[["Block", Active], None]


@dataclass(slots=True, eq=False)
class Instruction:
    opcode: str
    span: Span
    step: Step | None = None
    guard: Slot | None = None
    guard_is_negated: bool = False
    target: int | None = None
    """Where a branch goes. An exit goes past the last instruction."""
    members: Slot | None = None
    """The lanes that must reach this instruction before any of them runs it."""
    meets_anywhere: bool = False
    """Whether the members may instead be at other instructions, which the step then waits for."""
    may_block: bool = False
    executions: int = 0
    bank_conflicts: int = 0
    global_sectors: int = 0


@dataclass
class Launch:
    """What the blocks have in common."""

    grid: Shape
    block: Shape
    releases: Releases = field(default_factory=dict)
    changes: int = 0
    """How many writes have changed memory. A spinning thread sleeps until this moves."""

    def name_thread(self, block: int, thread: int) -> str:
        def spell(index: int, shape: Shape) -> str:
            return str(index) if shape[1:] == (1, 1) else str(coordinates(int(index), shape))

        return f"thread {spell(thread, self.block)} of block {spell(block, self.grid)}"


@dataclass(eq=False)
class Copy:
    """A `cp.async` in flight. `groups` is how many groups each thread had committed when it began."""

    accesses: list[Access]
    groups: Array


class Block:
    def __init__(
        self,
        launch: Launch,
        index: int,
        values: list[Array],
        undefined: dict[int, Undefined],
        regions: Sequence[Region],
        live: Array,
    ) -> None:
        self.launch, self.index, self.width = launch, index, len(live)
        # The arrays are replaced and never changed, so they can be shared.
        self.values, self.undefined = values, undefined
        self.regions = sorted((region.instantiate(self.width) for region in regions), key=lambda r: r.base)
        self.bases = np.array([region.base for region in self.regions], np.int64)
        self.ordering = Ordering(index, self.width, launch.releases)
        self.live = live
        self.asleep = np.zeros(self.width, bool)
        self.waits: dict[object, Wait] = {}
        self.copies: list[Copy] = []
        self.committed = np.zeros(self.width, np.int64)
        self.polls = 0

    def get(self, slot: Slot) -> Array:
        return self.values[slot.number].astype(slot.type.dtype, copy=False)

    def undefined_bits(self, slot: Slot) -> Array:
        if found := self.undefined.get(slot.number):
            return found.bits.astype(slot.type.dtype, copy=False)
        return np.zeros(self.width, slot.type.dtype)

    def any_undefined(self, slots: Sequence[Slot]) -> Undefined | None:
        return next((self.undefined[slot.number] for slot in slots if slot.number in self.undefined), None)

    def put(self, slot: Slot, value: Array, active: Active, undefined: Undefined | None = None) -> None:
        number, old = slot.number, self.values[slot.number]
        value = value.astype(slot.type.dtype, copy=False).astype(old.dtype, copy=False)
        self.values[number] = value if active.is_all else np.where(active.mask, value, old)
        before = self.undefined.pop(number, None)
        if undefined is None and (active.is_all or before is None):
            return
        bits = np.zeros_like(old) if before is None else before.bits
        fresh = undefined.bits.astype(slot.type.dtype).astype(old.dtype) if undefined else np.zeros_like(old)
        bits = np.where(active.mask, fresh, bits)
        if (source := undefined or before) and bits[self.live].any():
            self.undefined[number] = Undefined(bits, source.origin)

    def require_defined(self, slot: Slot, threads: Array, use: str) -> None:
        if slot.number in self.undefined and (bad := self.undefined_bits(slot)[threads] != 0).any():
            origin = self.undefined[slot.number].origin
            raise SimulationError(
                f"{self.name_thread(threads[bad.argmax()])} {use} an uninitialized value",
                kind="uninitialized",
                hint="write the memory or the variable before reading it",
                related=[(origin, "the value was read here")] if origin else [],
            )

    def name_thread(self, thread: int) -> str:
        return self.launch.name_thread(self.index, thread)


class Wait:
    """Something that threads sleep on."""

    def settle(self, block: Block) -> bool:
        """Wake the threads if their wait is over, and say whether nobody is left."""
        raise NotImplementedError

    def describe(self, block: Block) -> list[tuple[Span, str]]:
        """Who waits where, and for what."""
        raise NotImplementedError


def name_threads(threads: Array) -> str:
    """Such as "threads 0-31, 64", by linear index."""
    runs = np.split(threads, np.flatnonzero(np.diff(threads) != 1) + 1)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"thread{'s' * (len(threads) > 1)} {', '.join(parts[:6])}{', ...' * (len(parts) > 6)}"
