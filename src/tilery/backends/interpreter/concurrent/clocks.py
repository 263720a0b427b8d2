"""Which accesses are ordered before which, by vector clocks.

An actor is a thread of a thread-level launch, a warp of any other, or an mbarrier, which stands for the
copies that complete on it. Every access takes a tick of one counter, its time. A stamp is a time and an
actor.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilery.errors import Span
from tilery.ir.evaluate import Array

_TIME_SHIFT = 16
# Set in the stamp of a cell to which unordered actors stored the same bits.
AGREED = 1 << 15


class Event(NamedTuple):
    span: Span | None
    in_role: bool = False
    barrier: str = ""  # the mbarrier that it completed on


def actors_of(stamps: Array) -> Array:
    return stamps & AGREED - 1


def joined(a: Array, b: Array) -> Array:
    """The later of two clocks, for each actor. The shorter was made before some actors were."""
    if len(a) < len(b):
        a, b = b, a
    result = a.copy()
    np.maximum(result[: len(b)], b, out=result[: len(b)])
    return result


NEVER: Array = np.zeros(0, np.int32)


class Clocks:
    """Those of one cluster. `known[a, b]` is the time before which all that `b` did is behind `a`.

    Times count from `start` within stamps, so those that an earlier cluster left are negative here.
    """

    def __init__(self, actor_count: int, start: int) -> None:
        self.known = np.zeros((actor_count, actor_count), np.int32)
        self.start = start
        self.events: list[Event] = []
        self._next_actor = actor_count

    @property
    def now(self) -> int:
        return len(self.events)

    def new_actor(self) -> int:
        """One that only others learn of."""
        if self._next_actor == self.known.shape[1]:
            self.known = np.pad(self.known, ((0, 0), (0, 32)))
        self._next_actor += 1
        return self._next_actor - 1

    def stamp(self, actors: Array | int, event: Event) -> Array:
        self.events.append(event)
        return np.asarray((self.start + self.now - 1) << _TIME_SHIFT | np.asarray(actors, np.int64))

    def times_of(self, stamps: Array) -> Array:
        return (stamps >> _TIME_SHIFT) - self.start

    def event_of(self, stamp: Array) -> Event:
        return self.events[int(self.times_of(stamp))]

    def is_behind(self, stamps: Array, actors: Array | int) -> Array:
        """Whether each of `stamps` is ordered before what `actors` do now."""
        earlier = actors_of(stamps)
        known = self.known[actors, np.minimum(earlier, self.known.shape[1] - 1)]
        return np.asarray((known > self.times_of(stamps)) | (earlier == actors))

    def release(self, actors: Array) -> Array:
        """A clock for all that `actors` have done or have behind them."""
        clock: Array = self.known[actors].max(axis=0)
        clock[actors] = self.now
        return clock

    def acquire(self, actors: Array, clock: Array) -> None:
        self.known[actors, : len(clock)] = np.maximum(self.known[actors, : len(clock)], clock)

    def meet(self, actors: Array) -> None:
        self.known[actors] = self.release(actors)
