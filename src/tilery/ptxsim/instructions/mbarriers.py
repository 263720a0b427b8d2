"""The instructions on mbarriers. Their release and acquire reach the whole cluster, in any scope."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilery.ptxsim import mbarrier
from tilery.ptxsim.block import Active, Block, Slot, Step
from tilery.ptxsim.decoding import Decoder, Form, compute
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.mbarrier import Mbarrier, PhaseWait
from tilery.ptxsim.scalars import PRED, U32, U64, Array

# The state that an arrival returns has the number of its phase above the pending count.
_PHASE_SHIFT = 32


class BarrierOperand:
    """The address of an mbarrier, which may be in another block only if `may_be_remote`."""

    def __init__(self, form: Form, space: str | None, may_be_remote: bool) -> None:
        self.instruction, self.pointer = form.instruction, form.pointer(space)
        self.space = space if may_be_remote else "shared"

    def find(self, block: Block, threads: Array) -> Iterator[tuple[Mbarrier, Array]]:
        addresses = self.pointer.addresses(block, threads)
        return mbarrier.find(block, self.instruction, self.space, threads, addresses)


def _total(block: Block, slot: Slot, threads: Array) -> int:
    block.require_defined(slot, threads, "gives an mbarrier")
    return int(block.get(slot)[threads].sum())


def _initialise(form: Form) -> Step:
    pointer, count, instruction = form.pointer(form.space("shared")), form.source(U32), form.instruction

    def step(block: Block, active: Active) -> None:
        block.require_defined(count, active.threads, "gives an mbarrier")
        addresses = pointer.addresses(block, active.threads)
        mbarrier.initialise(block, instruction, active.threads, addresses, block.get(count))

    return step


def _invalidate(form: Form) -> Step:
    operand = BarrierOperand(form, form.space("shared"), may_be_remote=False)

    def step(block: Block, active: Active) -> None:
        for barrier, _ in operand.find(block, active.threads):
            barrier.invalidate()

    return step


def _count_bytes(form: Form, expects: bool) -> Step:
    form.need_hopper()
    form.take("relaxed")
    operand, size = BarrierOperand(form, form.space("shared"), may_be_remote=True), form.source(U32)
    span = form.instruction.span

    def step(block: Block, active: Active) -> None:
        for barrier, threads in operand.find(block, active.threads):
            barrier.attach(block.ordering.announce(threads, releases=False))
            (barrier.expect if expects else barrier.begin_copy)(block, span, _total(block, size, threads))

    return step


def _arrive(form: Form, drops: bool) -> Step:
    releases, span = form.take("release", "relaxed") != "relaxed", form.instruction.span
    if (variant := form.take("expect_tx", "noComplete")) == "expect_tx":
        form.need_hopper()
    name = form.vector(1)[0]
    state = None if name == "_" else form.destination(U64, name)
    operand = BarrierOperand(form, form.space("shared"), may_be_remote=state is None)
    size = form.source(U32) if variant == "expect_tx" else None
    count = form.source(U32) if form.operands and not size else form.constant(1, U32)

    def step(block: Block, active: Active) -> None:
        states = np.zeros(block.width, np.uint64)
        for barrier, threads in operand.find(block, active.threads):
            counts, phase = block.get(count)[threads], barrier.completed
            states[threads] = (phase << _PHASE_SHIFT) + barrier.pending - (counts.cumsum() - counts)
            if size:
                barrier.expect(block, span, _total(block, size, threads))
            barrier.attach(block.ordering.announce(threads, releases))
            barrier.arrive(block, span, threads, _total(block, count, threads), drops)
            if variant == "noComplete" and barrier.completed != phase:
                message = f"a .noComplete arrival by {block.name_thread(threads[0])} completes {barrier.name}"
                raise SimulationError(message, kind="deadlock")
        if state:
            block.put(state, states, active)

    return step


def arrive_after_copies(form: Form) -> Step:
    """`cp.async.mbarrier.arrive`. Without `.noinc` it holds the phase open, and counts as no arrival."""
    form.need("arrive")
    form.need("b64")
    counts, span = form.take("noinc"), form.instruction.span
    operand = BarrierOperand(form, form.space("shared"), may_be_remote=False)

    def step(block: Block, active: Active) -> None:
        timeline = block.cluster.timeline
        for barrier, threads in operand.find(block, active.threads):
            barrier.attach(
                timeline.completion(timeline.threads + block.ordering.first + threads), is_copy=True
            )
            if counts:
                barrier.arrive(block, span, threads, len(threads))

    return step


def _wait(form: Form, may_suspend: bool) -> Step:
    acquires, by_parity = form.take("acquire", "relaxed") != "relaxed", form.take("parity")
    result, span = form.destination(PRED), form.instruction.span
    operand = BarrierOperand(form, form.space("shared"), may_be_remote=False)
    phase = form.source(U32 if by_parity else U64)
    if may_suspend:
        form.need_hopper()
        form.sources(*[U32] * bool(form.operands))
    form.instruction.may_block = True

    def step(block: Block, active: Active) -> None:
        block.require_defined(phase, active.threads, "chooses an mbarrier's phase by")
        parities = (block.get(phase) if by_parity else block.get(phase) >> _PHASE_SHIFT) & 1
        for barrier, threads in operand.find(block, active.threads):
            users = np.zeros(block.width, bool)
            users[threads] = True
            for parity in set(parities[threads].tolist()):
                wait = PhaseWait(
                    barrier, span, block.activate(users & (parities == parity)), result, acquires
                )
                barrier.wait(wait, is_over=parity != barrier.completed % 2)

    return step


def _pending_count(form: Form) -> Step:
    return compute(lambda state: state % (1 << _PHASE_SHIFT), [form.destination(U32)], form.sources(U64))


_OPERATIONS: dict[str, Decoder] = {
    "init": _initialise,
    "inval": _invalidate,
    "arrive": lambda form: _arrive(form, drops=False),
    "arrive_drop": lambda form: _arrive(form, drops=True),
    "expect_tx": lambda form: _count_bytes(form, expects=True),
    "complete_tx": lambda form: _count_bytes(form, expects=False),
    "test_wait": lambda form: _wait(form, may_suspend=False),
    "try_wait": lambda form: _wait(form, may_suspend=True),
    "pending_count": _pending_count,
}


def _mbarrier(form: Form) -> Step | None:
    form.need("b64")
    form.take("cta", "cluster")
    return _OPERATIONS[form.take("arrive", "arrive_drop") or form.need(*_OPERATIONS)](form)


DECODERS: dict[str, Decoder] = {"mbarrier": _mbarrier}
