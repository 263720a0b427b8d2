"""Equality of IR up to spans and to the names of variables, buffers and the function."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilery.errors import Span
from tilery.ir.nodes import Buffer, Const, Node, PrimFunc, Var
from tilery.ir.traversal import Tree, defined_vars, walk


def structural_equal(a: Tree, b: Tree, map_free_vars: bool = False) -> bool:
    """Whether `a` and `b` are the same program. Floats compare by their bits.

    A variable that a tree uses but does not define equals only itself, unless `map_free_vars`.
    """
    return _first_difference(a, b, map_free_vars) is None


def assert_structural_equal(a: Tree, b: Tree, map_free_vars: bool = False) -> None:
    """Raise an `AssertionError` that shows where `a` and `b` differ, if they do."""
    pair = _first_difference(a, b, map_free_vars)
    if pair is None:
        return
    lines = [f"the IR differs at {pair.path() or 'its root'}"]
    for label, value, span in zip(("left", "right"), (pair.a, pair.b), pair.spans(), strict=True):
        lines.append(f"  {label}: {_describe(value)}")
        if span is not None:
            lines.append(f"    {span}: {span.text}")
    raise AssertionError("\n".join(lines))


class _Pair(NamedTuple):
    """Two values to compare, and the way to them from the roots."""

    a: Any
    b: Any
    step: str | int = ""
    parent: _Pair | None = None

    def ancestry(self) -> list[_Pair]:
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain

    def path(self) -> str:
        steps = [pair.step for pair in reversed(self.ancestry())]
        return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")

    def spans(self) -> list[Span | None]:
        """The innermost line on each side. That of a name is where it was defined, so it is no help."""
        sides = [[pair[side] for pair in self.ancestry()] for side in (0, 1)]
        located = [
            [n for n in side if isinstance(n, Node) and not isinstance(n, Var | Buffer)] for side in sides
        ]
        return [next((node.span for node in side if node.span), None) for side in located]


def _describe(value: Any) -> str:
    match value:
        case Var():
            return f"the {value.dtype} variable {value.name}"
        case tuple():
            text = f"{len(value)} items: {', '.join(type(item).__name__ for item in value)}"
        case _:
            text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _bound_vars(tree: Tree) -> set[Var]:
    bound: set[Var] = set()
    for node in walk(tree) if isinstance(tree, Node | tuple) else ():
        bound.update(defined_vars(node))
        for param in node.params if isinstance(node, PrimFunc) else ():
            parts = (param.data, *param.shape, *(param.strides or ())) if isinstance(param, Buffer) else param
            bound.update(part for part in walk(parts) if isinstance(part, Var))
    return bound


def _first_difference(left: Tree, right: Tree, map_free_vars: bool) -> _Pair | None:
    bound_left, bound_right = _bound_vars(left), _bound_vars(right)
    forward: dict[Var, Var] = {}
    backward: dict[Var, Var] = {}
    pending = [_Pair(left, right)]
    while pending:
        pair = pending.pop()
        a, b = pair.a, pair.b
        if not isinstance(a, Node | tuple):
            same = a == b
        elif type(pair.a) is not type(pair.b):
            same = False
        elif isinstance(a, Var):
            if map_free_vars or (a in bound_left and b in bound_right):
                same = a.type == b.type and forward.setdefault(a, b) is b and backward.setdefault(b, a) is a
            else:
                same = a is b and a not in bound_left and b not in bound_right
        elif isinstance(a, Const):
            same = a == b
        elif isinstance(a, tuple):
            same = len(a) == len(b)
            if same:
                pending += [_Pair(a[n], b[n], n, pair) for n in reversed(range(len(a)))]
        else:
            same = True
            fields: tuple[str, ...] = a.__match_args__
            if isinstance(a, Buffer | PrimFunc):
                fields = tuple(name for name in fields if name != "name")
            pending += [_Pair(getattr(a, name), getattr(b, name), name, pair) for name in reversed(fields)]
        if not same:
            return pair
    return None
