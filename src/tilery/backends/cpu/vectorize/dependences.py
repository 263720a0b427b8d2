"""Whether the iterations of a loop may run side by side, and which of its updates are reductions."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from tilery.arith import Analyzer, is_owned_by
from tilery.backends.cpu.vectors import is_prefetch
from tilery.ir import (
    Allocate,
    Bind,
    BufferLoad,
    BufferStore,
    Call,
    Const,
    Expr,
    For,
    If,
    Scope,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import Access, accesses, memory_read
from tilery.ir.intrinsics import identity
from tilery.ir.traversal import defined_vars, free_vars, rewrite, walk
from tilery.passes.guard_accesses import unproved_bounds
from tilery.passes.scoped import throughout

_COMMUTATIVE = ("min", "max", "min_nan", "max_nan", "bit_and", "bit_or", "bit_xor")
_ORDERED = ("min_ordered", "max_ordered")


@dataclass(frozen=True, slots=True)
class Reduction:
    """An element that a loop only updates, as `cell = op(operand, cell)`."""

    op: str
    cell: BufferLoad

    @property
    def neutral(self) -> Const:
        """A value that changes no cell: not -0.0, and not NaN."""
        dtype = self.cell.dtype
        special = {"add": -0.0, "min": math.nan, "max": math.nan} if dtype.is_float else {}
        return build.const(special.get(self.op, identity(self.op.removesuffix("_ordered"), dtype)), dtype)

    def operand(self, value: Expr) -> Expr | None:
        """`operand`, if `value` is `op(operand, cell)`."""
        match value:
            case Call("add" | "sub" as op, (a, b)) if self.op == "add":
                rest = b if op == "add" else build.call("neg", b)
                if a == self.cell or (b == self.cell and op == "add"):
                    return rest if a == self.cell else a
                earlier = self.operand(a)
                return None if earlier is None else build.call(op, earlier, b)
            case Call(op, (a, b)) if op == self.op:
                return a if b == self.cell else b if a == self.cell and op in _COMMUTATIVE else None
        return None


def without_prefetches(loop: For) -> For:
    return rewrite(loop, lambda node: () if is_prefetch(node) else node)


def find_reductions(loop: For, known: Analyzer) -> dict[Var, Reduction] | None:
    """The reductions by their memory, or None if anything else passes between iterations."""
    loop = without_prefetches(loop)
    nodes = list(walk(loop))
    if not all(
        isinstance(node, For | If | Bind | Allocate | BufferStore) for node in nodes if isinstance(node, Stmt)
    ):
        return None
    inner = {var for node in nodes for var in defined_vars(node)}
    by_memory: defaultdict[Var, list[Access]] = defaultdict(list)
    for access in accesses(loop.body):
        if access.buffer.data not in inner:
            by_memory[access.buffer.data].append(access)
    ranges = throughout((loop,), known)
    reductions: dict[Var, Reduction] = {}
    for data, group in by_memory.items():
        if not any(access.writes for access in group):
            continue
        if len({access.buffer for access in group}) > 1:
            return None
        if is_owned_by(loop.var, [access.indices or () for access in group], inner, ranges):
            continue
        if len(group) == 1 and not _is_in_inner_loop(group[0], loop):
            continue  # Lanes store in order, so the last still wins.
        reduction = _as_reduction(group, loop, inner, known)
        if reduction is None:
            return None
        reductions[data] = reduction
    return reductions


def _is_in_inner_loop(access: Access, loop: For) -> bool:
    return any(
        node is access.node for inner in walk(loop.body) if isinstance(inner, For) for node in walk(inner)
    )


def _as_reduction(group: list[Access], loop: For, inner: set[Var], known: Analyzer) -> Reduction | None:
    stores = [access.node for access in group if isinstance(access.node, BufferStore)]
    first = stores[0]
    if not isinstance(first.value, Call) or first.buffer.dtype.kind == "bool":
        return None
    reduction = Reduction(
        "add" if first.value.op == "sub" else first.value.op, BufferLoad(first.buffer, first.indices)
    )
    is_reduction = (
        reduction.op in ("add", *_COMMUTATIVE, *_ORDERED)
        and len(group) == 2 * len(stores)
        and all(
            store.indices == first.indices and reduction.operand(store.value) is not None for store in stores
        )
        and inner.isdisjoint(free_vars(first.indices))
        and not memory_read(first.indices)
        # The cell is updated once after the loop, whichever branches were taken in it.
        and not unproved_bounds(first.buffer, first.indices, known)
        and (first.buffer.scope is not Scope.GLOBAL or any(node is first for node in loop.body))
    )
    return reduction if is_reduction else None
