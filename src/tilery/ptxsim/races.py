"""Finds two accesses to the same byte, one of them a write, that happens-before does not order.

Each byte points at the last instruction of each class that touched it, and each instruction at the earlier
ones that it displaced and that may still matter. So no reader is forgotten, however many there are.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.ordering import ORDERED, PROXIES, Ordering
from tilery.ptxsim.scalars import Array

_FEW_PAIRS = 1 << 15


class Engine(NamedTuple):
    """What carries out an asynchronous access. With no `agent`, it is in flight until its thread waits."""

    name: str
    advice: str
    agent: int | None = None
    has_own_proxy: bool = True


@dataclass(slots=True, eq=False)
class Access:
    """One instruction's accesses: `size_bytes`, naturally aligned, for each of `threads`."""

    span: Span
    block: int
    cluster: int
    threads: Array
    addresses: Array
    size_bytes: int
    writes: bool
    scope: str | None
    """Whom an atomic or volatile access is atomic with: "cta", "cluster" or "gpu"."""
    engine: Engine | None
    actors: Array
    times: Array
    began: int
    latest: int
    """When the last of them ended, for a barrier of their block to order them."""
    displaced: tuple[int, ...] = ()
    is_plain: bool = False
    """Whether this and all that it displaced are synchronous accesses by one block."""
    needs_proxy_fence: bool = True

    @property
    def has_own_proxy(self) -> bool:
        return self.engine is not None and self.engine.has_own_proxy

    def is_atomic_with(self, other: Access) -> bool:
        if not (self.scope and other.scope and self.cluster == other.cluster):
            return False
        return self.block == other.block or "cta" not in (self.scope, other.scope)

    def precede(self, chosen: Array, threads: Array, ordering: Ordering, row: int = ORDERED) -> Array:
        """Whether each of the `chosen` accesses comes before what one of `threads` does now."""
        actors = self.actors[chosen]
        ordered = ordering.comes_after(threads, self.cluster, actors, self.times[chosen], row)
        if self.engine and not self.engine.has_own_proxy and self.engine.agent is None and not ordered.all():
            # An mbarrier can also tell that a thread's `cp.async` unit has got past a copy.
            units, times = actors + ordering.timeline.threads, np.full(len(actors), self.began)
            ordered |= ordering.comes_after(threads, self.cluster, units, times, row)
        return ordered


class Places:
    """A run of `size_bytes` at each of `offsets`, in an array with an element for each byte of a region."""

    __slots__ = ("offsets", "size_bytes")

    def __init__(self, offsets: Array, size_bytes: int) -> None:
        self.offsets, self.size_bytes = offsets, size_bytes

    def _runs(self, array: Array) -> Array:
        """Each run as one element, which NumPy indexes many times faster than a row."""
        count, step = len(array) - self.size_bytes + 1, array.itemsize
        return np.ndarray((count,), _opaque(self.size_bytes * step), array, 0, (step,))

    def take(self, array: Array) -> Array:
        return np.asarray(self._runs(array)[self.offsets].view(array.dtype).reshape(-1, self.size_bytes))

    def put(self, array: Array, rows: Array | int) -> None:
        runs = self._runs(array)
        if isinstance(rows, int):
            rows = np.full(self.size_bytes, rows, array.dtype)
        runs[self.offsets] = np.ascontiguousarray(rows, array.dtype).view(runs.dtype).ravel()


@functools.cache
def _opaque(size_bytes: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size_bytes))


class Race(NamedTuple):
    later_index: int
    earlier: Access
    earlier_index: int
    lacks_only_proxy_fence: bool = False


def _distinct(numbers: Array) -> list[int]:
    flat = numbers.ravel()
    return sorted({int(flat[0]), *flat[1:][flat[1:] != flat[:-1]].tolist()} - {0})


def _equal_pairs(a: Array, b: Array) -> tuple[Array, ...]:
    """Every `i` and `j` with `a[i] == b[j]`."""
    if len(a) * len(b) <= _FEW_PAIRS:
        return np.nonzero(a[:, None] == b)
    order = b.argsort(kind="stable")
    starts = b[order].searchsorted(a)
    counts = b[order].searchsorted(a, "right") - starts
    i = np.arange(len(a)).repeat(counts)
    return i, order[np.arange(len(i)) + (starts + counts - counts.cumsum())[i]]


class Shadow:
    """The past accesses to one region of memory."""

    def __init__(self, size_bytes: int, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.accesses: dict[int, Access] = {}
        self.last: dict[tuple[bool, bool], Array] = defaultdict(lambda: np.zeros(size_bytes, np.int32))

    def record(
        self, access: Access, places: Places, changed: Array | None, ordering: Ordering
    ) -> Race | None:
        """Note `access` to the bytes `places`. `changed` marks those that a write gives a new value."""
        is_strong = access.scope == "gpu" or (self.is_shared and access.scope is not None)
        own_class = (access.writes, is_strong)
        tolerated: list[int] = []
        for (writes, strong), last in self.last.items():
            if (writes or access.writes) and not (strong and is_strong):
                found = self._search(
                    _distinct(places.take(last)), access, changed if writes else None, ordering
                )
                if isinstance(found, Race):
                    return found
                if (writes, strong) == own_class:
                    tolerated = found
                elif access.writes and access.scope is None and not writes:
                    places.put(last, 0)
        last = self.last[own_class]
        access.displaced = tuple(tolerated if own_class == (True, False) else _distinct(places.take(last)))
        access.is_plain = not access.engine and all(
            earlier.is_plain and earlier.block == access.block
            for earlier in map(self.accesses.__getitem__, access.displaced)
        )
        places.put(last, number := len(self.accesses) + 1)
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
            needs_fence = access.has_own_proxy and earlier.writes and not earlier.has_own_proxy
            needs_fence &= earlier.needs_proxy_fence
            is_settled = earlier.block == access.block and earlier.latest < ordering.floor and not needs_fence
            if is_settled and (
                not earlier.displaced or (self.is_shared and earlier.is_plain and not earlier.writes)
            ):
                continue
            size = 1 << (max(access.size_bytes, earlier.size_bytes) - 1).bit_length()
            ours, theirs = _equal_pairs(access.addresses // size, earlier.addresses // size)
            gaps = access.addresses[ours] - earlier.addresses[theirs]
            overlap = (gaps < earlier.size_bytes) & (gaps > -access.size_bytes)
            if not overlap.any():
                continue
            numbers += [displaced for displaced in earlier.displaced if displaced not in seen]
            seen.update(earlier.displaced)
            threads = access.threads[ours]
            row = PROXIES["shared" if self.is_shared else "global"] if needs_fence else ORDERED
            racing = overlap & ~earlier.precede(theirs, threads, ordering, row)
            if racing.any() or (access.scope and not earlier.scope):
                tolerated.append(number)
            if access.is_atomic_with(earlier):
                continue
            if changed is not None and racing.any():
                offsets = gaps[:, None] + np.arange(access.size_bytes)
                racing &= (changed[ours] & (offsets >= 0) & (offsets < earlier.size_bytes)).any(axis=1)
            if racing.any():
                unordered = racing & ~earlier.precede(theirs, threads, ordering)
                i = (unordered if unordered.any() else racing).argmax()
                return Race(int(ours[i]), earlier, int(theirs[i]), not unordered.any())
        return tolerated
