"""`cp.async`. Both ends of a copy stay in flight until its wait, so nothing can see its bytes earlier."""

from __future__ import annotations

import numpy as np

from tilery.ptxsim.block import Active, Block, Slot, Step
from tilery.ptxsim.decoding import Form
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.instructions.transfers import PREFETCHES, drop_policy
from tilery.ptxsim.memory import Pointer, locate
from tilery.ptxsim.races import Engine
from tilery.ptxsim.scalars import U32

_ENGINE = Engine(
    "a cp.async",
    "wait for the copy's group, and then pass a barrier if another thread made the copy",
    has_own_proxy=False,
)


def _wait_all(block: Block, active: Active) -> None:
    block.copies.commit(active)
    block.copies.wait(active, 0, block.cluster.timeline.now)


def copy(form: Form) -> Step:
    match form.need("ca", "cg", "commit_group", "wait_group", "wait_all"):
        case "commit_group":
            return lambda block, active: block.copies.commit(active)
        case "wait_all":
            return _wait_all
        case "wait_group":
            pending_groups = form.immediate()
            return lambda block, active: block.copies.wait(active, pending_groups, block.cluster.timeline.now)
        case level:
            sizes = (16,) if level == "cg" else (4, 8, 16)
    form.take(*PREFETCHES)
    drop_policy(form)
    form.need("shared", "shared::cta")
    target, source, size_bytes = form.pointer("shared"), form.pointer(form.need("global")), form.immediate()
    if size_bytes not in sizes:
        raise form.refuse(f"it cannot copy {size_bytes} bytes")
    length = form.source(U32) if form.operands else form.constant(size_bytes, U32)
    return _copy_step(form, target, source, size_bytes, length)


def _copy_step(form: Form, target: Pointer, source: Pointer, size_bytes: int, length: Slot) -> Step:
    instruction = form.instruction

    def step(block: Block, active: Active) -> None:
        block.require_defined(length, active.threads, "takes the size of a copy from")
        lengths = block.get(length)[active.threads]
        data = np.zeros((block.width, size_bytes), np.uint8)
        for count in sorted(set(lengths.tolist()) - {0}):
            threads = active.threads[lengths == count]
            if count > size_bytes:
                message = f"{block.name_thread(threads[0])} reads {count} bytes for a copy of {size_bytes}"
                raise SimulationError(message, kind="out_of_bounds")
            for piece in locate(block, instruction, source, threads, count, alignment=size_bytes):
                data[piece.threads, :count] = piece.peek()[0]
                block.copies.begin(piece.through(_ENGINE).record(None, None))
        for piece in locate(block, instruction, target, active.threads, size_bytes):
            block.copies.begin(piece.through(_ENGINE).write(data[piece.threads], None))

    return step
