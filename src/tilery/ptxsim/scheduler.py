"""Runs a block. Threads at the same instruction run together, the earliest first, so they reconverge."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.block import (
    LANE_BITS,
    WARP,
    WARPGROUP,
    Active,
    Block,
    Instruction,
    name_threads,
    warp_bits,
)
from tilery.ptxsim.exits import leave
from tilery.ptxsim.faults import SimulationError, unsupported
from tilery.ptxsim.scalars import Array

# In turns of a loop: how often it is examined for spinning, and how often one that polls gives way.
_SPIN_PERIOD, _REST_PERIOD = 2, 32
# How often the waits that may give up do so with nothing changing, before that is called a deadlock.
_TIMEOUTS = 64


class _Snapshot(NamedTuple):
    state: list[Array]
    changes: int
    polls: int


class Scheduler:
    def __init__(self, block: Block, instructions: list[Instruction]) -> None:
        self.block, self.instructions = block, instructions
        self.counters = np.zeros(block.width, np.int64)
        self.gathering = np.zeros(block.width, bool)
        """The threads that wait at a warp-wide instruction for its other lanes."""
        self.resting = np.zeros(block.width, bool)
        self.spinning = np.zeros(block.width, bool)
        self.spun_at = 0
        self.turns: Counter[int] = Counter()
        self.snapshots: dict[int, _Snapshot] = {}

    def resume(self) -> bool:
        """Run until every thread has exited or waits, and say whether any ran."""
        block, has_run = self.block, False
        self._settle()
        while True:
            if self.spun_at != block.launch.changes:
                self.spinning[:], self.spun_at = False, block.launch.changes
            awake = block.live & ~(block.asleep | self.resting | self.spinning)
            ready = self.counters[awake & ~self.gathering]
            if not len(ready):
                return has_run
            has_run, counter = True, int(ready.min())
            mask = awake & (self.counters == counter)
            if counter == len(self.instructions):
                leave(block, mask)
                self.gathering[:] = False
                self._settle()
                continue
            self.gathering &= ~mask
            ahead = self.counters[awake & (self.counters > counter)]
            self._run(counter, int(ahead.min(initial=len(self.instructions))), mask)

    def _run(self, start: int, stop: int, mask: Array) -> None:
        """Run the threads of `mask` until they branch, block, or catch up with others at `stop`."""
        block = self.block
        group = block.activate(mask)
        try:
            for counter in range(start, stop):
                instruction, active = self.instructions[counter], group
                if instruction.guard:
                    block.running = group.bits
                    block.require_defined(instruction.guard, group.threads, "branches on")
                    passes = block.get(instruction.guard) != instruction.guard_is_negated
                    active = block.activate(mask & passes)
                block.running = active.bits
                held = self._held(instruction, active) if instruction.members else None
                if held is not None:
                    active, group = block.activate(active.mask & ~held), block.activate(mask & ~held)
                    block.running = active.bits
                instruction.executions += group.warps
                if instruction.step and active.warps:
                    instruction.step(block, active)
                jumps = instruction.target is not None and active.warps
                if jumps or held is not None or instruction.may_block:
                    self.counters[mask] = counter + 1
                    if held is not None:
                        self.counters[held] = counter
                        self.gathering |= held
                    if instruction.table:
                        index, targets = instruction.table
                        self.counters[active.mask] = targets[block.get(index)[active.mask]]
                    if jumps and instruction.target is not None:
                        self.counters[active.mask] = instruction.target
                        if instruction.target <= counter:
                            self._turn(counter, active.mask)
                    self._settle()
                    return
        except SimulationError as error:
            error.locate(instruction.span)
            raise
        self.counters[mask] = stop

    def _held(self, instruction: Instruction, active: Active) -> Array | None:
        """The threads that must wait for other lanes of their warp, if any."""
        block = self.block
        assert instruction.members
        block.require_defined(instruction.members, active.threads, "takes its lane mask from")
        members = block.get(instruction.members)
        strangers = active.mask & ((members.reshape(-1, WARP) & LANE_BITS).ravel() == 0)
        if strangers.any():
            message = f"{block.name_thread(strangers.argmax())} is not in the lane mask that it gives"
            raise SimulationError(message, kind="deadlock", hint="name every lane that runs the instruction")
        if active.is_all or instruction.meets_anywhere:
            return None
        absent = block.live & ~active.mask
        if instruction.is_for_warpgroup:
            starts = np.arange(0, block.width, WARPGROUP)
            held = active.mask & np.logical_or.reduceat(absent, starts).repeat(WARPGROUP)[: block.width]
        else:
            held = active.mask & (members & warp_bits(absent) != 0)
        return held if held.any() else None

    def _settle(self) -> None:
        if self.block.waits:
            self.block.waits = {
                key: wait for key, wait in self.block.waits.items() if not wait.settle(self.block)
            }

    def _turn(self, counter: int, mask: Array) -> None:
        """After a backward branch. A turn that changes no register and no memory would repeat for ever."""
        block = self.block
        changes = block.launch.changes + block.timeouts
        self.turns[counter] += 1
        if before := self.snapshots.pop(counter, None):
            pairs = zip([mask, self.counters, *block.values], before.state, strict=True)
            if before.changes == changes and all(a is b or (a == b).all() for a, b in pairs):
                self.spinning |= mask
                self.spun_at = block.launch.changes
            elif before.polls != block.polls and self.turns[counter] % _REST_PERIOD == 1:
                self.resting |= mask
        elif self.turns[counter] % _SPIN_PERIOD == 0:
            state = [mask, self.counters.copy(), *block.values]
            self.snapshots[counter] = _Snapshot(state, changes, block.polls)

    def time_out(self) -> bool:
        block = self.block
        ended = [key for key, wait in block.waits.items() if wait.time_out(block)]
        block.waits = {key: wait for key, wait in block.waits.items() if key not in ended}
        block.timeouts += bool(ended)
        return bool(ended)

    def plights(self) -> list[tuple[Span, str]]:
        """Who waits where, and for what."""
        block = self.block
        parts: list[tuple[Span, str]] = [
            part for wait in block.waits.values() for part in wait.describe(block)
        ]
        opcodes = []
        for mask, plight in [
            (self.gathering, "waiting at {} for other lanes of the {}"),
            (self.spinning, "in a loop that changes nothing, and that no other thread can end"),
        ]:
            for counter in np.unique(self.counters[mask]).tolist():
                instruction = self.instructions[counter]
                team = "warpgroup" if instruction.is_for_warpgroup else "warp"
                who = name_threads(np.flatnonzero(mask & (self.counters == counter)))
                parts.append((instruction.span, f"{who}: {plight.format(instruction.opcode, team)}"))
                opcodes += [instruction.opcode] * (mask is self.gathering)
        for opcode in ("shfl", "vote", "redux", "match"):
            if opcodes.count(opcode) > 1:
                raise unsupported(
                    f"the lanes of one warp meet at different {opcode} instructions", parts[-1][0]
                )
        return parts


class ClusterScheduler:
    """Runs the blocks of a cluster in turn."""

    def __init__(self, schedulers: list[Scheduler]) -> None:
        self.schedulers = schedulers
        self.cluster, self.launch = schedulers[0].block.cluster, schedulers[0].block.launch
        self.timeouts, self.timed_out_at = 0, -1

    @property
    def is_done(self) -> bool:
        return not any(block.live_count for block in self.cluster.blocks)

    @property
    def is_polling(self) -> bool:
        """Whether another cluster may be what it waits for."""
        return any(scheduler.resting.any() or scheduler.spinning.any() for scheduler in self.schedulers)

    def resume(self) -> bool:
        """Run until every thread has exited or waits, and say whether any ran."""
        try:
            has_run = self._run()
        except SimulationError as error:
            if not (suspicion := self.cluster.suspicion):
                raise
            read = suspicion.related[0][0] if suspicion.related else suspicion.span
            is_cause = error.kind == "race" and any(span == read for span, _ in error.related)
            raise (error if is_cause else suspicion) from None
        if self.cluster.suspicion:
            raise self.cluster.suspicion
        if self.is_done:
            self.cluster.dissolve()
        return has_run

    def _run(self) -> bool:
        has_run = False
        for scheduler in self.schedulers:
            scheduler.resting[:] = False
        while not self.is_done:
            if sum(scheduler.resume() for scheduler in self.schedulers):
                has_run = True
            elif landings := self.cluster.landings:
                landings.pop(next(iter(landings)))()
            elif delays := self.cluster.delays:
                delays.pop(max(delays, key=lambda key: delays[key][0]))[1]()
            elif not self._time_out():
                break
        return has_run

    def _time_out(self) -> bool:
        if self.timed_out_at != self.launch.changes:
            self.timeouts, self.timed_out_at = 0, self.launch.changes
        self.timeouts += 1
        return self.timeouts <= _TIMEOUTS and sum(scheduler.time_out() for scheduler in self.schedulers) > 0

    def deadlock(self) -> SimulationError:
        parts = [(one.block.index, *part) for one in self.schedulers for part in one.plights()]
        # An mbarrier is the likelier cause of a wait at another barrier than the other way round.
        first = next((i for i, (_, _, text) in enumerate(parts) if "mbarrier" in text), None)
        (index, span, text), *rest = parts[first or 0 :] + parts[: first or 0]
        hint = "every thread that a barrier or a warp-wide instruction counts on must reach it"
        if first is not None:
            hint = "check the barrier's arrival count, the bytes that it expects, and the parity of each wait"
        return SimulationError(
            f"deadlock in block {index}: {text}",
            kind="deadlock",
            hint=hint,
            span=span,
            related=[(place, f"in block {i}: " * (i != index) + part) for i, place, part in rest],
        )
