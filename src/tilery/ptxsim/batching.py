"""Runs independent arithmetic instructions of one spelling as a single operation.

An instruction costs a few NumPy calls almost whatever their length, and a tile's arithmetic comes in long
runs. Each is put off until its result is needed, but never past a label or a branch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilery.ptxsim.block import Active, Block, Instruction, Slot, Step
from tilery.ptxsim.scalars import Array


@dataclass(slots=True)
class Arithmetic:
    """A step that applies `function` to each element. All of one `spelling` have the same function."""

    spelling: str
    function: Callable[..., Array]
    result: Slot
    sources: Sequence[Slot]
    alone: Step

    def __call__(self, block: Block, active: Active) -> None:
        self.alone(block, active)


def _together(batch: list[Arithmetic]) -> Step:
    if len(batch) == 1:
        return batch[0].alone
    columns = list(zip(*(member.sources for member in batch), strict=True))
    sources = list({source for column in columns for source in column})

    def step(block: Block, active: Active) -> None:
        if block.any_undefined(sources):
            for member in batch:
                member.alone(block, active)
            return
        inputs = [
            np.concatenate([block.values[number] for number, _ in column]).astype(
                column[0].type.dtype, copy=False
            )
            for column in columns
        ]
        for member, value in zip(batch, batch[0].function(*inputs).reshape(len(batch), -1), strict=True):
            block.put(member.result, value, active)

    return step


class _Pending:
    """Instructions that have been put off, in rounds such that none depends on another of its round."""

    def __init__(self) -> None:
        self.batches: dict[tuple[int, str, int], list[Arithmetic]] = defaultdict(list)
        # The last round that reads each register, and that writes it.
        self.reads: dict[int, int] = {}
        self.writes: dict[int, int] = {}
        self.last: Instruction | None = None

    def add(self, instruction: Instruction, step: Arithmetic) -> None:
        result = step.result.number
        round = 1 + max(self.reads.get(result, 0), *(self.writes.get(n, 0) for n in instruction.registers))
        for number, _ in step.sources:
            self.reads[number] = max(self.reads.get(number, 0), round)
        self.writes[result] = round
        self.batches[round, step.spelling, len(step.sources)].append(step)
        instruction.step, self.last = None, instruction

    def is_needed_by(self, instruction: Instruction) -> bool:
        is_apart = self.writes.keys().isdisjoint(instruction.registers)
        return not (is_apart and self.reads.keys().isdisjoint(instruction.results))

    def finish(self) -> None:
        """Have the last of them do the work of all."""
        steps = [_together(self.batches[key]) for key in sorted(self.batches)]

        def step(block: Block, active: Active) -> None:
            for part in steps:
                part(block, active)

        if self.last:
            self.last.step = step


def batch_arithmetic(instructions: Sequence[Instruction]) -> None:
    labels = {instruction.target for instruction in instructions}
    labels.update(*(instruction.table[1].tolist() for instruction in instructions if instruction.table))
    pending = _Pending()
    for counter, instruction in enumerate(instructions):
        step = (
            instruction.step if isinstance(instruction.step, Arithmetic) and not instruction.guard else None
        )
        branches = instruction.target is not None or instruction.table is not None
        if pending.last and (
            counter in labels or branches or (not step and pending.is_needed_by(instruction))
        ):
            pending.finish()
            pending = _Pending()
        if step:
            pending.add(instruction, step)
    pending.finish()
