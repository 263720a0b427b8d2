"""The state of a running launch, and of each of its blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilery.backends.interpreter.independence import Sharing
from tilery.backends.interpreter.memory import Storage, View
from tilery.backends.interpreter.races import Grid, IterationLog
from tilery.backends.interpreter.values import Lanes, Mask, Taint, Value
from tilery.errors import KernelError, Span, quote
from tilery.ir.nodes import Buffer, Call, Var

if TYPE_CHECKING:
    from tilery.backends.interpreter.concurrent.team import Member


ABSENT_LANE = ""  # stands for a buffer's name, among the reads of fresh memory


@dataclass(slots=True)
class Run:
    """What the blocks of a launch share. Dictionaries of `id`s spare comparing trees."""

    grid: Grid
    cell_bytes: dict[Var, int]
    constants: dict[int, Value] = field(default_factory=dict)
    sharing: dict[int, Sharing] = field(default_factory=dict)
    # The reads of fresh memory, by line and buffer name. Their numbers, from 1, are the taints.
    fresh_reads: dict[tuple[Span | None, str], int] = field(default_factory=dict)
    # The rest is for launches that are concurrent.
    cluster_size: int = 1
    is_thread_level: bool = False
    # The first buffer of each memory that has an address.
    memories: list[Buffer] = field(default_factory=list)
    instruction: Callable[[Block, Call, Lanes], object] | None = None

    def taint_for(self, span: Span | None, buffer: Buffer) -> int:
        return self.fresh_reads.setdefault((span, buffer.name), len(self.fresh_reads) + 1)


@dataclass(slots=True)
class Block:
    run: Run
    values: dict[Var, Value] = field(default_factory=dict)
    storages: dict[Var, Storage] = field(default_factory=dict)
    views: dict[Buffer, View] = field(default_factory=dict)
    # Inside a `Parallel`, a log for each memory on which its iterations might race.
    logs: dict[Var, IterationLog] = field(default_factory=dict)
    # The lanes that have skipped the rest of the innermost loop's body.
    continued: Mask = False
    span: Span | None = None
    rank: int = 0
    member: Member | None = None

    def fork(self) -> Block:
        return Block(self.run, dict(self.values), dict(self.storages), dict(self.views), span=self.span)

    def require_defined(self, taint: Taint, mask: Mask, role: str) -> None:
        """Report it if an active lane's value comes from fresh memory. `role` says where it has got to."""
        if taint is None or not (number := int(np.max(taint * mask))):
            return
        span, name = list(self.run.fresh_reads)[number - 1]
        where = "" if self.span == span else quote(self.span)
        if name == ABSENT_LANE:
            raise KernelError(
                f"this shuffle reads a lane that takes no part in it, and {role}{where} depends on it",
                kind="uninitialized",
                hint="read only lanes that exist, that reach this line and that the mask names",
                span=span,
            )
        raise KernelError(
            f"this reads an uninitialised element of {name}, and {role}{where} depends on it",
            kind="uninitialized",
            hint=f"write {name} before reading it, for example with T.clear, T.fill or T.copy; "
            "tiles and allocated outputs start undefined",
            span=span,
        )
