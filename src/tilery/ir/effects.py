"""Which memory a piece of IR reads and writes."""

from __future__ import annotations

from typing import NamedTuple

from tilery.ir.build import TRUE
from tilery.ir.nodes import (
    AddressOf,
    Atomic,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Copy,
    Expr,
    Fill,
    Gemm,
    Node,
    Print,
    Reduce,
    Region,
    Scan,
    Var,
)
from tilery.ir.traversal import Tree, walk

_ACCESSING = frozenset({BufferLoad, AddressOf, BufferStore, Atomic, Copy, Fill, Gemm, Reduce, Scan})


class Access(NamedTuple):
    node: Node
    buffer: Buffer
    indices: tuple[Expr, ...] | None  # None when it is more than one element
    reads: bool
    writes: bool


def own_accesses(node: Node) -> list[Access]:
    """The accesses that this very node makes, without those of its children."""

    def region(of: Region, reads: bool = True, writes: bool = False) -> Access:
        return Access(node, of.buffer, None, reads, writes)

    if isinstance(node, BufferLoad):
        return [Access(node, node.buffer, node.indices, True, False)]
    if isinstance(node, AddressOf):
        return [Access(node, node.buffer, None, not node.writes, node.writes)]
    match node:
        case BufferStore() | Atomic():
            return [Access(node, node.buffer, node.indices, isinstance(node, Atomic), True)]
        case Copy():
            return [region(node.src), region(node.dst, node.atomic is not None, True)]
        case Fill():
            return [region(node.dst, False, True)]
        case Gemm():
            return [region(node.a), region(node.b), region(node.c, node.clear != TRUE, True)]
        case Reduce():
            return [region(node.src), region(node.dst, not node.clear, True)]
        case Scan():
            return [region(node.src), region(node.dst, False, True)]
        case _:
            return []


def accesses(tree: Tree) -> list[Access]:
    return [access for node in walk(tree) if type(node) in _ACCESSING for access in own_accesses(node)]


def memory_read(tree: Tree) -> set[Var]:
    """The `data` of each buffer that is read."""
    return {access.buffer.data for access in accesses(tree) if access.reads}


def memory_written(tree: Tree) -> set[Var]:
    """The `data` of each buffer that is written."""
    return {access.buffer.data for access in accesses(tree) if access.writes}


def barrier_memory(tree: Tree) -> set[Var]:
    """The `data` of each buffer that holds mbarriers, whose operations need no other ordering."""
    addresses = [
        node.barrier if isinstance(node, Copy) else node.args[0 if node.op.startswith("mbarrier_") else -1]
        for node in walk(tree)
        if isinstance(node, Copy)
        or (isinstance(node, Call) and node.op.startswith(("mbarrier_", "bulk_copy_to_cluster")))
    ]
    return {part.buffer.data for part in walk(tuple(filter(None, addresses))) if isinstance(part, AddressOf)}


def prints(tree: Tree) -> bool:
    return any(isinstance(node, Print) for node in walk(tree))


def commute(a: Tree, b: Tree) -> bool:
    """Whether neither writes memory that the other reads or writes, and at most one prints."""
    if prints(a) and prints(b):
        return False
    written = memory_written(a)
    return written.isdisjoint(memory_read(b)) and (written | memory_read(a)).isdisjoint(memory_written(b))
