"""Barriers in memory, clusters and bulk copies."""

from __future__ import annotations

from tilery.ir.ptx.row import Instruction

ROWS: dict[str, Instruction] = {}
