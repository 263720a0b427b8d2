"""An mbarrier: a phase completes when no arrivals and no bytes are pending.

The barrier is the agent of the copies that report to it, so only a wait on it orders their accesses.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.block import Active, Block, Instruction, Slot, Wait, name_threads
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.memory import Piece, locate_addresses, name_byte
from tilery.ptxsim.ordering import PASSED, News
from tilery.ptxsim.races import Engine
from tilery.ptxsim.scalars import Array

SIZE_BYTES = 8
_LIMIT = 1 << 20
# What the object's memory holds, so that a store over it shows.
_SEAL = np.frombuffer(b"mbarrier", np.uint8)
_COPY_ADVICE = "wait on the copy's mbarrier first, with the right parity, and expect all of its bytes"


@dataclass
class _Phase:
    news: News
    arrivals: list[tuple[Array, int]] = field(default_factory=list)
    """The actors and the time of each."""
    deeds: Counter[tuple[Span, int, str]] = field(default_factory=Counter)
    """By line and block: how many arrivals were made, and bytes expected and copied."""
    has_copies: bool = False
    ended: int = -1


class _Use(NamedTuple):
    """The threads of one instruction that use one barrier."""

    barrier: Mbarrier
    threads: Array


def _table(block: Block) -> dict[int, Mbarrier]:
    return block.cluster.part((Mbarrier, block.rank), dict)


def _places(
    block: Block, instruction: Instruction, space: str | None, threads: Array, addresses: Array
) -> Iterator[Piece]:
    """A piece for each barrier that the threads name."""
    for address in sorted(set(addresses.tolist())):
        chosen = addresses == address
        (piece,) = locate_addresses(block, instruction, space, threads[chosen], addresses[chosen], SIZE_BYTES)
        if piece.region.space != "shared":
            message = f"{block.name_thread(piece.threads[0])} uses {piece.region.name} as an mbarrier"
            raise SimulationError(message, kind="out_of_bounds", hint="an mbarrier lies in shared memory")
        yield piece


def initialise(
    block: Block, instruction: Instruction, threads: Array, addresses: Array, counts: Array
) -> None:
    for piece in _places(block, instruction, "shared", threads, addresses):
        thread = piece.threads[0]
        if not 0 < counts[thread] < _LIMIT:
            message = f"{block.name_thread(thread)} gives an mbarrier a count of {counts[thread]}"
            raise SimulationError(message, kind="out_of_bounds", hint=f"a count is from 1 to {_LIMIT - 1}")
        if access := piece.write(np.tile(_SEAL, (len(piece.threads), 1)), None):
            access.needs_proxy_fence = False
        _table(block)[int(piece.addresses[0])] = Mbarrier(piece, int(counts[thread]))


def find(
    block: Block,
    instruction: Instruction,
    space: str | None,
    threads: Array,
    addresses: Array,
    visits: bool = True,
) -> Iterator[_Use]:
    """The barriers at `addresses`, each of which must be known to its threads to be initialised."""
    for piece in _places(block, instruction, space, threads, addresses):
        barrier, who = _table(piece.home).get(int(piece.addresses[0])), piece.threads
        if barrier is None:
            problem = "is not initialized"
        elif (piece.peek()[0] != _SEAL).any():
            problem = "has been overwritten"
        elif not (knows := block.ordering.have_passed(who, *barrier.birth)).all():
            problem, who = "may not be initialized yet", who[~knows]
        else:
            if visits and piece.home is not block:
                piece.visit(who + block.ordering.first)
            yield _Use(barrier, who)
            continue
        raise SimulationError(
            f"{block.name_thread(who[0])} uses an mbarrier that {problem}, at {_name(piece)}",
            kind="uninitialized",
            hint="run mbarrier.init, and then a barrier of every thread that uses it, in whichever block",
            related=[(barrier.span, "it is initialized here")] if barrier else [],
        )


def _name(piece: Piece) -> str:
    offset = piece.addresses[0] - piece.region.base
    name = name_byte(piece.home, piece.region, offset, piece.instruction.span)
    return name + f" in block {piece.home.index}" * (piece.home is not piece.block)


class Mbarrier:
    def __init__(self, piece: Piece, count: int) -> None:
        self.home, self.address, self.span = piece.home, int(piece.addresses[0]), piece.instruction.span
        self.name = f"the mbarrier at {_name(piece)}"
        self.timeline = timeline = self.home.cluster.timeline
        self.birth = int(piece.threads[0]) + self.home.ordering.first, timeline.now
        self.agent = timeline.agent((self.home.rank, self.address))
        self.expected = self.pending = count
        self.pending_bytes = self.bytes_in_flight = self.completed = 0
        self.phase = _Phase(News(timeline.blank()))
        self.past: deque[_Phase] = deque(maxlen=3)
        self.is_seen = True
        """Whether any thread has waited for the phase before this one."""
        self.sleepers: list[PhaseWait] = []
        self.delayed: list[PhaseWait] = []

    def invalidate(self) -> None:
        del _table(self.home)[self.address]

    def attach(self, news: News, is_copy: bool = False) -> None:
        """Have those who wait for this phase learn `news`."""
        self.phase.news = self.phase.news.join(news)
        self.phase.has_copies |= is_copy

    def arrive(self, block: Block, span: Span, threads: Array, count: int, drops: bool = False) -> None:
        if count > self.pending or not self.is_seen:
            when = f"which lacks only {self.pending} of its {self.expected}"
            if not self.is_seen:
                when = "whose last phase no thread has waited for"
            raise SimulationError(
                f"deadlock: {count} arrival{'s' * (count != 1)} by {name_threads(threads)} of block "
                f"{block.index} at {self.name}, {when}",
                kind="deadlock",
                hint="the count is of threads that arrive, and each phase is waited for before the next",
                related=self.history(),
            )
        self.pending, self.expected = self.pending - count, self.expected - count * drops
        self.phase.arrivals.append((threads + block.ordering.first, self.timeline.now - 1))
        self.phase.deeds[span, block.index, "makes {} arrival"] += count
        self._try_to_complete()

    def expect(self, block: Block, span: Span, size_bytes: int) -> None:
        self.pending_bytes += size_bytes
        self.phase.deeds[span, block.index, "expects {} byte"] += size_bytes
        if self.pending_bytes >= _LIMIT:
            message = f"{self.name} expects {self.pending_bytes} bytes, and can count only {_LIMIT - 1}"
            raise SimulationError(message, kind="out_of_bounds")

    def begin_copy(self, block: Block, span: Span, size_bytes: int, name: str = "a bulk copy") -> Engine:
        """Count the bytes of a copy, and give what its accesses go through."""
        self.bytes_in_flight += size_bytes
        self.phase.deeds[span, block.index, "copies {} byte"] += size_bytes
        self.phase.has_copies = True
        block.cluster.landings[self] = self._land
        return Engine(name, _COPY_ADVICE, self.agent)

    def _land(self) -> None:
        """All at once, so that a count which is right for only some of the copies never passes."""
        self.pending_bytes, self.bytes_in_flight = self.pending_bytes - self.bytes_in_flight, 0
        self._try_to_complete()

    def _try_to_complete(self) -> None:
        if self.pending or self.pending_bytes or self.bytes_in_flight:
            return
        self.phase.ended = self.timeline.now
        self.attach(self.timeline.completion(self.agent))
        self.past.append(self.phase)
        self.phase, self.pending, self.is_seen = _Phase(self.phase.news), self.expected, False
        self.completed += 1
        self.home.launch.changes += 1
        sleepers, self.sleepers, self.delayed = self.sleepers, self.delayed, []
        self._wake(sleepers)

    def _wake(self, waits: list[PhaseWait]) -> None:
        for wait in waits:
            del self.home.waits[wait]
            wait.wake(self.home, has_passed=True)

    def wait(self, wait: PhaseWait, is_over: bool) -> None:
        """A wait that is over, but tells its threads nothing new, is delayed for as long as others can run.

        A right parity passes however late it comes. A wrong one is then overtaken by the phase, and hangs.
        """
        block, threads = self.home, wait.active.threads
        if (
            is_over
            and self.past
            and not block.ordering.have_passed(threads, self.agent, self.past[-1].ended).all()
        ):
            wait.wake(block, has_passed=True)
            return
        block.waits[wait], block.asleep[threads] = wait, True
        (self.delayed if is_over else self.sleepers).append(wait)
        if is_over:
            # A producer rightly passes a fresh barrier, which counts its many consumers: it goes first.
            block.cluster.delays[self] = self.expected, self._end_delay

    def _end_delay(self) -> None:
        delayed, self.delayed = self.delayed, []
        self._wake(delayed)

    def pass_on(self, threads: Array, acquires: bool) -> None:
        """Let `threads` learn what a wait that has passed proves.

        A parity names every second phase. Unless they knew that the phase before the last was over, their
        wait could have passed two phases earlier.
        """
        self.is_seen, ordering = True, self.home.ordering
        if not self.completed:
            return
        if self.completed > 1 and not (knows := self._know_of(self.past[-2], threads)).all():
            if self.completed > 2:
                ordering.learn(threads[~knows], self.past[-3].news, acquires)
            threads = threads[knows]
        if len(threads):
            ordering.learn(threads, self.past[-1].news, acquires)

    def _know_of(self, phase: _Phase, threads: Array) -> Array:
        ordering = self.home.ordering
        knows = ordering.have_passed(threads, self.agent, phase.ended)
        if not (knows.all() or phase.has_copies):
            clock = ordering.announce(threads).clock[PASSED]
            knows |= all((clock[actors] > time).all() for actors, time in phase.arrivals)
        return knows

    def history(self) -> list[tuple[Span, str]]:
        """The lines that have had a part in the current phase."""
        deeds = [
            (span, f"block {block} {deed.format(amount)}{'s' * (amount != 1)} in this phase")
            for (span, block, deed), amount in self.phase.deeds.items()
        ]
        return [(self.span, f"it is initialized here, and counts {self.expected}"), *deeds]

    def lack(self) -> str:
        parts = [f"{self.pending} of its {self.expected} arrivals pending"] * bool(self.pending)
        if self.pending_bytes > 0:
            parts.append(f"{self.pending_bytes} bytes pending")
        elif self.pending_bytes < 0:
            parts.append(f"received {-self.pending_bytes} bytes more than it expects")
        return " and ".join(parts) + f"; no wait has seen phase {self.completed - 1} end" * (not self.is_seen)


@dataclass(eq=False)
class PhaseWait(Wait):
    """A `try_wait` or `test_wait` that has not passed. It gives up only when nothing else can run."""

    barrier: Mbarrier
    span: Span
    active: Active
    result: Slot
    acquires: bool

    def wake(self, block: Block, has_passed: bool) -> None:
        if has_passed:
            self.barrier.pass_on(self.active.threads, self.acquires)
        block.put(self.result, np.full(block.width, has_passed), self.active)
        block.asleep[self.active.threads] = False

    def settle(self, block: Block) -> bool:
        return False

    def time_out(self, block: Block) -> bool:
        self.barrier.sleepers.remove(self)
        self.wake(block, has_passed=False)
        return True

    def describe(self, block: Block) -> list[tuple[Span, str]]:
        barrier = self.barrier
        plight = (
            f"{name_threads(self.active.threads)}: waiting for phase {barrier.completed} (parity "
            f"{barrier.completed % 2}) of {barrier.name}, which has {barrier.lack()}"
        )
        return [(self.span, plight), *(barrier.history() if self is barrier.sleepers[0] else [])]
