"""Puts barriers wherever threads in lockstep would have passed values through memory.

Each statement is summed up by the accesses that can come before its first barrier, and those that can
come after its last. A barrier goes between two statements when the one's conflict with the other's.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilery import dtypes
from tilery.arith.analyzer import reads_memory
from tilery.backends.gpu import groups, shared_memory
from tilery.backends.gpu.divergence import Converger
from tilery.backends.gpu.groups import Group
from tilery.backends.gpu.hazards import Hazards, Touch
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.touches import TouchFinder, limited, out_of_loop, synchronizes_itself
from tilery.errors import CompileError, Span
from tilery.ir import (
    Atomic,
    Bind,
    Body,
    Break,
    Buffer,
    BufferStore,
    Call,
    Evaluate,
    Expr,
    For,
    If,
    PrimFunc,
    Scope,
    Stmt,
    While,
    build,
)
from tilery.ir.traversal import map_children, walk
from tilery.ir.warps import NAMED_BARRIERS
from tilery.passes.simplify import escaping_jumps, is_index_arithmetic

_FREE_BARRIERS = range(1, NAMED_BARRIERS)


def insert_barriers(
    func: PrimFunc, model: GpuModel, *, by_hand: Collection[Buffer] | None = None
) -> PrimFunc:
    """A program may order its own buffers `by_hand`. It cannot do so for the memory that the compiler adds.

    Before:  S[tx] = A[tx]; B[tx] = S[63 - tx]
    After:   S[tx] = A[tx]; T.sync_threads(); B[tx] = S[63 - tx]
    """
    launch = groups.launch_of(func)
    if launch.thread_level:
        return func
    inserter = _Inserter(func, model, by_hand)
    body = inserter.body(launch.body, _Place(groups.whole_block(launch))).body
    func = groups.with_launch(func, replace(launch, body=body))
    return shared_memory.reserve(func, list(inserter.vote_cells.values()), model)


class _Place(NamedTuple):
    group: Group
    is_diverged: bool = False
    conditions: tuple[Expr, ...] = ()


@dataclass(frozen=True, slots=True)
class _Summary:
    body: Body
    first: list[Touch] = field(default_factory=list)  # can come before any barrier of `body`
    last: list[Touch] = field(default_factory=list)  # can come after all of them
    is_closed: bool = False  # every way through it has a barrier
    at_jumps: list[Touch] | None = None  # as `last`, if it can break or continue
    orders: Group | None = None  # it is a barrier of these threads alone


class _Inserter:
    def __init__(self, func: PrimFunc, model: GpuModel, by_hand: Collection[Buffer] | None) -> None:
        self._launch = launch = groups.launch_of(func)
        self._model = model
        # Tiles that share a place may have one `data` by now, so the name counts too.
        self._by_hand = None if by_hand is None else {(each.data, each.name) for each in by_hand}
        self._finder = TouchFinder(launch)
        self._variances = groups.Variances(launch)
        self._bytes = shared_memory.placements(func)
        nodes = list(walk(launch.body))
        definitions = {
            node.var: node.value for node in nodes if type(node) is Bind and is_index_arithmetic(node.value)
        }
        self._hazards = Hazards(launch, self._variances, definitions)
        taken = {
            build.as_int(node.args[0])
            for node in nodes
            if type(node) is Call and node.op in ("sync_named", "arrive_named")
        }
        self._free_names = [name for name in _FREE_BARRIERS if name not in taken]
        # A block reserves all ids up to its highest. But ids that users compute count from the low end too.
        self._free_names.sort(reverse=None in taken)
        self._barriers = {groups.whole_block(launch): Call("sync_threads", (), dtypes.int32)}
        self.vote_cells: dict[Group, Buffer] = {}

    # Sequences

    def body(self, body: Body, place: _Place) -> _Summary:
        return _joined(self._separated(self._summaries(body, place), place))

    def _summaries(self, body: Body, place: _Place) -> list[_Summary]:
        return [summary for node in body for summary in self._statement(node, place)]

    def _separated(
        self, summaries: Iterable[_Summary], place: _Place, before: Sequence[Touch] = ()
    ) -> list[_Summary]:
        done: list[_Summary] = []
        pending = list(before)
        for summary in summaries:
            for group in self._groups_to_order(pending, summary.first, place):
                done.append(self._barrier_summary(group, place, summary.body[0].span))
                pending = _after(pending, done[-1])
            done.append(summary)
            pending = _after(pending, summary)
        return done

    def _groups_to_order(self, earlier: list[Touch], later: list[Touch], place: _Place) -> list[Group]:
        needed: dict[Group, None] = {}
        for a in earlier:
            for b in later:
                if not self._conflict(a, b, place):
                    continue
                if not (a.is_concurrent and b.is_concurrent):
                    return [place.group]
                # Another role may be waiting for these, so it must not be asked to join them.
                first = min(a.group.first, b.group.first)
                needed[Group(first, max(sum(a.group), sum(b.group)) - first)] = None
        return list(needed)

    def _conflict(self, a: Touch, b: Touch, place: _Place) -> bool:
        if a.kind == b.kind and a.kind != "write":
            return False
        is_signal = "signal" in (a.kind, b.kind)
        if self._by_hand is not None:
            are_own = all((each.buffer.data, each.buffer.name) in self._by_hand for each in (a, b))
            if is_signal or (are_own and a.buffer.data is b.buffer.data):
                return False
        if a.buffer.data is not b.buffer.data and not is_signal:
            ranges = self._bytes.get(a.buffer.data), self._bytes.get(b.buffer.data)
            if not (ranges[0] and ranges[1] and shared_memory.overlap(ranges[0], ranges[1])):
                return False
            a = replace(a, indices=None)
        # The language gives global memory no order, so it gets one only where that is cheap.
        if a.buffer.scope is Scope.GLOBAL and place.is_diverged:
            return False
        if a.is_concurrent and b.is_concurrent and a.group.is_apart_from(b.group):
            return False
        for ordered in (a.ordered_within, b.ordered_within):
            if ordered and ordered.covers(a.group) and ordered.covers(b.group):
                return False
        a, b = a.under(*place.conditions), b.under(*place.conditions)
        if is_signal:
            return self._hazards.leaves_out(*((a, b) if a.kind == "signal" else (b, a)))
        return self._hazards.cross_threads(a, b)

    # Barriers

    def _barrier(self, group: Group, span: Span | None) -> Evaluate:
        if group not in self._barriers:
            if not self._free_names:
                raise CompileError(
                    f"this kernel needs more than {len(_FREE_BARRIERS)} named barriers",
                    hint="use fewer different ranges of threads, or fewer ids in T.sync_threads",
                    span=span,
                )
            operands = tuple(
                build.const(each, dtypes.int32) for each in (self._free_names.pop(0), group.count)
            )
            self._barriers[group] = Call("sync_named", operands, dtypes.int32)
        return Evaluate(self._barriers[group], span=span)

    def _barrier_summary(self, group: Group, place: _Place, span: Span | None) -> _Summary:
        barrier = self._barrier(group, span)
        if group == place.group:
            return _Summary((barrier,), is_closed=True)
        return _Summary((If(groups.membership(group, self._launch), (barrier,), span=span),), orders=group)

    def _converged(self, summary: _Summary, place: _Place) -> _Summary:
        """Of a branch or loop in which threads part ways. The outermost one is rewritten."""
        if place.is_diverged or place.group not in self._barriers:
            return summary

        def vote_cell() -> Buffer:
            return self.vote_cells.setdefault(
                place.group, build.buffer("vote", (1,), dtypes.int32, Scope.SHARED)
            )

        (node,) = summary.body
        converger = Converger(self._barrier(place.group, node.span), self._variances[place.group], vote_cell)
        return replace(summary, body=converger.converged(node)) if converger.holds_barrier(node) else summary

    # Statements

    def _statement(self, node: Stmt, place: _Place) -> list[_Summary]:
        match node:
            case Evaluate(Call("sync_threads")):
                return [self._barrier_summary(place.group, place, node.span)]
            case Evaluate(Call("sync_named", (_, count))) if build.as_int(count) == place.group.count:
                return [_Summary((node,), is_closed=not place.is_diverged)]
            case If() | For() | While() if not self._matters(node):
                return [_Summary((node,), at_jumps=[] if escaping_jumps(node) else None)]
            case While(condition, body) if self._finder.of(condition, place.group).begun:
                test = If(build.call("not", condition), (Break(),), span=node.span)
                if self._finder.is_touched_by(While(build.TRUE, body)) or self._has_barriers(node):
                    return self._statement(While(build.TRUE, (test, *body), span=node.span), place)
            case If(condition):
                return self._after_operands(node, (condition,), place)
            case For(_, start, stop):
                return self._after_operands(node, (start, stop), place)
            case While():
                return [self._loop(node, place)]
            case BufferStore() | Atomic():
                operands = self._finder.of((*node.indices, node.value), place.group).begun
                if operands and self._groups_to_order(operands, self._leaf(node, place).first[-1:], place):
                    return self._after_operands(node, (*node.indices, node.value), place)
        return [self._leaf(node, place)]

    def _matters(self, node: Stmt) -> bool:
        return self._finder.is_touched_by(node) or self._has_barriers(node)

    def _has_barriers(self, node: Stmt) -> bool:
        return any(
            type(part) is Call
            and (part.op == "sync_threads" or part.op.endswith("_wait") or "arrive" in part.op)
            for part in walk(node)
        )

    def _leaf(self, node: Stmt, place: _Place) -> _Summary:
        begun, ended = self._finder.of(node, place.group)
        return _Summary((node,), begun, ended, at_jumps=ended if escaping_jumps(node) else None)

    def _after_operands(self, node: Stmt, operands: tuple[Expr, ...], place: _Place) -> list[_Summary]:
        """Read what `node` needs into names, so that a barrier can come between."""
        varies = self._variances[place.group].varies
        is_split = isinstance(node, If) and node.else_body and varies(node.condition)
        names = {
            operand: build.var("taken" if isinstance(node, If) else "operand", operand.dtype)
            for operand in operands
            if self._finder.of(operand, place.group).begun or (is_split and reads_memory(operand))
        }
        for variance in self._variances.values():
            variance.varying.update(name for operand, name in names.items() if variance.varies(operand))
        reads = [self._leaf(Bind(name, operand, span=node.span), place) for operand, name in names.items()]
        node = map_children(node, lambda child: names.get(child, child) if isinstance(child, Expr) else child)
        match node:
            case If():
                return reads + self._branches(node, place)
            case For():
                return [*reads, self._loop(node, place)]
        return [*reads, self._leaf(node, place)]

    def _branches(self, node: If, place: _Place) -> list[_Summary]:
        if not self._variances[place.group].varies(node.condition):
            arms = self.body(node.then_body, place), self.body(node.else_body, place)
            jumps = [arm.at_jumps for arm in arms if arm.at_jumps is not None]
            return [
                _Summary(
                    (replace(node, then_body=arms[0].body, else_body=arms[1].body),),
                    limited(arms[0].first + arms[1].first),
                    limited(arms[0].last + arms[1].last),
                    arms[0].is_closed and arms[1].is_closed,
                    [touch for touches in jumps for touch in touches] if jumps else None,
                )
            ]
        taken = self._arm(replace(node, else_body=()), place)
        if not node.else_body:
            return [taken]
        other = self._arm(If(build.call("not", node.condition), node.else_body, span=node.span), place)
        parts = self._separated([taken, other], place)
        match [statement for part in parts for statement in part.body]:
            case [If(condition, then_body, ()), If(Call("not", (opposite,)), else_body, ())] if (
                condition == opposite
            ):
                # Within a branch that is yet to be rewritten, a barrier in an arm stays in that arm.
                return [replace(_joined(parts), body=(If(condition, then_body, else_body, span=node.span),))]
        return parts

    def _arm(self, node: If, place: _Place) -> _Summary:
        if role := self._role(node.condition, place):
            return self._role_arm(node, role)
        inner = self.body(node.then_body, _Place(place.group, True, (*place.conditions, node.condition)))
        first, last = ([each.under(node.condition) for each in part] for part in (inner.first, inner.last))
        body = (replace(node, then_body=inner.body),)
        return self._converged(replace(inner, body=body, first=first, last=last), place)

    def _role(self, condition: Expr, place: _Place) -> Group | None:
        if place.is_diverged or not self._model.has_named_barriers:
            return None
        group = groups.selected(condition, place.group, self._launch)
        is_role = (
            group and 0 < group.count < place.group.count and group.is_whole_warps(self._model.warp_size)
        )
        return group if is_role else None

    def _role_arm(self, node: If, role: Group) -> _Summary:
        """Its barriers order its own threads alone, so the others must reckon with all of its accesses."""
        inner = self.body(node.then_body, _Place(role))
        is_concurrent = synchronizes_itself(node)
        first, last = (
            [
                replace(touch, is_concurrent=is_concurrent or touch.is_concurrent)
                for touch in near + [replace(each, ordered_within=role) for each in every]
            ]
            for near, every in zip(
                (inner.first, inner.last), self._finder.of(node.then_body, role), strict=True
            )
        )
        return _Summary((replace(node, then_body=inner.body),), limited(first), limited(last))

    def _loop(self, node: For | While, place: _Place) -> _Summary:
        diverges = self._variances[place.group].loop_diverges(node)
        within = place._replace(is_diverged=place.is_diverged or diverges)
        parts = self._separated(self._summaries(node.body, within), within)
        inner = _joined(parts)
        carried = out_of_loop(inner.last + (inner.at_jumps or []), node)
        inner = _joined(self._separated(parts, within, limited(carried)))
        trips = build.as_int(build.call("sub", node.stop, node.start)) if isinstance(node, For) else None
        summary = _Summary(
            (replace(node, body=inner.body),),
            out_of_loop(inner.first, node),
            out_of_loop(limited(inner.last + (inner.at_jumps or [])), node),
            inner.is_closed and inner.at_jumps is None and (trips or 0) > 0,
        )
        return self._converged(summary, place) if diverges else summary


def _after(pending: list[Touch], summary: _Summary) -> list[Touch]:
    if summary.is_closed:
        return summary.last
    if group := summary.orders:
        return [replace(each, ordered_within=group) if group.covers(each.group) else each for each in pending]
    return limited(pending + summary.last) if summary.last else pending


def _joined(summaries: list[_Summary]) -> _Summary:
    first: list[Touch] = []
    last: list[Touch] = []
    at_jumps: list[Touch] | None = None
    is_closed = False
    for summary in summaries:
        if not is_closed:
            first = limited(first + summary.first)
        if summary.at_jumps is not None:
            at_jumps = limited((at_jumps or []) + last + summary.at_jumps)
        last = _after(last, summary)
        is_closed |= summary.is_closed
    body = tuple(node for summary in summaries for node in summary.body)
    return _Summary(body, first, last, is_closed, at_jumps)
