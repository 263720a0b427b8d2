"""The state of a running cluster, and of its blocks. A launch without clusters has clusters of one block."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilery.backends.interpreter.concurrent.clocks import NEVER, Clocks, Event
from tilery.backends.interpreter.memory import Storage
from tilery.backends.interpreter.values import Lanes
from tilery.errors import Span
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Launch, Region, Var
from tilery.ir.warps import WARP_SIZE

if TYPE_CHECKING:
    from tilery.backends.interpreter.concurrent.mbarriers import Mbarrier
    from tilery.backends.interpreter.concurrent.watch import Transfer


class Wait(NamedTuple):
    """Threads that cannot go on yet. Both functions take those that are still waiting."""

    poll: Callable[[Array], Array]  # gives those that now pass
    describe: Callable[[Array], str]  # completes "they wait for ..."
    is_likely_cause: bool = False
    advances: bool = True  # whether it ends a statement, or else comes ahead of one


def thread_names(threads: Array) -> str:
    numbers = np.flatnonzero(threads)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    listed = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"thread{'s' * (len(numbers) > 1)} {', '.join(listed[:4])}{' and more' * (len(listed) > 4)}"


class Cluster:
    def __init__(self, launch: Launch, start_time: int) -> None:
        self.is_thread_level = launch.thread_level
        self.thread_count = math.prod(launch.threads)
        self.threads_per_actor = 1 if launch.thread_level else WARP_SIZE
        self.actors_per_block = -(-self.thread_count // self.threads_per_actor)
        size = math.prod(launch.cluster)
        self.clocks = Clocks(size * self.actors_per_block, start_time)
        self.members = [Member(self, rank) for rank in range(size)]
        self.shared: dict[Var, Storage] = {}
        # By memory, rank and cell.
        self.mbarriers: dict[tuple[Var, int, int], Mbarrier] = {}
        self.transfers: list[Transfer] = []
        # What has been released by each round of the cluster's barrier, and by atomics.
        self.rounds: dict[int, Array] = defaultdict(lambda: NEVER)
        self.published = NEVER

    def actor_name(self, actor: int) -> str:
        rank, number = divmod(actor, self.actors_per_block)
        who = f"thread {number}" if self.is_thread_level else f"the role of thread {number * WARP_SIZE}"
        return who + self.members[rank].suffix


class Member:
    """A block. Sets of its threads are arrays of bools."""

    def __init__(self, cluster: Cluster, rank: int) -> None:
        self.cluster, self.rank = cluster, rank
        count = cluster.thread_count
        self.exited = np.zeros(count, bool)
        # The statement that is running: its threads, whether they are a role, and what it has begun.
        self.running = np.ones(count, bool)
        self.in_role = False
        self.transfer: Transfer | None = None
        # For each thread: the groups that it has closed, by the wait that is for them; its arrivals at the
        # cluster's barrier, and its waits there; and the time of its last fence for initialised mbarriers.
        self.groups: dict[str, Array] = defaultdict(lambda: np.zeros(count, np.int64))
        self.arrivals, self.departures, self.fenced = np.zeros((3, count), np.int64)
        self.gates: dict[Any, Any] = {}
        # The sources of multicasts that a lower rank has read, by the mask.
        self.multicasts: dict[int, deque[Region]] = defaultdict(deque)
        # The stamp of the last access that each actor of another block made to its memory.
        self.visits = np.zeros(len(cluster.clocks.known), np.int64)

    @property
    def suffix(self) -> str:
        return f" of block {self.rank}" if len(self.cluster.members) > 1 else ""

    def actors(self, threads: Array) -> Array:
        cluster = self.cluster
        numbers = np.flatnonzero(threads)
        if not cluster.is_thread_level:
            numbers = np.flatnonzero(np.bincount(numbers // WARP_SIZE))
        return numbers + self.rank * cluster.actors_per_block

    def actor_of_lanes(self, lanes: Lanes) -> Array:
        """Who makes each lane's access. For threads in lockstep it is the first of their warps."""
        first = self.rank * self.cluster.actors_per_block
        if self.cluster.is_thread_level and lanes.thread is not None:
            return lanes.thread.array + first
        return np.asarray(int(self.running.argmax()) // self.cluster.threads_per_actor + first)

    def event(self, span: Span | None) -> Event:
        return Event(span, self.in_role)

    def release(self, threads: Array) -> Array:
        return self.cluster.clocks.release(self.actors(threads))

    def acquire(self, threads: Array, clock: Array) -> None:
        self.cluster.clocks.acquire(self.actors(threads), clock)

    def meet(self, threads: Array) -> None:
        self.cluster.clocks.meet(self.actors(threads))
