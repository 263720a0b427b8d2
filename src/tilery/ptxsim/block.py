"""The state of one running block. A register is an array with an element for each thread."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.ordering import IN_FLIGHT, Ordering, Releases, Timeline
from tilery.ptxsim.races import Access
from tilery.ptxsim.regions import Region
from tilery.ptxsim.scalars import Array, Type

WARP, WARPGROUP = 32, 128
LANE_BITS = np.uint32(1) << np.arange(WARP, dtype=np.uint32)
Shape: TypeAlias = tuple[int, int, int]
_Part = TypeVar("_Part")


def warp_bits(mask: Array) -> Array:
    """For each thread, the lanes of its warp that are in `mask`."""
    return np.packbits(mask, bitorder="little").view("<u4").repeat(WARP)


def _as_integer(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


@functools.lru_cache(maxsize=256)
def _as_mask(threads: int, width: int) -> Array:
    packed = np.frombuffer((threads % (1 << width)).to_bytes(width // 8, "little"), np.uint8)
    return np.unpackbits(packed, bitorder="little").view(bool)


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
    threads: int = -1
    """A bit for each thread that `bits` still holds for."""


class Active:
    """The threads that run an instruction. `is_all` means every thread that has not exited."""

    __slots__ = ("bits", "is_all", "mask", "threads", "warps")

    def __init__(self, mask: Array, live_count: int) -> None:
        self.mask, self.bits = mask, _as_integer(mask)
        self.threads = np.flatnonzero(mask)
        self.is_all = len(self.threads) == live_count
        self.warps = int(np.count_nonzero(np.packbits(mask).view(np.uint32)))


@functools.lru_cache(maxsize=1024)
def _active(mask: bytes, live_count: int) -> Active:
    return Active(np.frombuffer(mask, bool), live_count)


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
    table: tuple[Slot, Array] | None = None
    """The index of a branch that has several targets, and those."""
    members: Slot | None = None
    """The lanes that must reach this instruction before any of them runs it."""
    meets_anywhere: bool = False
    """Whether the members may instead be at other instructions, which the step then waits for."""
    is_for_warpgroup: bool = False
    may_block: bool = False
    registers: set[int] = field(default_factory=set)
    """All that it names; `results` are those that it writes."""
    results: set[int] = field(default_factory=set)
    executions: int = 0
    bank_conflicts: int = 0
    global_sectors: int = 0


@dataclass
class Launch:
    """What the blocks have in common."""

    grid: Shape
    block: Shape
    cluster: Shape
    name_shared: Callable[[int, Span], str | None] | None = None
    host_memory: Callable[[int, int], Array | None] | None = None
    """The bytes at an address that is in no argument, if there are any."""
    host_pages: dict[int, Region] = field(default_factory=dict)
    releases: Releases = field(default_factory=dict)
    changes: int = 0
    """How many writes have changed memory. A spinning thread sleeps until this moves."""

    def name_thread(self, block: int, thread: int) -> str:
        def spell(index: int, shape: Shape) -> str:
            return str(index) if shape[1:] == (1, 1) else str(coordinates(int(index), shape))

        return f"thread {spell(thread, self.block)} of block {spell(block, self.grid)}"


class Visit(NamedTuple):
    time: int
    span: Span
    block: int
    thread: int


class Copies:
    """Asynchronous copies that each thread commits in groups, and waits for."""

    def __init__(self, width: int) -> None:
        self.committed = np.zeros(width, np.int64)
        self.in_flight: list[tuple[Access, Array]] = []
        """With how many groups each access's thread had committed when it began."""

    def begin(self, access: Access | None) -> None:
        if access:
            self.in_flight.append((access, self.committed[access.threads]))

    def commit(self, active: Active) -> None:
        self.committed[active.threads] += 1

    def wait(self, active: Active, pending_groups: int, now: int, only_reads: bool = False) -> None:
        limits = np.where(active.mask, self.committed - pending_groups, 0)
        for access, groups in self.in_flight:
            if not (only_reads and access.writes) and (lands := groups < limits[access.threads]).any():
                access.times[lands & (access.times == IN_FLIGHT)] = now
                access.latest = int(access.times.max())
        self.in_flight = [copy for copy in self.in_flight if copy[0].latest == IN_FLIGHT]


