"""Whether statements give the lockstep result when one thread runs all of them before the next starts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tilery.arith import Analyzer, is_owned_by
from tilery.ir import Allocate, Atomic, Body, BufferStore, For, Stmt, Var, While
from tilery.ir.effects import Access, accesses
from tilery.ir.traversal import defined_vars, walk
from tilery.passes.scoped import throughout
from tilery.passes.variance import Variance


def threads_interfere(
    body: Body, threads: Sequence[Var], variance: Variance, known: Analyzer, private: Iterable[Var] = ()
) -> bool:
    nodes = list(walk(body))
    own = variance.varying.union(private) | {node.buffer.data for node in nodes if isinstance(node, Allocate)}
    by_memory: defaultdict[Var, list[Access]] = defaultdict(list)
    for access in accesses(body):
        if access.buffer.data not in own:
            by_memory[access.buffer.data].append(access)
    contested = [
        group
        for group in by_memory.values()
        if any(access.writes for access in group) and not _order_is_free(group, body, variance)
    ]
    if not contested:
        return False
    changing = variance.varying | {var for node in nodes for var in defined_vars(node)}
    known = throughout(body, known)
    return not all(
        len({access.buffer for access in group}) == 1
        and all(
            is_owned_by(var, [access.indices or () for access in group], changing, known) for var in threads
        )
        for group in contested
    )


def _order_is_free(group: list[Access], body: Body, variance: Variance) -> bool:
    first = group[0].node
    if isinstance(first, Atomic) and len(group) == 1:
        return True
    if isinstance(first, Atomic):
        return all(
            isinstance(access.node, Atomic) and access.node.op == first.op and access.node.previous is None
            for access in group
        )
    return len(group) == 1 and isinstance(first, BufferStore) and _last_thread_wins(first, body, variance)


def _last_thread_wins(store: BufferStore, body: Body, variance: Variance) -> bool:
    """Whether each thread makes `store` at most once, or all make the very same sequence of them."""
    loops = [node for node in walk(body) if isinstance(node, For | While) and _holds(node, store)]
    if not loops:
        return True
    around = [node for node in walk(loops[0]) if isinstance(node, Stmt) and _holds(node, store)]
    return not variance.varies(store) and all(
        node is store or (isinstance(node, For) and not variance.loop_diverges(node)) for node in around
    )


def _holds(outer: Stmt, inner: Stmt) -> bool:
    return any(node is inner for node in walk(outer))
