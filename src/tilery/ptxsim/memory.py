"""Checked access to memory, and what it costs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilery.ptxsim.block import WARP, Block, Instruction, Slot
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.ordering import IN_FLIGHT
from tilery.ptxsim.races import Access, Race
from tilery.ptxsim.regions import WINDOWS, Region
from tilery.ptxsim.scalars import Array

BANK_BYTES, BANKS, SECTOR_BYTES = 4, 32, 32


class Pointer(NamedTuple):
    """An address operand. `space` is None for a generic address."""

    base: Slot
    offset: int
    space: str | None

    def addresses(self, block: Block, threads: Array) -> Array:
        block.require_defined(self.base, threads, "makes an address from")
        addresses = block.get(self.base)[threads].astype(np.int64) + self.offset
        if self.base.type.bits < 64:
            addresses &= 0xFFFFFFFF
        return addresses + WINDOWS[self.space or "global"]


class Piece(NamedTuple):
    """The part of an instruction's accesses that falls in one region."""

    block: Block
    instruction: Instruction
    region: Region
    threads: Array
    addresses: Array
    places: Array
    """Indices into the region's bytes, a row for each thread."""

    def read(self, scope: str | None = None) -> tuple[Array, Array | None]:
        """The bytes, and their undefined bits if there are any."""
        self.record(None, scope)
        undefined = None if self.region.undefined is None else self.region.undefined[self.places]
        return self.region.data[self.places], undefined if undefined is not None and undefined.any() else None

    def write(self, data: Array, undefined: Array | None, scope: str | None = None) -> Access | None:
        region = self.region
        access = self.record(changed := region.data[self.places] != data, scope)
        region.data[self.places] = data
        if region.undefined is not None:
            region.undefined[self.places] = 0 if undefined is None else undefined
        if access and scope is None and (lost := (region.data[self.places] != data).any(axis=1)).any():
            loser = int(lost.argmax())
            rivals = (self.addresses == self.addresses[loser]) & (data != data[loser]).any(axis=1)
            raise self._race_error(access, Race(int(rivals.argmax()), access, loser))
        self.block.launch.changes += bool(changed.any())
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
        now, span, size = block.ordering.now, self.instruction.span, self.places.shape[1]
        times = np.full(len(self.threads), now)
        access = Access(span, block.index, self.threads, self.addresses, size, writes, scope, times, now)
        if race := region.shadow.record(access, self.places, changed, block.ordering):
            raise self._race_error(access, race)
        return access

    def _count(self) -> None:
        if self.region.space == "global":
            sectors = (self.addresses - self.region.base // SECTOR_BYTES * SECTOR_BYTES) // SECTOR_BYTES
            self.instruction.global_sectors += len(set((sectors * WARP + self.threads // WARP).tolist()))
        elif self.region.space == "shared":
            # A wide access is served in phases, each of as many lanes as fill the banks once.
            unit = max(self.places.shape[1], BANK_BYTES)
            lanes = BANKS * BANK_BYTES // unit
            keys = np.unique((self.threads // lanes << 32) + (self.addresses - WINDOWS["shared"]) // unit)
            loads = np.bincount((keys >> 32) * lanes + keys % lanes, minlength=self.block.width)
            passes = loads.reshape(-1, lanes).max(axis=1)
            self.instruction.bank_conflicts += int(passes.sum() - np.count_nonzero(passes))

    def _race_error(self, access: Access, race: Race) -> SimulationError:
        earlier, i = race.earlier, race.earlier_index
        offset = max(access.addresses[race.later_index], earlier.addresses[i]) - self.region.base
        other = self.block.launch.name_thread(earlier.block, earlier.threads[i])
        part = f"{other} {'writes' if earlier.writes else 'reads'} it"
        if earlier.times[i] == IN_FLIGHT:
            part += " with a cp.async that it has not waited for"
            hint = "wait for the copy's group, and then pass a barrier if another thread made the copy"
        else:
            part += ", and nothing orders the two"
            hint = "put a barrier between them"
            if earlier.block != access.block:
                hint = "blocks run in any order: use atomics, with release and acquire to pass other data"
            elif earlier is access:
                hint = "let one thread write it, or use an atomic"
        return SimulationError(
            f"race: {self.block.name_thread(access.threads[race.later_index])} "
            f"{'writes' if access.writes else 'reads'} byte {offset} of {self.region.name}",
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
    if not block.regions:
        raise _out_of_bounds(block, space, threads[0], int(addresses[0]), size_bytes)
    owners = np.maximum(block.bases.searchsorted(addresses, "right") - 1, 0)
    distinct = set(owners.tolist())
    for owner in sorted(distinct):
        region = block.regions[owner]
        chosen = slice(None) if len(distinct) == 1 else owners == owner
        who, where = threads[chosen], addresses[chosen]
        offsets = where - region.base
        outside = (offsets < 0) | (offsets > region.size_bytes - size_bytes)
        if space not in (None, region.space) or outside.any():
            raise _out_of_bounds(
                block, space, who[outside.argmax()], int(where[outside.argmax()]), size_bytes
            )
        if (skewed := where % alignment != 0).any():
            raise SimulationError(
                f"{block.name_thread(who[skewed.argmax()])} accesses byte {offsets[skewed.argmax()]} of "
                f"{region.name}, whose address is not a multiple of {alignment}",
                kind="misaligned",
                hint="align the data, or use a narrower access",
            )
        if region.space == "local":
            offsets = offsets + who * region.size_bytes
        yield Piece(block, instruction, region, who, where, offsets[:, None] + np.arange(size_bytes))


def _out_of_bounds(
    block: Block, space: str | None, thread: int, address: int, size_bytes: int
) -> SimulationError:
    def distance(region: Region) -> int:
        return max(region.base - address, address - region.base - region.size_bytes)

    regions = [region for region in block.regions if space in (None, region.space)]
    nearest = min(regions, key=distance, default=None)
    if nearest and distance(nearest) < 1 << 36:
        place = f"byte {address - nearest.base} of {nearest.name}, which has {nearest.size_bytes}"
    else:
        relative = (address - WINDOWS[space or "global"]) % 2**64
        place = f"the {space or 'generic'} address {relative:#x}, where there is no memory"
    return SimulationError(
        f"out of bounds: {block.name_thread(thread)} accesses {size_bytes} bytes at {place}",
        kind="out_of_bounds",
        hint="check the index and its guard, and the sizes given at the launch",
    )
