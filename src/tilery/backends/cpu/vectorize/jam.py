"""Runs several trips of a vector loop through its inner loops together, each with registers of its own.

A row of a sparse matrix times a dense one then reads each nonzero once for many columns.
"""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import Allocate, Bind, Body, BufferStore, Expr, For, If, Stmt, Var, build
from tilery.ir.traversal import defined_vars, free_vars, fresh_copy, substitute, walk

# Eight sums hide the latency of two multiply-add units.
_WAYS = (8, 4, 2)
_MAX_NODES = 250


def is_worth_jamming(loop: For) -> bool:
    nodes = list(walk(loop.body))
    own = _own_vars(loop)
    controls = [
        (node.condition,) if isinstance(node, If) else (node.start, node.stop)
        for node in nodes
        if isinstance(node, If | For)
    ]
    return (
        len(nodes) <= _MAX_NODES
        and any(isinstance(node, For) for node in nodes)
        and all(own.isdisjoint(free_vars(control)) for control in controls)
    )


def in_tiers(loop: For) -> tuple[For, ...]:
    """`loop`, which starts at 0 and has independent trips, as loops that each take fewer trips at once.

    Before:  for c in range(n): s = 0; for p: s += v[p] * X[p, c]; Y[c] = s
    After:   for c in range(n // 2): s = t = 0; for p: (s += v[p] * X[p, 2 * c]; t += ...); ...
             for c in range(n // 2 * 2, n): ...
    """
    tiers: list[For] = []
    done = loop.start
    for ways in _WAYS:
        start, stop = (build.call("floordiv", bound, ways) for bound in (done, loop.stop))
        tiers.append(replace(jammed(loop, ways), start=start, stop=stop))
        done = build.call("mul", stop, ways)
    return (*tiers, replace(loop, start=done))


def even_ways(loop: For) -> int:
    """How many trips to run together with none left over, so that chains of inner loops overlap. Or 1."""
    trips = build.as_int(loop.stop)
    if not trips or not is_worth_jamming(loop):
        return 1
    own = {node.buffer for node in loop.body if isinstance(node, Allocate) and not node.buffer.shape}
    inner = walk(tuple(node for node in loop.body if isinstance(node, For)))
    chains = len(own & {node.buffer for node in inner if isinstance(node, BufferStore)})
    return next((ways for ways in _WAYS if not trips % ways and 0 < ways * chains <= _WAYS[0]), 1)


def jammed(loop: For, ways: int) -> For:
    """The whole groups of `ways` trips."""
    own, group = _own_vars(loop), build.var(loop.var.name)
    copies: list[dict[Var, Expr]] = [
        {var: Var(var.name, var.type) for var in own}
        | {loop.var: build.call("add", build.call("mul", group, ways), way)}
        for way in range(ways)
    ]
    stop = build.call("floordiv", loop.stop, ways)
    return fresh_copy(For(group, loop.start, stop, _interleaved(loop.body, own, copies), span=loop.span))


def _own_vars(loop: For) -> set[Var]:
    """The names and memory that differ between trips."""
    own = {loop.var}
    for node in walk(loop.body):
        if isinstance(node, Allocate) or (
            isinstance(node, Bind) and not own.isdisjoint(free_vars(node.value))
        ):
            own.update(defined_vars(node))
    return own


def _interleaved(body: Body, own: set[Var], copies: list[dict[Var, Expr]]) -> Body:
    statements: list[Stmt] = []
    for node in body:
        if isinstance(node, For):
            statements.append(replace(node, body=_interleaved(node.body, own, copies)))
        elif isinstance(node, If):
            then_body, else_body = (
                _interleaved(arm, own, copies) for arm in (node.then_body, node.else_body)
            )
            statements.append(replace(node, then_body=then_body, else_body=else_body))
        elif isinstance(node, Allocate) or not own.isdisjoint(free_vars(node)):
            statements += [substitute(node, copy) for copy in copies]
        else:
            statements.append(node)
    return tuple(statements)
