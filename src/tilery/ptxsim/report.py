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


@dataclass
class Report(Counts):
    """The counts of a whole launch, and the same for each source line."""

    by_line: dict[Span, Counts] = field(default_factory=dict)
