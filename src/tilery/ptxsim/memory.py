"""Checked access to memory, and what it costs."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.block import WARP, Block, Instruction, Slot, Visit
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.ordering import IN_FLIGHT
from tilery.ptxsim.races import Access, Engine, Places, Race, Shadow
from tilery.ptxsim.regions import DYNAMIC_SHARED, RANK_SHIFT, WINDOWS, Region
from tilery.ptxsim.scalars import Array

BANK_BYTES, BANKS, SECTOR_BYTES = 4, 32, 32
EXIT_HINT = "end the kernel with a cluster barrier, so that no block exits while another uses its memory"
# Higher marks are what a negative offset gives.
_FARTHEST_MARK = 128
_PAGE_BYTES = 4096


def _window(space: str | None) -> int:
    return WINDOWS[(space or "global").removesuffix("::cluster")]


def name_byte(block: Block, region: Region, offset: int, span: Span) -> str:
    naming = block.launch.name_shared
    tile = naming(int(offset), span) if naming and region.name == DYNAMIC_SHARED else None
    return f"byte {offset} of {region.name}" + (f" ({tile})" if tile else "")


@functools.lru_cache(maxsize=1024)
def _bank_conflicts(threads: bytes, units: bytes, unit_bytes: int) -> int:
    """A wide access is served in phases, each of as many lanes as fill the banks once."""
    lanes, places = BANKS * BANK_BYTES // unit_bytes, np.frombuffer(units, np.int64)
    keys = np.unique((np.frombuffer(threads, np.int64) // lanes << 32) + places - places.min())
    phases = keys >> 32
    loads = np.bincount(phases * lanes + keys % lanes, minlength=(phases[-1] + 1) * lanes)
    passes = loads.reshape(-1, lanes).max(axis=1)
    return int(passes.sum() - np.count_nonzero(passes))


class Pointer(NamedTuple):
    """An address operand. `space` is None for a generic address."""

    base: Slot
    offset: int
    space: str | None

    def addresses(self, block: Block, threads: Array) -> Array:
        block.require_defined(self.base, threads, "makes an address from")
        addresses = block.get(self.base)[threads]
        # The sum wraps at the register's width.
        addresses += self.offset % (1 << self.base.type.bits)
        return addresses.astype(np.int64) + _window(self.space)


class Piece(NamedTuple):
    """The part of an instruction's accesses that falls in one region."""

    block: Block
    instruction: Instruction
    region: Region
    threads: Array
    addresses: Array
    places: Places
    home: Block
    """The block whose memory it is. `addresses` are as that block sees them."""
    chosen: Array | slice
    """Which of the instruction's accesses these are."""
    engine: Engine | None = None

    def through(self, engine: Engine) -> Piece:
        return self._replace(engine=engine)

    def read(self, scope: str | None = None) -> tuple[Array, Array | None]:
        self.record(None, scope)
        return self.peek()

    def peek(self) -> tuple[Array, Array | None]:
        """The bytes, and their undefined bits if there are any."""
        undefined = None if self.region.undefined is None else self.places.take(self.region.undefined)
        is_spoilt = undefined is not None and np.count_nonzero(undefined)
        return self.places.take(self.region.data), undefined if is_spoilt else None

    def write(self, data: Array, undefined: Array | None, scope: str | None = None) -> Access | None:
        region = self.region
        access = self.record(changed := self.places.take(region.data) != data, scope)
        self.places.put(region.data, data)
        if region.undefined is not None:
            self.places.put(region.undefined, 0 if undefined is None else undefined)
        if access and scope is None and np.count_nonzero(lost := self.places.take(region.data) != data):
            loser = int(lost.any(axis=1).argmax())
            rivals = (self.addresses == self.addresses[loser]) & (data != data[loser]).any(axis=1)
            raise self._race_error(access, Race(int(rivals.argmax()), access, loser))
        self.block.launch.changes += bool(np.count_nonzero(changed))
        return access

    def record(self, changed: Array | None, scope: str | None) -> Access | None:
        """Check for races a read, or a write that gives the `changed` bytes new values."""
        block, region, writes = self.block, self.region, changed is not None
        if writes and not region.data.flags.writeable:
            message = f"{block.name_thread(self.threads[0])} writes to {region.name}, which is read-only"
            raise SimulationError(message, kind="out_of_bounds")
        self._count()
        if region.shadow is None:
            return None
        timeline, engine, count = block.cluster.timeline, self.engine, len(self.threads)
        actors, now = self.threads + block.ordering.first, timeline.now
        times = np.full(count, IN_FLIGHT if engine and engine.agent is None else now)
        if engine and engine.agent is not None:
            actors = np.full(count, engine.agent)
        access = Access(
            self.instruction.span, block.index, timeline.cluster, self.threads, self.addresses,
            self.places.size_bytes, writes, scope, engine, actors, times, now, IN_FLIGHT if engine else now,
        )  # fmt: skip
        # A block may learn that an atomic has reached it from the value alone.
        if self.home is not block and not (scope and writes):
            self.visit(actors)
        if race := region.shadow.record(access, self.places, changed, block.ordering):
            raise self._race_error(access, race)
        return access

    def visit(self, actors: Array) -> None:
        """Note an access to another block, which must not exit before it."""
        now, span = self.block.cluster.timeline.now, self.instruction.span
        for actor, thread in dict(zip(actors.tolist(), self.threads.tolist(), strict=True)).items():
            self.home.visits[actor] = Visit(now, span, self.block.index, thread)

    def _count(self) -> None:
        if self.region.space == "global":
            sectors = (self.addresses - self.region.base // SECTOR_BYTES * SECTOR_BYTES) // SECTOR_BYTES
            self.instruction.global_sectors += len(set((sectors * WARP + self.threads // WARP).tolist()))
        elif self.region.space == "shared" and not (self.engine and self.engine.has_own_proxy):
            # Only the pattern matters, and most loops repeat theirs.
            unit = max(self.places.size_bytes, BANK_BYTES)
            units = self.addresses // unit
            pattern = self.threads.astype(np.int64).tobytes(), (units - units[0]).tobytes()
            self.instruction.bank_conflicts += _bank_conflicts(*pattern, unit)

    def _race_error(self, access: Access, race: Race) -> SimulationError:
        earlier, i = race.earlier, race.earlier_index
        offset = max(access.addresses[race.later_index], earlier.addresses[i]) - self.region.base
        other = self.block.launch.name_thread(earlier.block, earlier.threads[i])
        part = f"{other} {'writes' if earlier.writes else 'reads'} it"
        if race.lacks_only_proxy_fence:
            part += ", and no proxy fence lies between the two"
            hint = "put fence.proxy.async after the write, and before the barrier that follows it"
        elif earlier.engine and (earlier.times[i] == IN_FLIGHT or earlier.engine.agent is not None):
            part += f" with {earlier.engine.name} that has not been waited for"
            hint = earlier.engine.advice
        else:
            part += ", and nothing orders the two"
            hint = "put a barrier between them"
            if earlier.cluster != access.cluster:
                hint = "blocks run in any order: use atomics, with release and acquire to pass other data"
            elif earlier.block != access.block:
                hint = "put a cluster barrier between them, or an mbarrier"
            elif earlier is access:
                hint = "let one thread write it, or use an atomic"
        place = name_byte(self.block, self.region, offset, access.span)
        place += f" in block {self.home.index}" * (self.home is not self.block)
        return SimulationError(
            f"race: {self.block.name_thread(access.threads[race.later_index])} "
            f"{'writes' if access.writes else 'reads'} {place}"
            + (f" with {access.engine.name}" if access.engine else ""),
            kind="race",
            hint=hint,
            related=[(earlier.span, part)],
        )


def locate(
    block: Block,
    instruction: Instruction,
    pointer: Pointer,
    threads: Array,
    size_bytes: int,
    alignment: int = 0,
) -> Iterator[Piece]:
    addresses = pointer.addresses(block, threads)
    return locate_addresses(block, instruction, pointer.space, threads, addresses, size_bytes, alignment)


def locate_addresses(
    block: Block,
    instruction: Instruction,
    space: str | None,
    threads: Array,
    addresses: Array,
    size_bytes: int,
    alignment: int = 0,
) -> Iterator[Piece]:
    """Split accesses by region, checking their bounds and alignment."""
    alignment = alignment or size_bytes
    for chosen, home, region, where in _split(block, space, threads, addresses, size_bytes):
        who, offsets = threads[chosen], where - region.base
        if int(np.bitwise_or.reduce(where)) % alignment:
            i = (where % alignment != 0).argmax()
            place = name_byte(block, region, offsets[i], instruction.span)
            raise SimulationError(
                f"{block.name_thread(who[i])} accesses {place}, "
                f"whose address is not a multiple of {alignment}",
                kind="misaligned",
                hint="align the data, or use a narrower access",
            )
        if region.space == "local":
            offsets = offsets + who * region.size_bytes
        yield Piece(block, instruction, region, who, where, Places(offsets, size_bytes), home, chosen)


def _split(
    block: Block, space: str | None, threads: Array, addresses: Array, size_bytes: int
) -> Iterator[tuple[Array | slice, Block, Region, Array]]:
    """Which accesses fall in each region, the block that has it, and their addresses there."""
    if not block.regions:
        raise _out_of_bounds(block, space, threads[0], int(addresses[0]), size_bytes)
    low, high = int(addresses[addresses.argmin()]), int(addresses[addresses.argmax()]) + size_bytes
    region = block.regions[bisect_right(block.bases, low) - 1]
    if region.holds(low, high) and _reaches(space, region):
        yield slice(None), block, region, addresses
        return
    if pages := _host_pages(block, space, addresses, size_bytes):
        for page in pages:
            chosen = addresses // _PAGE_BYTES == page.base // _PAGE_BYTES
            yield chosen, block, page, addresses[chosen]
        return
    marks = addresses - WINDOWS["shared"] >> RANK_SHIFT
    marks[(marks < 0) | (marks > _FARTHEST_MARK)] = 0
    addresses = addresses - (marks << RANK_SHIFT)
    owners = np.maximum(np.searchsorted(block.bases, addresses, "right") - 1, 0)
    for mark, owner in sorted(set(zip(marks.tolist(), owners.tolist(), strict=True))):
        chosen = (marks == mark) & (owners == owner)
        who, where = threads[chosen], addresses[chosen]
        home = _visited(block, space, who[0], mark - 1) if mark else block
        region = home.regions[owner]
        outside = (where < region.base) | (where > region.base + region.size_bytes - size_bytes)
        if outside.any() or not _reaches(space, region):
            i = outside.argmax()
            raise _out_of_bounds(block, space, who[i], int(where[i]), size_bytes)
        yield chosen, home, region, where


def _host_pages(block: Block, space: str | None, addresses: Array, size_bytes: int) -> list[Region]:
    """The pages of the host's own memory that hold all of these accesses, if any do."""
    launch = block.launch
    if (
        not launch.host_memory
        or space not in (None, "global")
        or (addresses % _PAGE_BYTES + size_bytes > _PAGE_BYTES).any()
    ):
        return []
    bases = np.unique(addresses // _PAGE_BYTES * _PAGE_BYTES).tolist()
    for base in set(bases) - launch.host_pages.keys():
        data = launch.host_memory(base, _PAGE_BYTES)
        if data is None:
            return []
        shadow = Shadow(_PAGE_BYTES, is_shared=False)
        launch.host_pages[base] = Region(
            f"the page at {base:#x}", "global", base, _PAGE_BYTES, data, None, shadow
        )
    return [launch.host_pages[base] for base in bases]


def _reaches(space: str | None, region: Region) -> bool:
    return space is None or space.startswith(region.space)


def _visited(block: Block, space: str | None, thread: int, rank: int) -> Block:
    blocks = block.cluster.blocks
    if rank >= len(blocks):
        problem = (
            f"rank {rank}{' or more' * (rank + 1 == _FARTHEST_MARK)}, outside its cluster of {len(blocks)}"
        )
        hint = "check the rank, and the size of the cluster at the launch"
    elif space not in (None, "shared::cluster"):
        problem, hint = f"rank {rank} as if it were its own", "use .shared::cluster, or a generic address"
    elif not blocks[rank].live_count:
        problem, hint = f"block {blocks[rank].index}, which has exited", EXIT_HINT
    else:
        return blocks[rank]
    message = f"out of bounds: {block.name_thread(thread)} accesses the shared memory of {problem}"
    raise SimulationError(message, kind="out_of_bounds", hint=hint)


def map_to_rank(addresses: Array, ranks: Array, own_rank: int) -> Array:
    """The same places in the shared memory of other blocks. A wrong rank is a fault only when it is used."""
    marks = np.where(ranks == own_rank, 0, np.minimum(ranks, _FARTHEST_MARK - 1).astype(np.int64) + 1)
    return np.asarray(addresses.astype(np.int64) & ~(0xFF << RANK_SHIFT) | marks << RANK_SHIFT)


def _out_of_bounds(
    block: Block, space: str | None, thread: int, address: int, size_bytes: int
) -> SimulationError:
    def distance(region: Region) -> int:
        return max(region.base - address, address - region.base - region.size_bytes)

    regions = [region for region in block.regions if _reaches(space, region)]
    nearest = min(regions, key=distance, default=None)
    if nearest and distance(nearest) < 1 << 36:
        place = f"byte {address - nearest.base} of {nearest.name}, which has {nearest.size_bytes}"
    else:
        relative = (address - _window(space)) % 2**64
        place = f"the {space or 'generic'} address {relative:#x}, where there is no memory"
    return SimulationError(
        f"out of bounds: {block.name_thread(thread)} accesses {size_bytes} bytes at {place}",
        kind="out_of_bounds",
        hint="check the index and its guard, and the sizes given at the launch",
    )
