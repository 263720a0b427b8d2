"""What an `Atomic` computes."""

from __future__ import annotations

from tilery.ir import build
from tilery.ir.nodes import Expr

MEMORY_ORDERS = ("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")


def updated(op: str, old: Expr, value: Expr) -> Expr:
    """What it leaves in its element."""
    return old if op == "load" else value if op == "exchange" else build.call(op, old, value)
