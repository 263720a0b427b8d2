"""Happens-before: which accesses each thread is sure to come after.

A cluster has one time, which ticks at each synchronisation. An access is stamped with that time and its
actor: a thread, or the agent that reports the end of an asynchronous operation. A thread comes after what is
stamped earlier than its vector clock says, and what it has `heard` through release and acquire. Threads that
synchronise together share one clock.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from tilery.ptxsim.scalars import Array

IN_FLIGHT = np.iinfo(np.int64).max
"""The time of an asynchronous access that nobody has waited for."""

ORDERED, SHARED_PROXY, GLOBAL_PROXY, PASSED = range(4)
"""The rows of a clock: accesses that are ordered; those that a proxy fence has also shown to the asynchronous
proxy; and those that are merely known to be over, as after a relaxed barrier."""
PROXIES = {"shared": SHARED_PROXY, "global": GLOBAL_PROXY}
_SPARE_ACTORS = 32


def _widen(clock: Array, actors: int) -> Array:
    missing = actors - clock.shape[-1]
    return np.pad(clock, [(0, 0)] * (clock.ndim - 1) + [(0, missing)]) if missing > 0 else clock


def _latest(a: Array, b: Array) -> Array:
    return np.asarray(np.maximum(_widen(a, b.shape[-1]), _widen(b, a.shape[-1])))


@dataclass(eq=False)
class History:
    """What a release passes on. It is a graph, as most are never asked about and joining clocks is slow."""

    parents: tuple[History, ...]
    cluster: int = -1
    known: Array | None = None
    actor: int = 0
    time: int = 0

    @cached_property
    def clocks(self) -> dict[int, Array]:
        """For each cluster, the time of each actor before which its accesses are part of this history."""
        clocks: dict[int, Array] = {}
        seen, stack = {self}, [self]
        while stack:
            node = stack.pop()
            if node.known is not None:
                clock = clocks[node.cluster] = _latest(clocks.get(node.cluster, node.known), node.known)
                clock[node.actor] = max(clock[node.actor], node.time)
            stack += [parent for parent in node.parents if parent not in seen]
            seen.update(node.parents)
        return clocks


def _join(histories: Iterable[History | None]) -> History | None:
    parents = tuple({history for history in histories if history})
    return History(parents) if len(parents) > 1 else parents[0] if parents else None


class News(NamedTuple):
    """What threads bring to a barrier, and take from it."""

    clock: Array
    history: History | None = None

    def join(self, other: News | None) -> News:
        if other is None:
            return self
        return News(_latest(self.clock, other.clock), _join([self.history, other.history]))


Releases = dict[tuple[int, object], History | None]
"""What was released at an address, and to which audience: a block, a cluster or the whole grid."""


class Timeline:
    """A cluster's time and actors: its threads, then the `cp.async` unit of each, then the other agents."""

    def __init__(self, cluster: int, threads: int, releases: Releases) -> None:
        self.cluster, self.threads, self.releases = cluster, threads, releases
        self.now = 0
        self.actors = 2 * threads + _SPARE_ACTORS
        self.agents: dict[object, int] = {}

    def tick(self) -> int:
        self.now += 1
        return self.now

    def agent(self, key: object) -> int:
        actor = self.agents.setdefault(key, 2 * self.threads + len(self.agents))
        self.actors += _SPARE_ACTORS * (actor == self.actors)
        return actor

    def blank(self) -> Array:
        return np.zeros((PASSED + 1, self.actors), np.int32)

    def completion(self, actors: Array | int) -> News:
        """The news that all that these agents have begun is complete."""
        clock = self.blank()
        clock[ORDERED, actors] = clock[PASSED, actors] = self.tick()
        return News(clock)


