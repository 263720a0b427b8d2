"""The calls that the parser could not inline: CUDA's `printf` and `assert`. And `trap`."""

from __future__ import annotations

import re
import struct
import sys

import numpy as np

from tilery.ptxsim.block import Active, Block, Instruction, Step
from tilery.ptxsim.decoding import Decoder, Form
from tilery.ptxsim.faults import SimulationError, unsupported
from tilery.ptxsim.memory import Pointer, locate, locate_addresses
from tilery.ptxsim.parser import Address, Register
from tilery.ptxsim.scalars import U64

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|z|j|t|)(.?)", re.DOTALL)
_INTEGER_BITS = {"hh": 8, "h": 16, "": 32}


class _Reader:
    """One thread's view of memory, with a cursor in the packed arguments of a `printf`."""

    def __init__(self, block: Block, instruction: Instruction, thread: int, cursor: int = 0) -> None:
        self.block, self.instruction, self.thread, self.cursor = block, instruction, thread, cursor

    def rest(self, address: int, size_bytes: int) -> bytes:
        """From `address` to the end of its variable, or to a length that no message reaches."""
        where = np.array([self.thread]), np.array([address], np.int64)
        (piece,) = locate_addresses(self.block, self.instruction, None, *where, size_bytes)
        length = min(piece.region.base + piece.region.size_bytes - int(piece.addresses[0]), 1 << 16)
        return piece.region.data[piece.places.offsets[0] :][:length].tobytes()

    def text(self, address: int) -> str:
        return self.rest(address, 1).partition(b"\0")[0].decode(errors="replace") if address else "(null)"

    def argument(self, code: str) -> int:
        size = struct.calcsize(code)
        self.cursor += -self.cursor % size + size
        value: int = struct.unpack_from(code, self.rest(self.cursor - size, size))[0]
        return value

    def convert(self, match: re.Match[str]) -> str:
        flags, width, precision, length, letter = match.groups()
        if letter == "%":
            return "%"
        width = str(self.argument("i")) if width == "*" else width
        if precision == "*":
            precision = str(given) if (given := self.argument("i")) >= 0 else None
        spec = f"%{flags}{width}{'' if precision is None else f'.{precision}'}"
        if letter in set("diuoxX"):
            bits = _INTEGER_BITS.get(length, 64)
            value = self.argument("q" if bits == 64 else "i") % (1 << bits)
            return (spec + letter) % (value - (value >> bits - 1 << bits) * (letter in "di"))
        if letter in set("eEfFgG"):
            return (spec + letter) % self.argument("d")
        match letter:
            case "s":
                return (spec + "s") % self.text(self.argument("q"))
            case "c":
                return (spec + "s") % chr(self.argument("i") & 0xFF)
            case "p":
                return (spec + "s") % hex(self.argument("Q"))
        raise unsupported(f"printf cannot convert {match[0]!r}")


def _failure(reader: _Reader, address: int) -> SimulationError:
    message, thread = reader.text(address), reader.block.name_thread(reader.thread)
    error = SimulationError(f"{thread} fails an assert: {message}", kind="assertion")
    error.assertion = message
    return error


def _trap(form: Form) -> Step:
    """A register named `failure` points to the message, if there is one in scope."""
    message = (
        form.source(U64, "failure") if isinstance(form.statement.scope.find("failure"), Register) else None
    )

    def step(block: Block, active: Active) -> None:
        thread = active.threads[0]
        if message is None:
            raise SimulationError(f"{block.name_thread(thread)} traps", kind="assertion")
        raise _failure(_Reader(block, form.instruction, thread), int(block.get(message)[thread]))

    return step


def _call(form: Form) -> Step:
    name = next((operand for operand in form.operands if isinstance(operand, str)), "nothing")
    if name not in ("vprintf", "__assertfail"):
        raise form.refuse(f"the call to {name} is external, indirect or recursive")
    form.take("uni")
    instruction = form.instruction
    returned = form.vector(1) if isinstance(form.operands[0], list) else []
    form.operand()
    names = form.vector(2 if name == "vprintf" else 5)[:2] + returned
    form.operands[:0] = [Address(name, 0) for name in names]
    first, second, *results = [form.pointer("param") for _ in names]

    def load(block: Block, active: Active, pointer: Pointer) -> list[int]:
        (piece,) = locate(block, instruction, pointer, active.threads, 8)
        return list(piece.read()[0].view(np.int64).ravel().tolist())

    def fail(block: Block, active: Active) -> None:
        raise _failure(_Reader(block, instruction, active.threads[0]), load(block, active, first)[0])

    def print_(block: Block, active: Active) -> None:
        counts = []
        calls = zip(active.threads, load(block, active, first), load(block, active, second), strict=True)
        for thread, template, arguments in calls:
            reader = _Reader(block, instruction, int(thread), arguments)
            text = reader.text(template)
            sys.stdout.write(_CONVERSION.sub(reader.convert, text))
            counts.append(sum(match[5] != "%" for match in _CONVERSION.finditer(text)))
        for result in results:
            (piece,) = locate(block, instruction, result, active.threads, 4)
            piece.write(np.array(counts, np.int32)[:, None].view(np.uint8), None)

    return print_ if name == "vprintf" else fail


DECODERS: dict[str, Decoder] = {"call": _call, "trap": _trap}
