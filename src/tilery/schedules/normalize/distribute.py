"""Distribute loops over their statements, until each nest holds one store."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilery.arith import Analyzer, is_owned_by
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Expr,
    For,
    If,
    Node,
    Scope,
    Select,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import Access, accesses, commute, memory_read, memory_written
from tilery.ir.traversal import defined_vars, free_vars, rewrite, substitute, walk
from tilery.passes.simplify import simplify_body
from tilery.schedules.normalize.folds import as_fold
from tilery.schedules.normalize.forms import ZERO, Axis, Stage, count_nodes, uses, within

# A larger value is stored, so that a chain of names cannot grow exponentially.
_LARGEST_INLINED_NODES = 120


class Irregular(Exception):
    """The nest has no normal form. The message says why."""


def distribute(nest: Stmt, known: Analyzer) -> list[Stage]:
    """The stages of `nest`, in order. Memory that it allocates gains an axis for each loop around that.

    Before:  for i: s = T.alloc_var(..., 0); (for k: s += A[i, k]); B[i] = s
    After:   s[i] = 0;  s[i] += sum(A[i, k] for k);  B[i] = s[i]
    """
    counters = {var for node in walk(nest) for var in defined_vars(node)}
    pieces = _Distributor(counters).body((nest,), known)
    return [_classified(piece, known) for piece in pieces]


class _Distributor:
    """Its stages are pieces: all their loops are among their axes, in order, and none has a fold yet."""

    def __init__(self, counters: set[Var]) -> None:
        self._counters = counters
        self._own: list[Buffer] = []  # what the loops that are still open have allocated

    def body(self, body: Body, known: Analyzer) -> list[Stage]:
        pieces: list[Stage] = []
        while body:
            node, body = body[0], body[1:]
            match node:
                case Allocate(buffer):
                    self._own.append(buffer)
                case Bind():
                    body = _without_name(node, body)
                case BufferStore():
                    pieces += _stores(node)
                case If():
                    pieces += self._branches(node, known)
                case For():
                    pieces += self._loop(node, known)
                case _:
                    raise Irregular(f"it holds a `{type(node).__name__.lower()}`")
        return pieces

    def _branches(self, node: If, known: Analyzer) -> list[Stage]:
        arms = [self.body(arm, known) for arm in (node.then_body, node.else_body)]
        match arms:
            case [[Stage((), build.TRUE, first)], [Stage((), build.TRUE, second)]] if _cell(first) == _cell(
                second
            ) and first.buffer.data not in memory_read((first, second)):
                return _stores(replace(first, value=Select(node.condition, first.value, second.value)))
        pieces = [
            replace(piece, guard=build.all_of([condition, piece.guard]))
            for arm, condition in zip(arms, (node.condition, build.call("not", node.condition)), strict=True)
            for piece in arm
        ]
        changing = tuple(piece for piece in pieces if piece.axes or piece is not pieces[-1])
        if not memory_written(changing).isdisjoint(memory_read(node.condition)):
            raise Irregular("a branch changes its own condition")
        return pieces

    def _loop(self, node: For, known: Analyzer) -> list[Stage]:
        bounds = (node.start, node.stop)
        if memory_read(bounds) or not self._counters.isdisjoint(free_vars(bounds)):
            raise Irregular(f"the bounds of {node.var.name} depend on data or on another loop")
        extent = known.simplify(build.call("max", build.call("sub", node.stop, node.start), 0))
        axis, body, count = Axis(node.var, extent), node.body, len(self._own)
        known = within([axis], known)
        if node.start != ZERO:
            body = simplify_body(substitute(body, {node.var: build.call("add", node.var, node.start)}), known)
        pieces = self.body(body, known)
        if any(not self._counters.isdisjoint(free_vars(each.shape)) for each in self._own[count:]):
            raise Irregular("the size of a temporary depends on a loop")
        wider = {
            each: build.buffer(each.name, (extent, *each.shape), each.dtype, Scope.GLOBAL)
            for each in self._own[count:]
        }
        self._own[count:] = wider.values()

        def expand(part: Node) -> Node:
            if isinstance(part, BufferLoad | BufferStore) and part.buffer in wider:
                return replace(part, buffer=wider[part.buffer], indices=(node.var, *part.indices))
            return part

        pieces = [rewrite(piece, expand) for piece in pieces]
        before = _peel(pieces, axis, ZERO, known.assuming(build.call("gt", axis.var, 0)), known)
        last = build.call("sub", extent, 1)
        pieces.reverse()
        after = _peel(pieces, axis, last, known.assuming(build.call("lt", axis.var, last)), known)
        pieces.reverse()
        _check_distribution(axis, pieces, known)
        return [*before, *(replace(piece, axes=(axis, *piece.axes)) for piece in pieces), *reversed(after)]


def _cell(store: BufferStore) -> BufferLoad:
    return BufferLoad(store.buffer, store.indices)


def _stores(store: BufferStore) -> list[Stage]:
    """`c = (0 if k == 0 else c) + x` is an initialisation and an update."""
    cell = _cell(store)
    for node in walk(store.value):
        if isinstance(node, Select) and node.if_false == cell and node is not store.value:
            update = rewrite(store, lambda part, chosen=node: cell if part == chosen else part)  # type: ignore[misc]
            reads = [each for each in walk(store.value) if each == cell]
            is_only_read = sum(each.buffer.data is cell.buffer.data for each in accesses(update)) == 2
            if len(reads) == 1 and is_only_read:
                return [
                    Stage((), node.condition, replace(store, value=node.if_true)),
                    Stage((), build.TRUE, update),
                ]
    return [Stage((), build.TRUE, store)]


def _without_name(bind: Bind, rest: Body) -> Body:
    """`rest` with the value written out, or kept in a variable if its memory changes meanwhile."""
    users = [at for at, node in enumerate(rest) if bind.var in free_vars(node)]
    if not users:
        return rest
    meanwhile = rest[: users[-1] + (not isinstance(rest[users[-1]], BufferStore))]
    is_stable = memory_written(meanwhile).isdisjoint(memory_read(bind.value))
    if is_stable and count_nodes(bind.value) <= _LARGEST_INLINED_NODES:
        return substitute(rest, {bind.var: bind.value})
    held = build.buffer(bind.var.name, (), bind.var.dtype, Scope.VAR)
    store = BufferStore(held, (), bind.value, span=bind.span)
    return (Allocate(held), store, *substitute(rest, {bind.var: _cell(store)}))


def _peel(pieces: list[Stage], axis: Axis, end: Expr, elsewhere: Analyzer, known: Analyzer) -> list[Stage]:
    """Take out of `pieces` those that run only when the counter is at `end`, and can go first."""
    peeled, kept = list[Stage](), list[Stage]()
    for piece in pieces:
        runs_once = not uses(piece.store.indices, [axis]) and elsewhere.proves(piece.guard, False)
        (peeled if runs_once and commute(piece, tuple(kept)) else kept).append(piece)
    pieces[:] = kept
    runs = build.call("gt", axis.extent, 0)
    guarded = [replace(piece, guard=build.all_of([runs, piece.guard])) for piece in peeled]
    return [substitute(piece, {axis.var: end}) for piece in guarded]


def _is_owned(axis: Axis, group: list[Access], pieces: list[Stage], known: Analyzer) -> bool:
    others = [each for piece in pieces for each in piece.axes if each != axis]
    return len({access.buffer for access in group}) == 1 and is_owned_by(
        axis.var,
        [access.indices or () for access in group],
        {each.var for each in others},
        within(others, known),
    )


def _check_distribution(axis: Axis, pieces: list[Stage], known: Analyzer) -> None:
    users: defaultdict[Var, list[Stage]] = defaultdict(list)
    for piece in pieces:
        for data in {access.buffer.data for access in accesses(piece)}:
            users[data].append(piece)
    for data in memory_written(tuple(pieces)):
        sharing = users[data]
        group = [access for access in accesses(tuple(sharing)) if access.buffer.data is data]
        if len(sharing) == 1 or _is_owned(axis, group, sharing, known):
            continue
        folds = [as_fold(piece, ()) if piece.store.buffer.data is data else None for piece in sharing]
        if not all(each and each.fold and each.fold.op == "add" for each in folds):
            raise Irregular(f"the iterations of {axis.var.name} pass values through {data.name}")


def _classified(piece: Stage, known: Analyzer) -> Stage:
    """`piece` with only its independent loops as axes. The others must be those of a fold."""
    piece = replace(piece, guard=known.simplify(piece.guard))
    store, known = piece.store, within(piece.axes, known)
    spatial = tuple(axis for axis in piece.axes if uses(store.indices, [axis]))
    group = [access for access in accesses(piece) if access.buffer.data is store.buffer.data]
    if (
        memory_read(store.indices)
        or any((access.buffer, access.indices) != (store.buffer, store.indices) for access in group)
        or not all(_is_owned(axis, group, [piece], known) for axis in spatial)
    ):
        raise Irregular(f"its iterations may touch the same element of {store.buffer.name}")
    if spatial == piece.axes:
        return piece
    folded = as_fold(replace(piece, axes=spatial), tuple(axis for axis in piece.axes if axis not in spatial))
    if folded is None:
        raise Irregular(f"its updates of {store.buffer.name} must keep their order")
    return folded
