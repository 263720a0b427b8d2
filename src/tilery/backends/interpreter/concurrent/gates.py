"""The barriers that are not in memory: of a warp, a block and a cluster, and the named ones.

Threads that have exited are not waited for, except by a count.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tilery.backends.interpreter.concurrent.clocks import NEVER, joined
from tilery.backends.interpreter.concurrent.team import Member, Wait, thread_names
from tilery.backends.interpreter.races import Grid
from tilery.errors import KernelError
from tilery.ir.evaluate import Array
from tilery.ir.warps import NAMED_BARRIERS, WARP_SIZE


@dataclass(eq=False)
class _Gate:
    """One use of a barrier. When it opens, the next use gets another."""

    present: Array
    count: int = 0
    arrivals: int = 0
    clock: Array = field(default_factory=lambda: NEVER)
    is_open: bool = False


def _meet(member: Member, parties: list[Array], orders_memory: bool = True) -> Wait:
    """The running threads of each party wait for the rest of it."""
    gates = []
    for party in parties:
        gate = member.gates.setdefault((party.tobytes(), orders_memory), _Gate(np.zeros_like(party)))
        gate.present |= member.running & party
        gates.append((gate, party))

    def poll(waiting: Array) -> Array:
        passing = np.zeros_like(waiting)
        for gate, party in gates:
            if not gate.is_open and not (party & ~gate.present & ~member.exited).any():
                gate.is_open = True
                del member.gates[party.tobytes(), orders_memory]
                if orders_memory:
                    member.meet(party)
            if gate.is_open:
                passing |= gate.present
        return passing & waiting

    def describe(waiting: Array) -> str:
        gate, party = next(each for each in gates if not each[0].is_open)
        return f"{thread_names(party & ~gate.present & ~member.exited)} to get here too"

    return Wait(poll, describe)


def sync_block(member: Member) -> Wait:
    return _meet(member, [np.ones_like(member.running)])


def sync_warps(member: Member, masks: Array, orders_memory: bool = True) -> Wait:
    warps, lanes = np.divmod(np.arange(len(member.running)), WARP_SIZE)
    masks = masks.astype(np.int64)
    if not (masks >> lanes[member.running] & 1).all():
        raise KernelError(
            "a thread runs a warp's barrier whose mask leaves it out",
            kind="deadlock",
            hint="set the bit of each lane that runs this line",
        )
    pairs = dict.fromkeys(zip(warps[member.running].tolist(), masks.tolist(), strict=True))
    return _meet(member, [(warps == warp) & (mask >> lanes & 1 != 0) for warp, mask in pairs], orders_memory)


def arrive_named(member: Member, barrier: int, count: int, waits: bool) -> Wait | None:
    if not 0 <= barrier < NAMED_BARRIERS or count < WARP_SIZE or count % WARP_SIZE:
        raise KernelError(
            f"there is no named barrier {barrier} for {count} threads",
            kind="deadlock",
            hint=f"pass a barrier from 0 to {NAMED_BARRIERS - 1}, and a multiple of {WARP_SIZE} threads",
        )
    gates, rest = [], np.flatnonzero(member.running)
    while len(rest):
        gate = member.gates.setdefault(barrier, _Gate(np.zeros_like(member.running), count))
        if gate.count != count:
            raise KernelError(
                f"this counts {count} threads at the named barrier {barrier}, and others {gate.count}",
                kind="deadlock",
                hint="give the same count on both sides: the threads that arrive plus those that wait",
            )
        threads = np.zeros_like(member.running)
        threads[rest[: count - gate.arrivals]] = True
        rest = rest[count - gate.arrivals :]
        gate.arrivals += int(threads.sum())
        gate.clock = joined(gate.clock, member.release(threads))
        gate.present |= threads & waits
        gates.append(gate)
        if gate.arrivals == count:
            gate.is_open = True
            del member.gates[barrier]
            member.acquire(gate.present, gate.clock)

    def poll(waiting: Array) -> Array:
        return np.asarray(waiting & ~(gates[-1].present & (not gates[-1].is_open)))

    def describe(waiting: Array) -> str:
        return f"the named barrier {barrier}, at which {gates[-1].arrivals} of {count} threads have arrived"

    return Wait(poll, describe, is_likely_cause=True) if waits else None


def sync_grid(member: Member, grid: Grid) -> Wait:
    """The launch opens it, once every thread of every block waits here."""
    epoch = grid.epoch
    grid.arrivals += int(member.running.sum())

    def poll(waiting: Array) -> Array:
        return waiting & (grid.epoch > epoch)

    return Wait(poll, lambda _: "the rest of the grid to reach T.sync_grid")


def _misuse(problem: str) -> KernelError:
    return KernelError(
        f"a thread {problem}", kind="deadlock", hint="each thread must arrive and then wait, in turns"
    )


def arrive_in_cluster(member: Member, is_relaxed: bool) -> None:
    cluster, running = member.cluster, member.running
    if (member.arrivals != member.departures)[running].any():
        raise _misuse("arrives at the cluster's barrier twice without waiting")
    member.arrivals += running
    clock = member.release(running)
    if is_relaxed:  # It carries only the mbarriers that were initialised ahead of a fence.
        clock = np.zeros_like(clock)
        clock[member.actors(running)] = member.fenced[running].max()
    turn = int(member.arrivals[running].max())
    cluster.rounds[turn] = joined(cluster.rounds[turn], clock)
    cluster.rounds.pop(turn - 2, None)


def wait_in_cluster(member: Member) -> Wait:
    cluster, running = member.cluster, member.running
    if (member.arrivals == member.departures)[running].any():
        raise _misuse("waits at the cluster's barrier without having arrived")
    member.departures += running
    turn = int(member.departures[running].max())

    def absent(other: Member) -> Array:
        return np.asarray((other.arrivals < turn) & ~other.exited)

    def poll(waiting: Array) -> Array:
        if any(absent(other).any() for other in cluster.members):
            return np.zeros_like(waiting)
        member.acquire(waiting, cluster.rounds[turn])
        return waiting

    def describe(waiting: Array) -> str:
        other = next(other for other in cluster.members if absent(other).any())
        return f"{thread_names(absent(other))}{other.suffix} to reach the cluster's barrier"

    return Wait(poll, describe)
