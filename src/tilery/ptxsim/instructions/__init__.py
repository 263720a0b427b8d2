"""The instruction set: a decoder for each opcode."""

from tilery.ptxsim.decoding import Decoder
from tilery.ptxsim.instructions import calls, control, floats, integers, matrices, moves, transfers, warps


def _by_type(opcode: str) -> Decoder:
    return lambda form: (floats.DECODERS if form.has(floats.FLOATS) else integers.DECODERS)[opcode](form)


DECODERS: dict[str, Decoder] = {
    opcode: decoder
    for family in (calls, control, floats, integers, matrices, moves, transfers, warps)
    for opcode, decoder in family.DECODERS.items()
} | {opcode: _by_type(opcode) for opcode in floats.DECODERS.keys() & integers.DECODERS.keys()}
