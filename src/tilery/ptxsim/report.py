"""What a run cost."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from tilery.errors import Span


@dataclass
class Counts:
    """`instructions` counts one for each warp, by opcode without its modifiers ("mma", "ld")."""

    instructions: Counter[str] = field(default_factory=Counter)
    bank_conflicts: int = 0
    global_sectors: int = 0

    def add(self, other: Counts) -> None:
        self.instructions += other.instructions
        self.bank_conflicts += other.bank_conflicts
        self.global_sectors += other.global_sectors


@dataclass
class Report(Counts):
    """The counts of a whole launch, and the same for each source line."""

    by_line: dict[Span, Counts] = field(default_factory=dict)

    def add(self, other: Counts) -> None:
        super().add(other)
        for span, counts in other.by_line.items() if isinstance(other, Report) else ():
            self.by_line.setdefault(span, Counts()).add(counts)
