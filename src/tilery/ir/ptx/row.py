"""What one row of the instruction table says: the operands, the effects and the PTX."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_ARRAY = re.compile(r"(in|out|inout) (\w+)\[(.+)\]")


class Operand(NamedTuple):
    """`kind` is one of these.

    b16, b32, b64, f32, f64   a value in a register; with an `access`, `count` of them in a local array
    pred                      a bool
    shared, global, generic   an address in that state space
    const                     an integer constant, whose digits are pasted
    one|two|three             an integer constant, which picks the word that is pasted
    """

    name: str
    kind: str
    access: str = ""  # "in", "out" or "inout"
    count: str = ""  # type: ignore[assignment]  # a number, the name of a constant, or such as "n/2"

    @property
    def is_constant(self) -> bool:
        return self.kind == "const" or "|" in self.kind


@dataclass(frozen=True)
class Instruction:
    """`signature` reads "d: out b32[count], row: shared, count: const -> b32".

    `ptx` names the operands as `$d` or `${d}`, and the value as `$result`.
    """

    signature: str
    ptx: str
    since: int = 70  # the least architecture, as in sm_70
    specific: bool = False  # whether only that architecture's "a" variant has it
    has_effect: bool = True
    orders_memory: bool = True  # whether loads and stores must stay on their side of it
    completed_by: str = ""  # the wait until which it goes on using memory, unless it has a `barrier` operand

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        declared = (part.partition(":") for part in self.signature.partition("->")[0].split(","))
        return tuple(_operand(name.strip(), kind.strip()) for name, _, kind in declared if kind)

    @property
    def result(self) -> str:
        """The kind of its value, or "" if it has none."""
        return self.signature.partition("->")[2].strip()

    @property
    def needs(self) -> str:
        return f"sm_{self.since}a" if self.specific else f"sm_{self.since} or later"

    def exists_on(self, arch: str) -> bool:
        if self.specific:
            return arch == f"sm_{self.since}a"
        return int(arch.removeprefix("sm_").rstrip("af")) >= self.since


def _operand(name: str, kind: str) -> Operand:
    array = _ARRAY.fullmatch(kind)
    return Operand(name, array[2], array[1], array[3]) if array else Operand(name, kind)
