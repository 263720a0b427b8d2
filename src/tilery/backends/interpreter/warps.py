"""Shuffles, votes and counts, among the threads that run them together."""

from __future__ import annotations

import numpy as np

from tilery.backends.interpreter.expressions import evaluate
from tilery.backends.interpreter.state import ABSENT_LANE, Block
from tilery.backends.interpreter.values import Lanes, Value, Vector, value_of
from tilery.errors import KernelError
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Call
from tilery.ir.warps import WARP_SIZE

_BITS = np.uint32(1) << np.arange(WARP_SIZE, dtype=np.uint32)


def across_threads(block: Block, call: Call, lanes: Lanes) -> Value:
    operands = [evaluate(block, arg, lanes) for arg in call.args]
    is_shuffle = call.op not in ("block_count", "warp_ballot", "warp_match")
    for position, operand in enumerate(operands):
        if not (is_shuffle and position == 1):
            block.require_defined(operand.taint, lanes.mask, "an operation across threads")
    here = np.broadcast_to(lanes.mask, lanes.shape)
    arrays = [np.broadcast_to(operand.array, lanes.shape) for operand in operands]
    if call.op == "block_count":
        return value_of(np.asarray(np.count_nonzero(arrays[0] & here), np.int32), call.dtype)

    # For each thread: the threads of its warp, and those of them that take part.
    thread = np.arange(len(here))
    lane = thread % WARP_SIZE
    warp = (thread - lane)[:, None] + np.arange(WARP_SIZE)
    exists, warp = warp < len(here), np.minimum(warp, len(here) - 1)
    party = exists & here[warp] & (arrays[0][:, None] & _BITS != 0)
    _check_masks(arrays[0], here, party, warp)
    value = arrays[1]
    if not is_shuffle:
        votes = value[warp] if call.op == "warp_ballot" else value[warp] == value[:, None]
        return Vector(((party & votes) @ _BITS).astype(np.uint32))

    source = _source(call.op, lane, arrays[2] & WARP_SIZE - 1, int(arrays[3][0]))
    origin, taint = warp[thread, source], operands[1].taint
    taint = None if taint is None else np.broadcast_to(taint, lanes.shape)[origin]
    if (is_absent := here & ~party[thread, source]).any():
        reads = block.run.fresh_reads
        number = np.int32(reads.setdefault((block.span, ABSENT_LANE), len(reads) + 1))
        taint = np.where(is_absent, number, np.int32(0) if taint is None else taint)
    return Vector(value[origin], taint)


def _source(op: str, lane: Array, amount: Array, width: int) -> Array:
    first = lane - lane % width
    if op == "warp_index":
        return np.asarray(first + amount % width)
    if op == "warp_up":
        return np.where(lane - amount >= first, lane - amount, lane)
    other = lane + amount if op == "warp_down" else lane ^ amount
    return np.where(other < first + width, other, lane)


def _check_masks(masks: Array, here: Array, party: Array, warp: Array) -> None:
    thread = np.arange(len(here))
    if (left_out := here & ~party[thread, thread % WARP_SIZE]).any():
        raise KernelError(
            f"thread {left_out.argmax()} runs a warp operation whose mask leaves it out",
            kind="deadlock",
            hint="set the bit of each lane that runs this line",
        )
    if (differs := here & (party & (masks[warp] != masks[:, None])).any(axis=1)).any():
        raise KernelError(
            f"thread {differs.argmax()} names a lane that runs this warp operation with another mask",
            kind="deadlock",
            hint="give the same mask in every lane that it names",
        )
