"""The ways in which the blocks of a launch wait for one another: `sync_grid`, and loops that poll a flag."""

from __future__ import annotations

from collections.abc import Iterator

from tilery.ir import nodes
from tilery.ir.effects import memory_read, memory_written
from tilery.ir.intrinsics import has_effect
from tilery.ir.nodes import Atomic, Body, Call, Const, Node, Scope, Var, While
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import Tree, children, free_vars, walk


def is_poll(node: Node) -> bool:
    """Whether it is an atomic that only reads."""
    if not isinstance(node, Atomic) or node.previous is None:
        return False
    adds_nothing = isinstance(node.value, Const) and not node.value.value
    return node.op == "load" or (adds_nothing and node.op in ("add", "bit_or", "bit_xor"))


def polls_of(loop: Node) -> Iterator[Atomic]:
    """Those of which `loop` is the innermost `While`."""
    pending = list(loop.body) if isinstance(loop, While) else []
    while pending:
        node = pending.pop()
        if isinstance(node, Atomic) and is_poll(node):
            yield node
        elif not isinstance(node, While):
            pending += [child for child in children(node) if isinstance(child, nodes.Stmt)]


def is_polling(loop: Node) -> bool:
    return next(polls_of(loop), None) is not None


def is_grid_barrier(node: Node) -> bool:
    return isinstance(node, Call) and node.op == "sync_grid"


def waits_for_blocks(tree: Tree) -> Node | None:
    """The first place where a block may wait for one that is outside its cluster."""
    for node in walk(tree):
        if is_grid_barrier(node) or any(poll.buffer.scope is Scope.GLOBAL for poll in polls_of(node)):
            return node
    return None


def only_waits(loop: While) -> bool:
    """Whether a polling loop keeps nothing but what it last polled, so that only others can end it."""
    kept = memory_written(loop.body)
    carried: set[Var] = set()  # the names that depend on an earlier iteration

    def is_carried(tree: Tree) -> bool:
        return not (kept.isdisjoint(memory_read(tree)) and carried.isdisjoint(free_vars(tree)))

    def is_idle(body: Body, is_steered: bool) -> bool:
        for node in body:
            match node:
                case nodes.Bind(var, value):
                    if is_carried(value) or (is_steered and has_effect(value)):
                        carried.add(var)
                case nodes.If(condition, then_body, else_body):
                    if not is_idle(then_body + else_body, is_steered or is_carried(condition)):
                        return False
                case nodes.For(_, start, stop, inner):
                    if not is_idle(inner, is_steered or is_carried((start, stop))):
                        return False
                case Atomic() if is_poll(node) and not is_carried(node.indices):
                    pass
                case nodes.BufferStore(buffer) if is_per_thread(buffer):
                    if is_steered or is_carried((*node.indices, node.value)):
                        return False
                case nodes.Break() | nodes.Allocate() | nodes.Evaluate(Call("sync_threads" | "sync_warp")):
                    pass
                case _:
                    return False
        return True

    return is_idle(loop.body, False)
