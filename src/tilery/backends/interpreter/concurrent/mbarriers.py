"""Barriers in shared memory, with their phases, arrivals and bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilery.backends.interpreter import pointers
from tilery.backends.interpreter.concurrent.clocks import NEVER, Event, joined
from tilery.backends.interpreter.concurrent.team import Member, Wait
from tilery.backends.interpreter.concurrent.watch import Transfer, Watch, visit
from tilery.backends.interpreter.state import Block
from tilery.errors import KernelError, Span, quote
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Scope, Var


class Incoming(NamedTuple):
    """Copies that the barrier will hear of. They land when a wait needs them to, and no sooner."""

    transfers: Sequence[Transfer]
    threads: Array
    clock: Array
    size_bytes: int = 0
    arrivals: int = 0


class Mbarrier:
    def __init__(self, name: str, owner: Member, count: int, initialised: Array) -> None:
        self.name, self.owner, self.count, self.initialised = name, owner, count, initialised
        self.actor = owner.cluster.clocks.new_actor()
        self.phase = self.arrivals = self.expected_bytes = self.landed_bytes = 0
        self.incoming: list[Incoming] = []
        # What has been released to the present phase, and to those that are complete.
        self._gathered = self.completed = NEVER

    def expect(self, size_bytes: int) -> None:
        self.expected_bytes += size_bytes
        self._settle()

    def arrive(self, arrivals: int, clock: Array) -> None:
        while arrivals:
            if self.arrivals == self.count:
                self.land_until(self.phase + 1)
            if self.arrivals == self.count:
                raise KernelError(
                    f"this arrives at {self.name} once too often: {self.state()}",
                    kind="deadlock",
                    hint="check the barrier's count, which is of threads, and the bytes that it expects",
                )
            taken = min(arrivals, self.count - self.arrivals)
            self.arrivals, arrivals = self.arrivals + taken, arrivals - taken
            self._gathered = joined(self._gathered, clock)
            self._settle()

    def _settle(self) -> None:
        if self.arrivals == self.count and self.landed_bytes == self.expected_bytes:
            self.phase += 1
            self.arrivals = self.expected_bytes = self.landed_bytes = 0
            self.completed = self._gathered

    def land_until(self, phase: int) -> None:
        clocks = self.owner.cluster.clocks
        while self.incoming and self.phase < phase:
            copies = self.incoming.pop(0)
            for transfer in copies.transfers:
                transfer.threads = transfer.threads & ~copies.threads
                if not transfer.threads.any():
                    transfer.land(Event(transfer.span, barrier=self.name), self.actor)
            own = np.zeros(self.actor + 1, np.int32)
            own[-1] = clocks.now
            self._gathered = joined(joined(self._gathered, copies.clock), own)
            self.landed_bytes += copies.size_bytes
            self._settle()
            self.arrive(copies.arrivals, NEVER)

    def state(self) -> str:
        text = f"its phase {self.phase} has {self.arrivals} of {self.count} arrivals"
        if self.expected_bytes or self.landed_bytes:
            text += f", and {self.landed_bytes} bytes have landed where {self.expected_bytes} are expected"
        return text


def _places(
    block: Block, member: Member, addresses: Array
) -> Iterator[tuple[tuple[Var, int, int], str, Array]]:
    """The key and the name of each barrier at `addresses`, with the running threads that name it."""
    for address in np.unique(addresses):
        places = pointers.resolve(block, address[None], "the barrier", 8, 8)
        watch = places.storage.history
        if places.owner.scope is not Scope.SHARED or not isinstance(watch, Watch):
            raise pointers.fault(f"the barrier is in {places.owner.scope} memory", "allocate it as shared")
        rank, cell = int(places.slots[0]), int(places.offsets[0])
        threads = member.running.copy()
        threads[member.running] = addresses == address
        yield (
            (places.owner.data, rank, cell),
            watch.view.element_name(cell) + member.cluster.members[rank].suffix,
            threads,
        )


def _require_own(member: Member, rank: int, name: str) -> None:
    if rank != member.rank:
        raise pointers.fault(
            f"block {member.rank} can only arrive at {name}",
            "initialise a barrier, and wait on it, in its own block",
        )


def initialise(block: Block, member: Member, addresses: Array, counts: Array) -> None:
    cluster = member.cluster
    for key, name, threads in _places(block, member, addresses):
        _require_own(member, key[1], name)
        count = int(counts[threads[member.running]][0])
        if count < 1:
            raise pointers.fault(f"{name} is given a count of {count}", "give it 1 or more")
        stamp = cluster.clocks.stamp(member.actors(threads)[0], member.event(block.span))
        cluster.mbarriers[key] = Mbarrier(name, member, count, stamp)


def find(
    block: Block, member: Member, addresses: Array, may_be_remote: bool
) -> Iterator[tuple[Mbarrier, Array]]:
    """Each barrier at `addresses`, which are those of the running threads, with the threads that name it."""
    cluster = member.cluster
    for key, name, threads in _places(block, member, addresses):
        if not may_be_remote:
            _require_own(member, key[1], name)
        barrier, actors = cluster.mbarriers.get(key), member.actors(threads)
        if barrier is None or not cluster.clocks.is_behind(barrier.initialised, actors).all():
            span = cluster.clocks.event_of(barrier.initialised).span if barrier else None
            raise _uninitialised(name, span, is_remote=key[1] != member.rank)
        if barrier.owner is not member and cluster.is_thread_level:
            visit(barrier.owner, cluster.clocks.stamp(actors, member.event(block.span)), name.split("[")[0])
        yield barrier, threads


def _uninitialised(name: str, span: Span | None, is_remote: bool) -> KernelError:
    problem = (
        f"no barrier orders its initialisation{quote(span)} before this"
        if span
        else "it is not initialised yet"
    )
    sync = "T.cuda.cluster_sync()" if is_remote else "T.cuda.cta_sync()"
    return KernelError(
        f"this uses the mbarrier {name}, but {problem}",
        kind="uninitialized",
        hint=f"call T.ptx.mbarrier.init in one thread of its block, and then {sync}",
    )


def wait(block: Block, member: Member, addresses: Array, parities: Array) -> Wait:
    odd = member.running.copy()
    odd[member.running] = parities & 1 != 0
    wanted = [
        (barrier, parity, some)
        for barrier, threads in find(block, member, addresses, may_be_remote=False)
        for parity, some in enumerate((threads & ~odd, threads & odd))
        if some.any()
    ]

    def poll(waiting: Array) -> Array:
        passing = np.zeros_like(waiting)
        for barrier, parity, threads in wanted:
            if (barrier.incoming or barrier.phase % 2 != parity) and (threads & waiting).any():
                barrier.land_until(barrier.phase + (barrier.phase % 2 == parity))
                if barrier.phase % 2 != parity:
                    member.acquire(threads & waiting, barrier.completed)
                    passing |= threads & waiting
        return passing

    def describe(waiting: Array) -> str:
        barrier, parity, _ = next(each for each in wanted if (each[2] & waiting).any())
        return f"{barrier.name} to complete a phase of parity {parity}, but {barrier.state()}"

    return Wait(poll, describe, is_likely_cause=True)


def check_drained(member: Member) -> None:
    """A block of a thread-level launch has ended, so no copy may be on its way there."""
    for barrier in member.cluster.mbarriers.values():
        for copies in barrier.incoming if barrier.owner is member else ():
            if copies.size_bytes:
                raise KernelError(
                    f"this copy completes on {barrier.name}, but its block may have exited by then",
                    kind="out_of_bounds",
                    hint="have that block wait on the barrier before it ends",
                    span=copies.transfers[0].span,
                )