class Ordering:
    """What the threads of one block know. Their actors start at `first`."""

    def __init__(self, timeline: Timeline, block: int, first: int, width: int) -> None:
        self.timeline, self.block, self.first, self.width = timeline, block, first, width
        self.floor = 0
        """The time of the last barrier of the whole block."""
        self.clocks = [timeline.blank()]
        self.views = np.zeros(width, np.int64)
        """Which of the clocks each thread has."""
        self.proxy_fences = np.zeros((PASSED + 1, width), np.int32)
        self.heard: dict[int, History | None] = {}
        # By thread and audience: what its last fence lets it release, and what its next will acquire.
        self.fenced: Releases = {}
        self.observed: Releases = {}

    def _groups(self, threads: Array) -> Iterator[tuple[Array | slice, Array]]:
        """Each clock that some of `threads` have, and which of them."""
        views = self.views[threads]
        distinct = np.flatnonzero(np.bincount(views)).tolist() if len(self.clocks) > 1 else [0]
        for view in distinct:
            chosen = slice(None) if len(distinct) == 1 else views == view
            yield chosen, _widen(self.clocks[view], self.timeline.actors)

    def _adopt(self, threads: Array, clock: Array) -> None:
        if not (self.clocks[-1].shape == clock.shape and np.array_equal(self.clocks[-1], clock)):
            self.clocks.append(clock)
        self.views[threads] = len(self.clocks) - 1

    def _forget_unused_clocks(self) -> None:
        if len(self.clocks) > self.width:
            used, self.views = np.unique(self.views, return_inverse=True)
            self.clocks = [self.clocks[view] for view in used]

    def comes_after(
        self, threads: Array, cluster: int, actors: Array, times: Array, row: int = ORDERED
    ) -> Array:
        """Whether each of `threads` comes after the access by `actors` of `cluster` at `times`."""
        if cluster == self.timeline.cluster:
            own_limit = IN_FLIGHT if row in (ORDERED, PASSED) else self.proxy_fences[row, threads]
            ordered: Array = (threads + self.first == actors) & (times < own_limit)
            for chosen, clock in self._groups(threads):
                ordered[chosen] |= times[chosen] < clock[row][actors[chosen]]
        else:
            ordered = np.zeros(len(threads), bool)
        if self.heard:
            for i in np.flatnonzero(~ordered):
                history = self.heard.get(threads[i])
                if history and actors[i] < len(clock := history.clocks.get(cluster, self.views[:0])):
                    ordered[i] = times[i] < clock[actors[i]]
        return ordered

    def have_passed(self, threads: Array, actor: int, time: int) -> Array:
        """Whether each of `threads` knows that `actor` of this cluster has got beyond `time`."""
        stamps = np.full(len(threads), actor), np.full(len(threads), time)
        return self.comes_after(threads, self.timeline.cluster, *stamps, PASSED)

    def synchronise_all(self) -> None:
        clock, history = self.announce(np.arange(self.width))
        self.floor, self.clocks = self.timeline.now, [clock]
        self.views[:] = 0
        if history:
            self.heard = dict.fromkeys(range(self.width), history)

    def announce(self, threads: Array, releases: bool = True) -> News:
        """What `threads` bring to a barrier. A relaxed arrival releases only what a fence has."""
        clock = reduce(np.maximum, (clock for _, clock in self._groups(threads))).copy()
        actors = threads + self.first
        clock[:, actors] = np.maximum(clock[:, actors], self.proxy_fences[:, threads])
        clock[ORDERED, actors] = clock[PASSED, actors] = self.timeline.tick()
        if releases:
            return News(clock, _join(map(self.heard.get, threads.tolist())) if self.heard else None)
        clock[:PASSED] = 0
        return News(clock, _join(self.fenced.get((thread, self.block)) for thread in threads.tolist()))

    def learn(self, threads: Array, news: News, acquires: bool = True) -> None:
        """Take `news` from a barrier. After a relaxed wait, the thread's next fence acquires it."""
        clock, history = news
        if not acquires:
            later = History((history,) if history else (), self.timeline.cluster, clock[ORDERED])
            for thread in threads.tolist():
                self.observed[thread, self.block] = _join([self.observed.get((thread, self.block)), later])
            clock, history = clock * (np.arange(PASSED + 1) == PASSED)[:, None], None
        for chosen, own in self._groups(threads):
            self._adopt(threads[chosen], _latest(own, clock))
        self._forget_unused_clocks()
        if history:
            for thread in threads.tolist():
                self.heard[thread] = _join([self.heard.get(thread), history])

    def fence_proxy(self, threads: Array, rows: list[int]) -> None:
        now = self.timeline.tick()
        for row in rows:
            self.proxy_fences[row, threads] = now
        for chosen, own in self._groups(threads):
            clock = own.copy()
            clock[rows] = own[ORDERED]
            self._adopt(threads[chosen], clock)
        self._forget_unused_clocks()

    def _audiences(self, scope: str) -> tuple[object, ...]:
        everyone = (self.block, ("cluster", self.timeline.cluster), None)
        return everyone[: ("cta", "cluster", "gpu").index(scope) + 1]

    def _histories(self, threads: Array) -> list[History]:
        now, cluster = self.timeline.tick(), self.timeline.cluster
        known = {view: self.clocks[view][ORDERED] for view in set(self.views[threads].tolist())}
        return [
            History(
                (heard,) if (heard := self.heard.get(thread)) else (),
                cluster,
                known[view],
                self.first + thread,
                now,
            )
            for thread, view in zip(threads.tolist(), self.views[threads].tolist(), strict=True)
        ]

    def fence(self, threads: Array, scope: str) -> None:
        audiences = self._audiences(scope)
        for thread in threads.tolist():
            observed = [self.observed.pop((thread, audience), None) for audience in audiences]
            if heard := _join([self.heard.get(thread), *observed]):
                self.heard[thread] = heard
        for thread, history in zip(threads.tolist(), self._histories(threads), strict=True):
            self.fenced.update({(thread, audience): history for audience in audiences})

    def observe(self, threads: Array, addresses: Array, scope: str, acquires: bool) -> None:
        """A strong read: it acquires at once, or else at the thread's next fence."""
        if not (releases := self.timeline.releases):
            return
        for audience in self._audiences(scope):
            for thread, address in zip(threads.tolist(), addresses.tolist(), strict=True):
                if history := releases.get((address, audience)):
                    if acquires:
                        self.heard[thread] = _join([self.heard.get(thread), history])
                    else:
                        self.observed[thread, audience] = _join(
                            [self.observed.get((thread, audience)), history]
                        )

    def publish(self, threads: Array, addresses: Array, scope: str, releases: bool, continues: bool) -> None:
        """A strong write. An atomic `continues` the releases before it, while a store replaces them."""
        released = self.timeline.releases
        if not (releases or self.fenced or (released and not continues)):
            return
        own = self._histories(threads) if releases else None
        for audience in self._audiences(scope):
            for i, (thread, address) in enumerate(zip(threads.tolist(), addresses.tolist(), strict=True)):
                history = own[i] if own else self.fenced.get((thread, audience))
                earlier = released.get((address, audience)) if continues else None
                released[address, audience] = _join([history, earlier])
