"""The registers of a `wgmma`: it needs a fence after they are written, and keeps them until its wait.

Compilers put moves around these instructions, which the assembler then removes by renaming. So a move is no
access here: it passes on the state of its source.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.block import WARPGROUP, Active, Block, Instruction, Step, name_threads
from tilery.ptxsim.decoding import Program
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.ordering import News

_WAIT_HINT = "commit the wgmma's group and wait for it first"
_FENCE_HINT = "put wgmma.fence after the last write to the accumulators and to A, and before the first wgmma"
_ALL = (1 << WARPGROUP) - 1


class _Hold(NamedTuple):
    """A register that a `wgmma` uses."""

    span: Span
    group: int
    fences: int
    shape: str | None
    """Of the product that accumulates in it, or None if it is only read."""


class Warpgroup:
    def __init__(self, block: Block, index: int) -> None:
        self.block, self.threads = block, index * WARPGROUP + np.arange(WARPGROUP)
        self.agent = block.cluster.timeline.agent((Warpgroup, block.rank, index))
        self.fences = self.committed = self.completed = 0
        self.groups: deque[News] = deque()
        self.holds: dict[int, _Hold] = {}
        self.unfenced: dict[int, Span] = {}

    @staticmethod
    def each(block: Block, active: Active) -> list[Warpgroup]:
        """Those that have an active thread."""
        return [
            block.cluster.part((Warpgroup, block.rank, index), partial(Warpgroup, block, index))
            for index in range(-(-block.width // WARPGROUP))
            if active.bits >> index * WARPGROUP & _ALL
        ]

    def _error(self, deed: str, hint: str, *related: tuple[Span, str]) -> SimulationError:
        message = f"race: {name_threads(self.threads)} of block {self.block.index} {deed}"
        return SimulationError(message, kind="race", hint=hint, related=related)

    def _hold(self, register: int) -> _Hold | None:
        hold = self.holds.get(register)
        return hold if hold and hold.group >= self.completed else None

    def _in_use(self, hold: _Hold) -> SimulationError:
        part = "accumulates in" if hold.shape else "reads"
        related = hold.span, f"a wgmma that has not been waited for {part} it"
        return self._error("use a register that a wgmma still holds", _WAIT_HINT, related)

    def fence(self) -> None:
        self.fences += 1
        self.unfenced.clear()

    def begin(self, span: Span, shape: str, totals: list[int], inputs: list[int]) -> None:
        if not self.fences:
            raise self._error("start a wgmma with no wgmma.fence before it", _FENCE_HINT)
        for register in self.unfenced.keys() & {*totals, *inputs}:
            related = self.unfenced[register], "one is written here"
            raise self._error(
                "start a wgmma with no wgmma.fence since its registers were written", _FENCE_HINT, related
            )
        for hold in filter(None, map(self._hold, inputs)):
            if hold.shape:
                raise self._in_use(hold)
        for hold in set(filter(None, map(self._hold, totals))):
            if hold.shape != shape and hold.fences == self.fences:
                raise self._error(
                    "share registers between two shapes of wgmma", _FENCE_HINT, (hold.span, "the first")
                )
        self.holds |= dict.fromkeys(inputs, _Hold(span, self.committed, self.fences, None))
        self.holds |= dict.fromkeys(totals, _Hold(span, self.committed, self.fences, shape))

    def commit(self) -> None:
        self.committed += 1
        self.groups.append(self.block.cluster.timeline.completion(self.agent))

    def wait(self, pending_groups: int) -> None:
        over = [self.groups.popleft() for _ in range(len(self.groups) - pending_groups)]
        if over:
            self.completed += len(over)
            self.block.ordering.learn(self.threads, over[-1])

    def access(self, watch: _Watch) -> None:
        for register in watch.registers:
            if (hold := self._hold(register)) and (hold.shape or register in watch.results):
                raise self._in_use(hold)
        for register in watch.results:
            self.unfenced[register] = watch.span

    def rename(self, watch: _Watch) -> None:
        sources = watch.registers - watch.results
        hold = next((hold for hold in map(self._hold, sources) if hold and hold.shape), None)
        written = next(filter(None, map(self.unfenced.get, sources)), None)
        for register in watch.results:
            self.holds.pop(register, None)
            self.unfenced.pop(register, None)
            if hold:
                self.holds[register] = hold
            if written:
                self.unfenced[register] = written


@dataclass
class _Watch:
    """A step that first checks the registers that a `wgmma` may use."""

    step: Step
    span: Span
    registers: set[int]
    results: set[int]
    is_move: bool

    def __call__(self, block: Block, active: Active) -> None:
        for warpgroup in Warpgroup.each(block, active):
            (warpgroup.rename if self.is_move else warpgroup.access)(self)
        self.step(block, active)


def watch_registers(program: Program) -> None:
    """Add the checks to the instructions that need them, so that the others lose no time."""
    watched = set(program.matrix_registers)
    if not watched:
        return
    count = 0
    while count != len(watched):
        count = len(watched)
        watched.update(*(move.registers for move in program.moves if not watched.isdisjoint(move.registers)))
    moves: set[Instruction] = set(program.moves)
    for instruction in program.instructions:
        if (
            instruction.step
            and instruction.opcode != "wgmma"
            and (registers := instruction.registers & watched)
        ):
            results = instruction.results & watched
            instruction.step = _Watch(
                instruction.step, instruction.span, registers, results, instruction in moves
            )
