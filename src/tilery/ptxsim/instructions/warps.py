"""Shuffles, votes and reductions over a warp. They exchange registers, and order no memory accesses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.ptxsim.block import LANE_BITS, WARP, Active, Block, Slot, Step, Undefined, warp_bits
from tilery.ptxsim.decoding import Decoder, Form, all_or_none
from tilery.ptxsim.scalars import PRED, S32, U32, Array

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _members(form: Form) -> Slot:
    form.need("sync")
    form.instruction.members = form.source(U32)
    return form.instruction.members


def _shuffle(form: Form) -> Step:
    mode, type = form.need("up", "down", "bfly", "idx"), form.type(["b32"])
    names = form.vector(1, 2)
    result, flag = form.destination(type, names[0]), form.destination(PRED, [*names, "_"][1])
    source, amount, control = form.sources(type, S32, S32)
    members, span = _members(form), form.instruction.span
    thread = np.arange(form.program.width)
    lane = thread % WARP

    def step(block: Block, active: Active) -> None:
        for slot in (amount, control):
            block.require_defined(slot, active.threads, "chooses a lane by")
        b, c = block.get(amount) & 31, block.get(control)
        segment = c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        other = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[
            mode
        ]
        is_inside = other >= bound if mode == "up" else other <= bound
        other = np.where(is_inside, other, lane)
        origin = thread - lane + other
        is_absent = block.get(members) & warp_bits(active.mask) & LANE_BITS[other] == 0
        undefined = block.any_undefined([source])
        if undefined or is_absent.any():
            bits = block.undefined_bits(source)[origin] | all_or_none(is_absent)
            undefined = Undefined(bits, undefined.origin if undefined else span)
        block.put(result, block.get(source)[origin], active, undefined)
        block.put(flag, is_inside, active)

    return step


def _across(form: Form, result: Slot, source: Slot, function: Callable[[Array, Array, Array], Any]) -> Step:
    """`function` gets, with a row for each thread: its value, its warp's values, and which of those count."""
    members = _members(form)

    def rows(values: Array) -> Array:
        return values.reshape(-1, WARP).repeat(WARP, axis=0)

    def step(block: Block, active: Active) -> None:
        counted = (block.get(members) & warp_bits(active.mask))[:, None] & LANE_BITS != 0
        if undefined := block.any_undefined([source]):
            spoilt = (rows(block.undefined_bits(source) != 0) & counted).any(axis=1)
            undefined = Undefined(all_or_none(spoilt), undefined.origin)
        values = block.get(source)
        block.put(result, function(values[:, None], rows(values), counted), active, undefined)

    return step


def _vote(form: Form) -> Step:
    mode = form.need("all", "any", "uni", "ballot")
    result = form.destination(form.type(["b32" if mode == "ballot" else "pred"]))
    source, is_negated = form.predicate()

    def vote(_: Array, votes: Array, counted: Array) -> Any:
        ayes, voters = (counted & (votes != is_negated)) @ LANE_BITS, counted @ LANE_BITS
        return {
            "ballot": ayes,
            "any": ayes != 0,
            "all": ayes == voters,
            "uni": (ayes == 0) | (ayes == voters),
        }[mode]

    return _across(form, result, source, vote)


def _reduce(form: Form) -> Step:
    operation = form.need(*_REDUCTIONS)
    type = form.type(["u32", "s32"] if operation in ("add", "min", "max") else ["b32"])

    def reduce(own: Array, values: Array, counted: Array) -> Any:
        neutral = 0 if operation in ("add", "xor") else own
        return _REDUCTIONS[operation].reduce(np.where(counted, values, neutral), axis=1)

    return _across(form, form.destination(type), form.source(type), reduce)


def _match(form: Form) -> Step:
    form.need("any")
    result, source = form.destination(U32), form.source(form.type(["b32", "b64"]))
    return _across(form, result, source, lambda own, values, counted: (counted & (values == own)) @ LANE_BITS)


def _elect(form: Form) -> Step:
    """The lowest lane is the leader."""
    form.need_hopper()
    leader, chosen = map(form.destination, (U32, PRED), form.vector(2))
    members, lanes = _members(form), np.arange(form.program.width) % WARP

    def step(block: Block, active: Active) -> None:
        voters = block.get(members) & warp_bits(active.mask)
        lowest = np.bitwise_count(~voters & voters - np.uint32(1))
        block.put(leader, lowest, active)
        block.put(chosen, lowest == lanes, active)

    return step


def _active_mask(form: Form) -> Step:
    result = form.destination(form.type(["b32"]))
    return lambda block, active: block.put(result, warp_bits(active.mask), active)


DECODERS: dict[str, Decoder] = {
    "shfl": _shuffle,
    "vote": _vote,
    "redux": _reduce,
    "match": _match,
    "elect": _elect,
    "activemask": _active_mask,
}
