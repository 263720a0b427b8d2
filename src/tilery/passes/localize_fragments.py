"""Give each thread its own copy of a fragment that the program uses as registers."""

from __future__ import annotations

from typing import Any

from tilery.ir import (
    Allocate,
    Body,
    BufferLoad,
    BufferStore,
    DeclBuffer,
    For,
    If,
    Launch,
    Parallel,
    PrimFunc,
    Scope,
    TileOp,
    Var,
    While,
)
from tilery.ir.effects import accesses, memory_written
from tilery.ir.storage import in_scope
from tilery.ir.traversal import map_children, substitute, walk
from tilery.passes.variance import Variance


def localize_fragments(func: PrimFunc) -> PrimFunc:
    """Make local a fragment whose elements all threads store to at once, each with a value of its own.

    Before:  F = T.alloc_fragment((4,), T.int32); F[r] = P[r * 128 + tx]
    After:   F = T.alloc_local((4,), T.int32); F[r] = P[r * 128 + tx]

    As one tile for the block that would be a race. TileLang copies a fragment to every thread if no
    parallel loop or tile operation lays it out, and programs rely on that.
    """

    def rule(node: Any) -> Any:
        if isinstance(node, Launch):
            return node if node.trusted else _localize(node)
        return map_children(node, rule) if isinstance(node, If | For | While) else node

    return map_children(func, rule)


def _localize(launch: Launch) -> Launch:
    nodes = list(walk(launch))
    fragments = {
        node.buffer.data
        for node in nodes
        if isinstance(node, Allocate) and node.buffer.scope is Scope.FRAGMENT
    }
    for node in nodes:
        if isinstance(node, DeclBuffer):
            fragments.discard(node.buffer.data)
        elif fragments and isinstance(node, Parallel | TileOp):
            fragments -= {use.buffer.data for use in accesses(node)}
    if not fragments:
        return launch
    variance = Variance(launch)
    uses = [use for use in accesses(launch) if use.buffer.data in fragments]
    chosen = {
        use.buffer.data
        for use in uses
        if isinstance(use.node, BufferStore) and variance.varies(use.node.value)
    }
    chosen -= {
        use.buffer.data
        for use in uses
        if not isinstance(use.node, BufferLoad | BufferStore) or variance.varies(use.node.indices)
    }
    chosen -= _written_by_some(launch.body, variance)
    return substitute(launch, {data: in_scope(data, Scope.LOCAL) for data in chosen})


def _written_by_some(body: Body, variance: Variance) -> set[Var]:
    """The memory that is stored to by fewer threads than allocate it."""
    found: set[Var] = set()
    for node in walk(body):
        if variance.parts_ways(node):
            found |= memory_written(node) - {
                inner.buffer.data for inner in walk(node) if isinstance(inner, Allocate)
            }
    return found
