"""The accesses of per-thread code to memory that threads share, and how intrinsics order them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilery import dtypes
from tilery.backends.gpu.groups import Group
from tilery.backends.gpu.hazards import Touch
from tilery.ir import (
    AddressOf,
    Atomic,
    Body,
    BufferLoad,
    BufferStore,
    Call,
    Evaluate,
    Expr,
    For,
    If,
    Launch,
    Node,
    Scope,
    Section,
    Stmt,
    While,
    build,
)
from tilery.ir.effects import accesses
from tilery.ir.ptx import INSTRUCTIONS
from tilery.ir.traversal import Tree, children, defined_vars, walk
from tilery.passes.tile_loops import ASYNC_COPY

# Longer lists forget their indices, so that the analysis stays linear.
_MOST_TOUCHES = 48

_ARRIVALS = ("mbarrier_arrive", "mbarrier_arrive_expect")
_SIGNAL = build.buffer("signal", (), dtypes.bool_, Scope.SHARED)


class Touches(NamedTuple):
    """An asynchronous access begins where it is issued, and ends at a wait."""

    begun: list[Touch]
    ended: list[Touch]


def completed_by(call: Call) -> str:
    """The intrinsic that waits for `call`, or "" if it is done at once."""
    if call.op == "move_async":
        return "async_wait"
    row = INSTRUCTIONS.get(call.op)
    if row is None:
        return ""
    return row.completed_by or ("mbarrier_wait" if _barrier_operand(call) is not None else "")


def _barrier_operand(call: Call) -> int | None:
    row = INSTRUCTIONS.get(call.op)
    names = [operand.name for operand in row.operands] if row else []
    return names.index("barrier") if "barrier" in names else None


def synchronizes_itself(tree: Tree) -> bool:
    """Whether it signals to other threads, or waits for them, by barriers of its own."""
    return any(
        type(node) is Call and (node.op == "sync_named" or _barrier_operand(node) is not None)
        for node in walk(tree)
    )


def limited(touches: list[Touch]) -> list[Touch]:
    if len(touches) <= _MOST_TOUCHES:
        return touches
    coarse = {
        (
            each.buffer,
            each.kind,
            each.group,
            each.ordered_within,
            each.is_concurrent,
            each.barrier,
            _kept(each),
        ): each
        for each in touches
    }
    return [replace(each, indices=None, conditions=_kept(each), counters=()) for each in coarse.values()]


def _kept(touch: Touch) -> tuple[Expr, ...]:
    # An access is the more dangerous the more threads make it, and a signal the fewer.
    return touch.conditions if touch.kind == "signal" else ()


def out_of_loop(touches: Iterable[Touch], loop: For | While) -> list[Touch]:
    """The touches of any iteration."""
    touches = list(touches)
    if not touches:
        return touches
    stale = frozenset(var for node in walk(loop) for var in defined_vars(node))
    counter = ()
    if isinstance(loop, For) and None not in (bounds := [build.as_int(loop.start), build.as_int(loop.stop)]):
        counter = ((loop.var, *bounds),)  # type: ignore[assignment]
    return [replace(each, counters=each.counters + counter, stale=each.stale | stale) for each in touches]


class TouchFinder:
    def __init__(self, launch: Launch) -> None:
        # A tile that nothing writes may still share its bytes with one that is written.
        self._tracked = {
            access.buffer.data
            for access in accesses(launch.body)
            if access.buffer.scope is Scope.SHARED or (access.writes and access.buffer.scope is Scope.GLOBAL)
        }
        self._awaited: dict[str, dict[tuple[object, str], Touch]] = {}
        self._waits_for_copies = not any(
            type(node) is Call and node.op == "mbarrier_arrive_async" for node in walk(launch.body)
        )
        for node in walk(launch.body):
            if _is_async_copy(node):
                for access in (access for access in accesses(node) if access.writes):
                    coarse = Touch(access.buffer, None, "write", Group(0, 0))
                    self._awaited.setdefault("async_wait", {})[access.buffer, "write"] = coarse
            if type(node) is Call and (wait := completed_by(node)) not in ("", "mbarrier_wait"):
                for touch in self._of_call(node, Group(0, 0)).begun:
                    if wait != "async_wait" or touch.kind == "write":
                        coarse = replace(touch, indices=None)
                        self._awaited.setdefault(wait, {})[touch.buffer, touch.kind] = coarse

    def of(self, tree: Tree, group: Group) -> Touches:
        match tree:
            case BufferLoad(buffer, indices):
                return self._with(tree, Touch(buffer, indices, "read", group))
            case BufferStore(buffer, indices):
                return self._with(tree, Touch(buffer, indices, "write", group))
            case Atomic(op, buffer, indices, _, previous):
                # Lockstep decides what a shared atomic gives back. Global ones have no order to keep.
                kind = "atomic" if buffer.scope is Scope.GLOBAL else "write" if previous else op
                return _ordered(self._with(tree, Touch(buffer, indices, kind, group)), tree, group)
            case Evaluate(Call("mbarrier_wait", (barrier, _))):
                return Touches([], [Touch(_SIGNAL, None, "signal", group, barrier=barrier)])
            case Evaluate(Call(op, (barrier, *_))) if op in _ARRIVALS:
                return Touches([Touch(_SIGNAL, None, "signal", group, barrier=barrier)], [])
            case Evaluate(Call(op)) if op in self._awaited:
                return Touches([], [replace(each, group=group) for each in self._awaited[op].values()])
            case Call() if tree.op in INSTRUCTIONS or tree.op in ("move", "move_async"):
                return self._of_call(tree, group)
            case If(condition, then_body, else_body):
                return _joined(
                    self.of(condition, group),
                    self._under(condition, then_body, group),
                    self._under(build.call("not", condition), else_body, group),
                )
        found = _joined(*(self.of(child, group) for child in children(tree)))
        if _is_async_copy(tree) and self._waits_for_copies:
            # Even what it has to store at once is read only after a wait.
            return found._replace(ended=[touch for touch in found.ended if touch.kind == "read"])
        if isinstance(tree, For | While):
            return Touches(*(out_of_loop(touches, tree) for touches in found))
        return found

    def _under(self, condition: Expr, body: Body, group: Group) -> Touches:
        return Touches(*([each.under(condition) for each in part] for part in self.of(body, group)))

    def _with(self, node: Node, own: Touch) -> Touches:
        touches = [own] if own.buffer.data in self._tracked else []
        return _joined(self.of(tuple(children(node)), own.group), Touches(touches, touches))

    def _of_call(self, call: Call, group: Group) -> Touches:
        if call.op == "map_shared_rank":
            return Touches([], [])
        operands = tuple(arg for place, arg in enumerate(call.args) if place != _barrier_operand(call))
        addressed = [
            _addressed(call, address, group)
            for address in _addresses(operands)
            if address.buffer.data in self._tracked
        ]
        if call.op == "move_async":
            ended = [touch for touch in addressed if touch.kind == "read"]
        else:
            ended = [] if completed_by(call) else addressed
        loads = tuple(node for node in walk(call.args) if type(node) is BufferLoad)
        return _joined(self.of(loads, group), Touches(addressed, ended))

    def is_touched_by(self, node: Stmt) -> bool:
        return any(access.buffer.data in self._tracked for access in accesses(node))


def _ordered(own: Touches, node: Atomic, group: Group) -> Touches:
    """A release comes after what the whole group has done, and an acquire before what it will do."""
    if node.buffer.scope is not Scope.GLOBAL:
        return own
    # Any one thread's store of a flag lets other blocks go on.
    releasing = Group(group.first, 1) if node.op == "exchange" else group
    releases = node.op != "load" and node.order in ("release", "acq_rel", "seq_cst")
    acquires = node.op != "exchange" and node.order in ("consume", "acquire", "acq_rel", "seq_cst")
    return Touches(
        [Touch(_SIGNAL, None, "signal", releasing)] * releases + own.begun,
        [Touch(_SIGNAL, None, "signal", group)] * acquires + own.ended,
    )


def _is_async_copy(tree: Tree) -> bool:
    return isinstance(tree, Section) and tree.name.startswith(f"{ASYNC_COPY}_")


def _addresses(operands: tuple[Expr, ...]) -> Iterator[AddressOf]:
    """Those in this block's own memory."""
    for node in operands:
        if isinstance(node, AddressOf):
            yield node
        elif not (isinstance(node, Call) and node.op == "map_shared_rank"):
            yield from _addresses(tuple(child for child in children(node) if isinstance(child, Expr)))


def _addressed(call: Call, address: AddressOf, group: Group) -> Touch:
    kind = "write" if address.writes else "read"
    if call.op not in ("move", "move_async"):
        return Touch(address.buffer, None, kind, group)
    (size_bytes,) = build.static_ints(call.args[2:3])
    return Touch(
        address.buffer, address.indices, kind, group, max(size_bytes // address.buffer.dtype.bytes, 1)
    )


def _joined(*parts: Touches) -> Touches:
    return Touches(
        limited([touch for part in parts for touch in part.begun]),
        limited([touch for part in parts for touch in part.ended]),
    )
