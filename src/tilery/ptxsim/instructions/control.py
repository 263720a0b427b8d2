"""Branches and barriers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.block import WARP, Active, Block, Slot, Step, Wait, name_threads, warp_bits
from tilery.ptxsim.decoding import Decoder, Form
from tilery.ptxsim.faults import SimulationError, unsupported
from tilery.ptxsim.instructions.clusters import cluster_barrier
from tilery.ptxsim.ordering import News
from tilery.ptxsim.scalars import PRED, U32, Array

_BARRIERS = 16
_REDUCTIONS: dict[str, Callable[[Array], object]] = {"popc": np.sum, "and": np.all, "or": np.any}


class _Reduction(NamedTuple):
    operation: str
    result: Slot
    votes: Array


class _Arrival(NamedTuple):
    span: Span
    active: Active
    sleeps: bool
    news: News | None
    reduction: _Reduction | None


@dataclass
class _Barrier(Wait):
    """A barrier counts whole warps. With no `count` it waits for every thread that has not exited."""

    number: int
    count: int | None
    arrived: Array
    arrivals: list[_Arrival] = field(default_factory=list)

    def _counted(self, block: Block) -> int:
        is_complete = (warp_bits(block.live & ~self.arrived) == 0) & (warp_bits(self.arrived) != 0)
        return int(is_complete.sum())

    def settle(self, block: Block) -> bool:
        if (block.live & ~self.arrived).any() if self.count is None else self._counted(block) < self.count:
            return False
        sleepers = [arrival for arrival in self.arrivals if arrival.sleeps]
        if self.count is None:
            block.ordering.synchronise_all()
        elif self._counted(block) > self.count:
            raise SimulationError(
                f"race: {self._counted(block)} threads of block {block.index} reach barrier {self.number}, "
                f"which counts {self.count}",
                kind="race",
                hint="give each group of warps its own barrier",
            )
        votes = [arrival.reduction.votes for arrival in sleepers if arrival.reduction]
        if self.count and sleepers:
            news = reduce(News.join, filter(None, (arrival.news for arrival in self.arrivals)))
            block.ordering.learn(np.concatenate([sleeper.active.threads for sleeper in sleepers]), news)
        for sleeper in sleepers:
            block.asleep[sleeper.active.threads] = False
            if sleeper.reduction:
                outcome = _REDUCTIONS[sleeper.reduction.operation](np.concatenate(votes))
                block.put(sleeper.reduction.result, np.full(block.width, outcome), sleeper.active)
        return True

    def describe(self, block: Block) -> list[tuple[Span, str]]:
        if self.count is None:
            lack = f"for {name_threads(np.flatnonzero(block.live & ~self.arrived))}"
        else:
            lack = f"for {self.count} threads, of which {self._counted(block)} came"
        return [
            (arrival.span, f"{name_threads(arrival.active.threads)}: waiting at barrier {self.number} {lack}")
            for arrival in self.arrivals
            if arrival.sleeps
        ]


@dataclass
class _WarpBarrier(Wait):
    """The lanes that wait in `bar.warp.sync`, wherever in the program, and the mask that each gave."""

    members: Array
    spans: dict[Span, Array] = field(default_factory=dict)

    def settle(self, block: Block) -> bool:
        for members in set(self.members.tolist()) - {0}:
            here = self.members == members
            complete = here & (warp_bits(block.live & ~here) & members == 0)
            for warp in set((np.flatnonzero(complete) // WARP).tolist()):
                threads = warp * WARP + np.flatnonzero(complete.reshape(-1, WARP)[warp])
                block.ordering.learn(threads, block.ordering.announce(threads))
            self.members[complete], block.asleep[complete] = 0, False
        self.spans = {span: mask & (self.members != 0) for span, mask in self.spans.items()}
        return not self.members.any()

    def describe(self, block: Block) -> list[tuple[Span, str]]:
        return [
            (span, f"{name_threads(np.flatnonzero(mask))}: waiting at a warp barrier for other lanes")
            for span, mask in self.spans.items()
            if mask.any()
        ]


def _warp_barrier(form: Form) -> Step:
    form.need("sync")
    instruction = form.instruction
    members = instruction.members = form.source(U32)
    instruction.meets_anywhere = True

    def step(block: Block, active: Active) -> None:
        wait = block.waits.setdefault("warp", _WarpBarrier(np.zeros(block.width, np.uint32)))
        assert isinstance(wait, _WarpBarrier)
        wait.members[active.threads] = block.get(members)[active.threads]
        wait.spans[instruction.span] = active.mask | wait.spans.get(instruction.span, False)
        block.asleep[active.threads] = True

    return step


def _barrier(form: Form) -> Step:
    instruction = form.instruction
    instruction.may_block = True
    if form.take("warp"):
        return _warp_barrier(form)
    if form.take("cluster"):
        return cluster_barrier(form)
    form.take("cta")
    if form.opcode == "bar" or form.take("aligned"):
        instruction.members = form.constant(-1, U32)
    action = form.need("sync", "arrive", "red")
    operation = form.need(*_REDUCTIONS) if action == "red" else None
    result = form.destination(form.type(["u32" if operation == "popc" else "pred"])) if operation else None
    name = form.source(U32)
    count = form.source(U32) if action == "arrive" or len(form.operands) > bool(operation) else None
    vote, is_negated = form.predicate() if operation else (form.constant(0, PRED), False)

    def arrive(block: Block, active: Active, number: int) -> None:
        expected = int(block.get(count)[active.threads[0]]) if count else None
        if number >= _BARRIERS or (expected is not None and (expected % WARP or not expected)):
            raise unsupported(
                f"a barrier has a number below {_BARRIERS}, and counts a multiple of {WARP} threads"
            )
        if expected == block.width and number not in block.waits and active.is_all and action != "arrive":
            expected = None if warp_bits(active.mask).all() else expected
        barrier = block.waits.setdefault(number, _Barrier(number, expected, np.zeros(block.width, bool)))
        assert isinstance(barrier, _Barrier)
        if (barrier.count or block.width) != (expected or block.width) or (
            barrier.arrived & active.mask
        ).any():
            raise SimulationError(
                f"{block.name_thread(active.threads[0])} reaches barrier {number} twice, "
                "or with another count",
                kind="deadlock",
                related=[(barrier.arrivals[0].span, "the barrier is still in use from here")],
            )
        reduction = None
        if operation and result:
            reduction = _Reduction(operation, result, block.get(vote)[active.threads] != is_negated)
        news = block.ordering.announce(active.threads) if barrier.count else None
        barrier.arrived |= active.mask
        barrier.arrivals.append(_Arrival(instruction.span, active, action != "arrive", news, reduction))
        block.asleep[active.threads] = action != "arrive"

    def step(block: Block, active: Active) -> None:
        for slot in filter(None, (name, count, vote)):
            block.require_defined(slot, active.threads, "gives a barrier")
        numbers = block.get(name)
        for number in set(numbers[active.threads].tolist()):
            arrive(block, block.activate(active.mask & (numbers == number)), number)

    return step


def _branch(form: Form) -> None:
    form.take("uni")
    label = form.vector(1)[0]
    if not isinstance(target := form.statement.scope.find(label), int):
        raise form.refuse(f"there is no label {label}")
    form.instruction.target = target


def _indexed_branch(form: Form) -> Step:
    form.need("idx")
    form.take("uni")
    index, scope = form.source(U32), form.statement.scope
    labels = scope.find(form.vector(1)[0])
    if not isinstance(labels, tuple) or not all(isinstance(scope.find(label), int) for label in labels):
        raise form.refuse("it needs a list of labels")
    form.instruction.table = index, np.array([scope[label] for label in labels])

    def check(block: Block, active: Active) -> None:
        block.require_defined(index, active.threads, "branches on")
        if (beyond := active.mask & (block.get(index) >= len(labels))).any():
            message = (
                f"{block.name_thread(int(beyond.argmax()))} branches beyond a list of {len(labels)} labels"
            )
            raise SimulationError(message, kind="out_of_bounds")

    form.instruction.may_block = True
    return check


def _exit(form: Form) -> None:
    form.take("uni")
    form.instruction.target = form.program.length


def _sleep(form: Form) -> None:
    """Only time passes, and the simulator keeps none."""
    form.source(form.type(["u32"]))


def _set_register_limit(form: Form) -> None:
    """Registers are not scarce here."""
    form.need_hopper()
    form.need("inc", "dec")
    form.need("sync")
    form.need("aligned")
    form.need("u32")
    if form.immediate() not in range(24, 257, 8):
        raise form.refuse("the count is a multiple of 8 from 24 to 256")
    form.instruction.members, form.instruction.is_for_warpgroup = form.constant(-1, U32), True


def _depend_on_grid(form: Form) -> None:
    """Launches never overlap here."""
    form.need_hopper()
    form.need("launch_dependents", "wait")


DECODERS: dict[str, Decoder] = {
    "bra": _branch,
    "brx": _indexed_branch,
    "ret": _exit,
    "exit": _exit,
    "nanosleep": _sleep,
    "setmaxnreg": _set_register_limit,
    "griddepcontrol": _depend_on_grid,
    "bar": _barrier,
    "barrier": _barrier,
}
