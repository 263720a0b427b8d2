"""What a compiled kernel takes of a GPU."""

from __future__ import annotations

from dataclasses import asdict, dataclass


@dataclass(frozen=True, slots=True)
class Resources:
    """Of several launches, the most that any one takes."""

    registers: int  # of a thread
    spill_bytes: int  # what a thread stores to make room in its registers
    shared_bytes: int  # of a block
    stack_bytes: int  # of a thread: its spills, and the arrays that it indexes by run-time values

    def __getitem__(self, name: str) -> int:
        return int(asdict(self)[name])