class Cluster:
    """Blocks that run together. A launch with no clusters has one for each block."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.blocks: list[Block] = []
        self.landings: dict[object, Callable[[], None]] = {}
        """What completes the copies in flight. That is left until no thread can go on without it."""
        self.delays: dict[object, tuple[int, Callable[[], None]]] = {}
        """What lets delayed threads go on, after the landings. The highest number goes first."""
        self.parts: dict[object, Any] = {}
        self.suspicion: SimulationError | None = None
        """A store of an undefined value. The run goes on, in case the cause is a race with a later write."""

    def suspect(self, error: SimulationError, span: Span) -> None:
        error.locate(span)
        self.suspicion = self.suspicion or error

    def dissolve(self) -> None:
        """Break the cycles of references, so that the blocks' memory is freed at once."""
        for holder in (self.blocks, self.landings, self.delays, self.parts):
            holder.clear()

    def part(self, key: object, make: Callable[[], _Part]) -> _Part:
        """State that only one family of instructions needs, made on its first use."""
        if key not in self.parts:
            self.parts[key] = make()
        part: _Part = self.parts[key]
        return part


class Block:
    def __init__(
        self,
        launch: Launch,
        cluster: Cluster,
        index: int,
        values: list[Array],
        undefined: dict[int, Undefined],
        regions: Sequence[Region],
        live: Array,
    ) -> None:
        self.launch, self.cluster, self.index, self.width = launch, cluster, index, len(live)
        self.rank = len(cluster.blocks)
        # The arrays are replaced and never changed, so they can be shared.
        self.values, self.undefined = values, undefined
        self.regions = sorted((region.instantiate(self.width) for region in regions), key=lambda r: r.base)
        self.bases = [region.base for region in self.regions]
        self.ordering = Ordering(cluster.timeline, index, self.rank * self.width, self.width)
        self.live, self.live_count = live, int(live.sum())
        self.running = 0
        """A bit for each thread that runs the current instruction. Only their undefined bits matter."""
        self.asleep = np.zeros(self.width, bool)
        self.waits: dict[object, Wait] = {}
        self.copies, self.bulk_copies = Copies(self.width), Copies(self.width)
        self.visits: dict[int, Visit] = {}
        """The last access to this block's memory by each actor from outside it."""
        self.polls = self.timeouts = 0

    def activate(self, mask: Array) -> Active:
        return _active(mask.tobytes(), self.live_count)

    def get(self, slot: Slot) -> Array:
        return self.values[slot.number].astype(slot.type.dtype, copy=False)

    def undefined_bits(self, slot: Slot) -> Array:
        if found := self.undefined.get(slot.number):
            return (found.bits * _as_mask(found.threads, self.width)).astype(slot.type.dtype, copy=False)
        return np.zeros(self.width, slot.type.dtype)

    def any_undefined(self, slots: Sequence[Slot]) -> Undefined | None:
        """One of the slots that is not wholly defined in a running thread, with an origin if any has one."""
        found = None
        for slot in slots:
            if (undefined := self.undefined.get(slot.number)) and undefined.threads & self.running:
                if undefined.origin:
                    return undefined
                found = undefined
        return found

    def put(self, slot: Slot, value: Array, active: Active, undefined: Undefined | None = None) -> None:
        number, old = slot.number, self.values[slot.number]
        value = value.astype(slot.type.dtype, copy=False).astype(old.dtype, copy=False)
        self.values[number] = value if active.is_all else np.where(active.mask, value, old)
        before = self.undefined.get(number)
        if before and before.threads & active.bits:
            if active.is_all or not before.threads & ~active.bits:
                before = None
                del self.undefined[number]
            else:
                before = Undefined(before.bits, before.origin, before.threads & ~active.bits)
                self.undefined[number] = before
        if undefined:
            fresh = undefined.bits.astype(slot.type.dtype).astype(old.dtype)
            if threads := _as_integer(fresh != 0) & active.bits:
                if before:
                    fresh, threads = np.where(active.mask, fresh, before.bits), threads | before.threads
                self.undefined[number] = Undefined(fresh, undefined.origin, threads)

    def require_defined(self, slot: Slot, threads: Array, use: str) -> None:
        if self.any_undefined([slot]) and (bad := self.undefined_bits(slot)[threads] != 0).any():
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

    def time_out(self, block: Block) -> bool:
        """End a wait that may give up, and say whether this is one."""
        return False

    def describe(self, block: Block) -> list[tuple[Span, str]]:
        """Who waits where, and for what."""
        raise NotImplementedError


def name_threads(threads: Array) -> str:
    """Such as "threads 0-31, 64", by linear index."""
    runs = np.split(threads, np.flatnonzero(np.diff(threads) != 1) + 1)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"thread{'s' * (len(threads) > 1)} {', '.join(parts[:6])}{', ...' * (len(parts) > 6)}"
