"""The instruction set: a decoder for each opcode."""

from tilery.ptxsim.block import Step
from tilery.ptxsim.decoding import Decoder, Form
from tilery.ptxsim.instructions import (
    bulk_copies,
    calls,
    clusters,
    control,
    copies,
    floats,
    integers,
    matrices,
    mbarriers,
    moves,
    tensor_copies,
    transfers,
    warpgroups,
    warps,
)

_FAMILIES = (
    calls,
    clusters,
    control,
    floats,
    integers,
    matrices,
    mbarriers,
    moves,
    tensor_copies,
    transfers,
    warpgroups,
    warps,
)


def _by_type(opcode: str) -> Decoder:
    return lambda form: (floats.DECODERS if form.has(floats.FLOATS) else integers.DECODERS)[opcode](form)


def _or_asynchronous(plain: Decoder) -> Decoder:
    return lambda form: (bulk_copies.store if form.take("async") else plain)(form)


def _copy(form: Form) -> Step | None:
    form.need("async")
    if form.take("bulk"):
        form.need_hopper()
        return (tensor_copies.copy if form.take("tensor") else bulk_copies.copy)(form)
    return (mbarriers.arrive_after_copies if form.take("mbarrier") else copies.copy)(form)


DECODERS: dict[str, Decoder] = {
    **{opcode: decoder for family in _FAMILIES for opcode, decoder in family.DECODERS.items()},
    **{opcode: _by_type(opcode) for opcode in floats.DECODERS.keys() & integers.DECODERS.keys()},
    **{opcode: _or_asynchronous(transfers.DECODERS[opcode]) for opcode in ("st", "red")},
    "cp": _copy,
}
