"""Finds two accesses to the same byte, one of them a write, that happens-before does not order.

Each byte points at the last instruction of each class that touched it, and each instruction at the earlier
ones that it displaced and that may still matter. So no reader is forgotten, however many there are.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.ordering import Ordering
from tilery.ptxsim.scalars import Array


@dataclass(slots=True, eq=False)
class Access:
    """One instruction's accesses: `size_bytes`, naturally aligned, for each of `threads`."""

    span: Span
    block: int
    threads: Array
    addresses: Array
    size_bytes: int
    writes: bool
    scope: str | None
    """Whom an atomic or volatile access is atomic with: "cta" or "gpu"."""
    times: Array
    latest: int
    displaced: tuple[int, ...] = ()


class Race(NamedTuple):
    later_index: int
    earlier: Access
    earlier_index: int


def _distinct(numbers: Array) -> list[int]:
    low, high = int(numbers.min()), int(numbers.max())
    return [number for number in ([low] if low == high else np.unique(numbers).tolist()) if number]


class Shadow:
    """The past accesses to one region of memory."""

    def __init__(self, size_bytes: int, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.accesses: dict[int, Access] = {}
        self.last: dict[tuple[bool, bool], Array] = defaultdict(lambda: np.zeros(size_bytes, np.int32))

    def record(self, access: Access, places: Array, changed: Array | None, ordering: Ordering) -> Race | None:
        """Note `access` to the bytes `places`. `changed` marks those that a write gives a new value."""
        is_strong = access.scope == "gpu" or (self.is_shared and access.scope is not None)
        own_class = (access.writes, is_strong)
        tolerated: list[int] = []
        for (writes, strong), last in self.last.items():
            if (writes or access.writes) and not (strong and is_strong):
                found = self._search(_distinct(last[places]), access, changed if writes else None, ordering)
                if isinstance(found, Race):
                    return found
                if (writes, strong) == own_class:
                    tolerated = found
                elif access.writes and access.scope is None and not writes:
                    last[places] = 0
        last = self.last[own_class]
        access.displaced = tuple(tolerated if own_class == (True, False) else _distinct(last[places]))
        last[places] = number = len(self.accesses) + 1
        self.accesses[number] = access
        return None

    def _search(
        self, numbers: list[int], access: Access, changed: Array | None, ordering: Ordering
    ) -> Race | list[int]:
        """A race with one of the accesses, or else those that a later access could still race with."""
        tolerated, seen = [], set(numbers)
        is_idle = changed is not None and not changed.any()
        while numbers:
            earlier = self.accesses[number := numbers.pop()]
            if is_idle and earlier.block != access.block:
                tolerated.append(number)  # What it displaced stays within reach through it.
                continue
            is_settled = earlier.block == access.block and earlier.latest < ordering.floor
            if is_settled and (not earlier.displaced or (self.is_shared and not earlier.writes)):
                continue
            size = 1 << (max(access.size_bytes, earlier.size_bytes) - 1).bit_length()
            ours, theirs = np.nonzero((access.addresses // size)[:, None] == earlier.addresses // size)
            gaps = access.addresses[ours] - earlier.addresses[theirs]
            overlap = (gaps < earlier.size_bytes) & (gaps > -access.size_bytes)
            if not overlap.any():
                continue
            numbers += [displaced for displaced in earlier.displaced if displaced not in seen]
            seen.update(earlier.displaced)
            racing = overlap & ~ordering.comes_after(
                access.threads[ours], earlier.block, earlier.threads[theirs], earlier.times[theirs]
            )
            if racing.any() or (access.scope and not earlier.scope):
                tolerated.append(number)
            if access.scope and earlier.scope and access.block == earlier.block:
                continue
            if changed is not None and racing.any():
                offsets = gaps[:, None] + np.arange(access.size_bytes)
                racing &= (changed[ours] & (offsets >= 0) & (offsets < earlier.size_bytes)).any(axis=1)
            if racing.any():
                return Race(int(ours[racing.argmax()]), earlier, int(theirs[racing.argmax()]))
        return tolerated
