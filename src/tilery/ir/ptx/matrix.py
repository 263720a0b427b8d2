"""The instructions of the tensor cores, and those that feed them."""

from __future__ import annotations

from tilery.ir.ptx.row import Instruction

ROWS: dict[str, Instruction] = {}
