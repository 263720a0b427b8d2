"""Runs a block. Threads at the same instruction run together, the earliest first, so they reconverge."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.block import LANE_BITS, WARP, Active, Block, Instruction, name_threads, warp_bits
from tilery.ptxsim.faults import SimulationError, unsupported
from tilery.ptxsim.scalars import Array

# In turns of a loop: how often it is examined for spinning, and how often one that polls gives way.
_SPIN_PERIOD, _REST_PERIOD = 2, 32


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
        self.resting[:] = False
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
                block.live = block.live & ~mask
                self.gathering[:] = False
                self._settle()
                continue
            self.gathering &= ~mask
            ahead = self.counters[awake & (self.counters > counter)]
            self._run(counter, int(ahead.min(initial=len(self.instructions))), mask)

    def _run(self, start: int, stop: int, mask: Array) -> None:
        """Run the threads of `mask` until they branch, block, or catch up with others at `stop`."""
        block = self.block
        live_count = int(np.count_nonzero(block.live))
        group = Active(mask, live_count)
        try:
            for counter in range(start, stop):
                instruction, active = self.instructions[counter], group
                if instruction.guard:
                    block.require_defined(instruction.guard, group.threads, "branches on")
                    passes = block.get(instruction.guard) != instruction.guard_is_negated
                    active = Active(mask & passes, live_count)
                held = self._held(instruction, active) if instruction.members else None
                if held is not None:
                    active, group = Active(active.mask & ~held, live_count), Active(mask & ~held, live_count)
                instruction.executions += group.warps
                if instruction.step and active.warps:
                    instruction.step(block, active)
                jumps = instruction.target is not None and active.warps
                if jumps or held is not None or instruction.may_block:
                    self.counters[mask] = counter + 1
                    if held is not None:
                        self.counters[held] = counter
                        self.gathering |= held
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
        held = active.mask & (members & warp_bits(block.live & ~active.mask) != 0)
        return held if held.any() else None

    def _settle(self) -> None:
        if self.block.waits:
            self.block.waits = {
                key: wait for key, wait in self.block.waits.items() if not wait.settle(self.block)
            }

    def _turn(self, counter: int, mask: Array) -> None:
        """After a backward branch. A turn that changes no register and no memory would repeat for ever."""
        block = self.block
        self.turns[counter] += 1
        if before := self.snapshots.pop(counter, None):
            pairs = zip([mask, self.counters, *block.values], before.state, strict=True)
            if before.changes == block.launch.changes and all(a is b or (a == b).all() for a, b in pairs):
                self.spinning |= mask
                self.spun_at = block.launch.changes
            elif before.polls != block.polls and self.turns[counter] % _REST_PERIOD == 1:
                self.resting |= mask
        elif self.turns[counter] % _SPIN_PERIOD == 0:
            state = [mask, self.counters.copy(), *block.values]
            self.snapshots[counter] = _Snapshot(state, block.launch.changes, block.polls)

    def deadlock(self) -> SimulationError:
        block = self.block
        parts: list[tuple[Span, str]] = [
            part for wait in block.waits.values() for part in wait.describe(block)
        ]
        opcodes = []
        for mask, plight in [
            (self.gathering, "waiting at {} for other lanes of the warp"),
            (self.spinning, "in a loop that changes nothing, and that no other thread can end"),
        ]:
            for counter in np.unique(self.counters[mask]).tolist():
                instruction = self.instructions[counter]
                who = name_threads(np.flatnonzero(mask & (self.counters == counter)))
                parts.append((instruction.span, f"{who}: {plight.format(instruction.opcode)}"))
                opcodes += [instruction.opcode] * (mask is self.gathering)
        for opcode in ("shfl", "vote", "redux", "match"):
            if opcodes.count(opcode) > 1:
                return unsupported(
                    f"the lanes of one warp meet at different {opcode} instructions", parts[-1][0]
                )
        return SimulationError(
            f"deadlock in block {block.index}: {parts[0][1]}",
            kind="deadlock",
            hint="every thread that a barrier or a warp-wide instruction counts on must reach it",
            span=parts[0][0],
            related=parts[1:],
        )
