"""Generic walks and rewrites over any node, or any tuple of nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from operator import is_
from typing import Any, TypeVar

from tilery.ir.nodes import (
    Allocate,
    Atomic,
    Bind,
    Buffer,
    BufferLoad,
    Call,
    Const,
    Expr,
    For,
    Launch,
    Node,
    Parallel,
    Var,
)

Tree = Node | tuple[Node, ...]
_Tree = TypeVar("_Tree", bound=Tree)

# Gives a node's replacement. For a statement that may be a tuple of statements, which is spliced in.
Rule = Callable[[Any], Any]

_LEAVES = frozenset({Var, Const, Buffer})


def children(tree: Tree) -> list[Node]:
    if isinstance(tree, tuple):
        return list(tree)
    if type(tree) is Call:
        return list(tree.args)
    if type(tree) is BufferLoad:
        return [tree.buffer, *tree.indices]
    found: list[Node] = []
    if type(tree) not in _LEAVES:
        for value in tree.fields():
            if isinstance(value, Node):
                found.append(value)
            elif type(value) is tuple and value and isinstance(value[0], Node):
                found.extend(value)
    return found


def walk(tree: Tree) -> Iterator[Node]:
    """Every node, each before its children."""
    pending = list(reversed(tree)) if isinstance(tree, tuple) else [tree]
    while pending:
        node = pending.pop()
        yield node
        if type(node) is Call:
            pending += node.args[::-1]
        elif type(node) not in _LEAVES:
            pending += children(node)[::-1]


def post_order_visit(tree: Tree, visit: Callable[[Node], object]) -> None:
    """Call `visit` on every node, each after its children."""
    for child in children(tree):
        post_order_visit(child, visit)
    if isinstance(tree, Node):
        visit(tree)


def map_children(tree: _Tree, rule: Rule) -> _Tree:
    """Apply `rule` to the direct children. An unchanged tree comes back as the same object."""
    if type(tree) in _LEAVES:
        return tree
    if isinstance(tree, Call):  # By far the commonest node.
        args = tuple(map(rule, tree.args))
        is_same = all(map(is_, args, tree.args))
        return tree if is_same else Call(tree.op, args, tree.type, span=tree.span)  # type: ignore[return-value]
    return _map_tuple(tree, rule) if isinstance(tree, tuple) else _map_fields(tree, rule)  # type: ignore[no-any-return]


def _map_fields(node: Any, rule: Rule) -> Any:
    old = node.fields()
    new = [rule(value) if isinstance(value, Node) else _map_tuple(value, rule) for value in old]
    if all(map(is_, old, new)):
        return node
    return type(node)(*new, span=node.span)


def _map_tuple(value: Any, rule: Rule) -> Any:
    if type(value) is not tuple or not value or not isinstance(value[0], Node):
        return value
    items: list[Node] = []
    changed = False
    for item in value:
        result = rule(item)
        changed |= result is not item
        items.extend(result) if type(result) is tuple else items.append(result)
    return tuple(items) if changed else value


def rewrite(tree: _Tree, rule: Rule) -> _Tree:
    """Apply `rule` to every node, from the leaves up."""

    def visit(node: Node) -> Any:
        return rule(node if type(node) in _LEAVES else map_children(node, visit))

    return map_children(tree, visit) if isinstance(tree, tuple) else visit(tree)


def substitute(tree: _Tree, replacements: Mapping[Var, Expr] | Mapping[Buffer, Buffer]) -> _Tree:
    """Replace variables or buffers, where they are defined and inside buffers' shapes too."""
    known: dict[Node, Node] = dict(replacements.items())

    def rule(node: Node) -> Node:
        if type(node) is Buffer and node not in known:
            known[node] = _map_fields(node, lambda part: rewrite(part, rule))
        return known.get(node, node) if type(node) in (Var, Buffer) else node

    return rewrite(tree, rule) if known else tree


def defined_vars(node: Node) -> tuple[Var, ...]:
    """The variables that this very node introduces. Memory counts by its `data`."""
    match node:
        case Bind(var) | For(var) | Atomic(previous=Var() as var) | Allocate(Buffer(data=var)):
            return (var,)
        case Parallel():
            return node.vars
        case Launch():
            return node.block_vars + node.thread_vars
        case _:
            return ()


def free_vars(tree: Tree) -> dict[Var, None]:
    """The variables used but not defined in `tree`, in order, with those of the buffers that it uses."""
    used: dict[Var, None] = {}
    defined: set[Var] = set()
    for node in walk(tree):
        if type(node) is Var:
            used[node] = None
        elif type(node) is Buffer:
            used[node.data] = None
            for size in node.shape + (node.strides or ()):
                if type(size) is not Const:
                    used.update(free_vars(size))
        elif not isinstance(node, Expr):
            defined.update(defined_vars(node))
    return {var: None for var in used if var not in defined} if defined else used


def fresh_copy(tree: _Tree) -> _Tree:
    """A copy that defines variables of its own, so that it can stand beside the original."""
    fresh = {var: Var(var.name, var.type, span=var.span) for node in walk(tree) for var in defined_vars(node)}
    return substitute(tree, fresh)
