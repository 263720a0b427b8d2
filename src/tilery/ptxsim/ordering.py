"""Happens-before: which accesses each thread is sure to come after.

A block has one clock, which ticks at each synchronisation. An access is stamped with its thread and that
time. A thread comes after all that is stamped before `floor` (the last barrier of the whole block), what
`known` adds for warp and partial barriers, and what it has `heard` through release and acquire.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilery.ptxsim.scalars import Array

IN_FLIGHT = np.iinfo(np.int64).max
"""The time of an asynchronous access that nobody has waited for."""


@dataclass(eq=False)
class History:
    """What a release passes on. It is a graph, as most are never asked about and joining clocks is slow."""

    parents: tuple[History, ...]
    block: int = -1
    known: Array | None = None
    thread: int = 0
    time: int = 0

    @cached_property
    def clocks(self) -> dict[int, Array]:
        """For each block, the time of each thread before which its accesses are part of this history."""
        clocks: dict[int, Array] = {}
        seen, stack = {self}, [self]
        while stack:
            node = stack.pop()
            if node.known is not None:
                clock = clocks[node.block] = np.maximum(clocks.get(node.block, 0), node.known)
                clock[node.thread] = max(clock[node.thread], node.time)
            stack += [parent for parent in node.parents if parent not in seen]
            seen.update(node.parents)
        return clocks


def _join(histories: Iterable[History | None]) -> History | None:
    parents = tuple({history for history in histories if history})
    return History(parents) if len(parents) > 1 else parents[0] if parents else None


Releases = dict[tuple[int, int | None], History | None]
"""What was released at an address: to one block, or with None to all of them."""


class Ordering:
    def __init__(self, block: int, width: int, releases: Releases) -> None:
        self.block, self.width, self.releases = block, width, releases
        self.now = self.floor = 0
        self.known: Array | None = None
        self.heard: dict[int, History | None] = {}
        # By thread and audience: what its last fence lets it release, and what its next will acquire.
        self.fenced: Releases = {}
        self.observed: Releases = {}

    def comes_after(self, threads: Array, block: int, others: Array, times: Array) -> Array:
        """Whether each of `threads` comes after the access by `others` of `block` at `times`."""
        ordered = np.zeros(len(threads), bool)
        if block == self.block:
            ordered = (times < self.floor) | (threads == others) & (times != IN_FLIGHT)
            if self.known is not None:
                ordered |= times < self.known[threads, others]
        if self.heard:
            for i in np.flatnonzero(~ordered):
                history = self.heard.get(threads[i])
                if history and block in history.clocks:
                    ordered[i] = times[i] < history.clocks[block][others[i]]
        return ordered

    def synchronise_all(self) -> None:
        self.now += 1
        self.floor, self.known = self.now, None
        if self.heard:
            self.heard = dict.fromkeys(range(self.width), _join(self.heard.values()))

    def announce(self, threads: Array) -> tuple[Array, History | None]:
        """What `threads` bring to a barrier."""
        self.now += 1
        clock = np.zeros(self.width, np.int64) if self.known is None else self.known[threads].max(axis=0)
        clock[threads] = self.now
        return clock, _join(map(self.heard.get, threads.tolist())) if self.heard else None

    def learn(self, threads: Array, news: tuple[Array, History | None]) -> None:
        clock, history = news
        if self.known is None:
            self.known = np.zeros((self.width, self.width), np.int64)
        self.known[threads] = np.maximum(self.known[threads], clock)
        if history:
            for thread in threads.tolist():
                self.heard[thread] = _join([self.heard.get(thread), history])

    def _audiences(self, scope: str) -> tuple[int | None, ...]:
        return (self.block,) if scope == "cta" else (self.block, None)

    def _histories(self, threads: Array) -> list[History]:
        self.now += 1
        floor = np.full(self.width, self.floor)
        return [
            History(
                (heard,) if (heard := self.heard.get(thread)) else (),
                self.block,
                floor if self.known is None else np.maximum(floor, self.known[thread]),
                thread,
                self.now,
            )
            for thread in threads.tolist()
        ]

    def fence(self, threads: Array, scope: str) -> None:
        audiences = self._audiences(scope)
        for thread in threads.tolist():
            observed = [self.observed.pop((thread, audience), None) for audience in audiences]
            self.heard[thread] = _join([self.heard.get(thread), *observed])
        for history in self._histories(threads):
            self.fenced.update({(history.thread, audience): history for audience in audiences})

    def observe(self, threads: Array, addresses: Array, scope: str, acquires: bool) -> None:
        """A strong read: it acquires at once, or else at the thread's next fence."""
        if not self.releases:
            return
        for audience in self._audiences(scope):
            for thread, address in zip(threads.tolist(), addresses.tolist(), strict=True):
                if history := self.releases.get((address, audience)):
                    if acquires:
                        self.heard[thread] = _join([self.heard.get(thread), history])
                    else:
                        self.observed[thread, audience] = _join(
                            [self.observed.get((thread, audience)), history]
                        )

    def publish(self, threads: Array, addresses: Array, scope: str, releases: bool, continues: bool) -> None:
        """A strong write. An atomic `continues` the releases before it, while a store replaces them."""
        if not (releases or self.fenced or (self.releases and not continues)):
            return
        own = self._histories(threads) if releases else None
        for audience in self._audiences(scope):
            for i, (thread, address) in enumerate(zip(threads.tolist(), addresses.tolist(), strict=True)):
                history = own[i] if own else self.fenced.get((thread, audience))
                earlier = self.releases.get((address, audience)) if continues else None
                self.releases[address, audience] = _join([history, earlier])
