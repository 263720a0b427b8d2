"""How large an expression has grown while it is traced, and when it should get a name.

Plain Python builds expressions without naming their steps. Passes see an expression as a tree, so a helper
that uses each step twice, as Newton's iteration or a hash does, would double their work at each step.
"""

from __future__ import annotations

from typing import NamedTuple

from tilery.dtypes import is_narrow_float
from tilery.ir import BufferLoad, Call, Expr, Node, Scope
from tilery.ir.traversal import children
from tilery.language.diagnostics import mistake

# Passes recurse over expressions, with several of Python's 1000 frames for each level.
_MAX_DEPTH = 64
_NARROW_FLOAT_LEVELS = 3  # Lowering widens each operand, and rounds each result.
_MAX_REPEATING_OPERATIONS = 256
MAX_OPERATIONS = 100_000
MAX_NESTED_LOADS = 10  # A guard repeats the index, so each triples the code.


class _Measure(NamedTuple):
    node: Node  # It keeps its id from being used again.
    depth: int = 1
    operations: int = 0  # one for each use
    nested_loads: int = 0  # from global tensors


class Growth:
    def __init__(self) -> None:
        self._measures: dict[int, _Measure] = {}

    def count_as_leaf(self, value: Expr) -> None:
        self._measures[id(value)] = _Measure(value)

    def needs_name(self, value: Expr) -> bool:
        _, depth, operations, _ = self._measure(value)
        return depth > _MAX_DEPTH or (
            operations > _MAX_REPEATING_OPERATIONS and operations > 2 * _distinct_operations(value)
        )

    def check(self, value: Expr) -> None:
        measure = self._measure(value)
        if measure.operations > MAX_OPERATIONS:
            raise mistake(
                f"this expression has more than {MAX_OPERATIONS} operations, counting each use of a part",
                "compute it in steps, on earlier lines inside T.Kernel or in a @T.macro",
            )
        if measure.nested_loads > MAX_NESTED_LOADS:
            raise mistake(
                f"loads from tensors are nested more than {MAX_NESTED_LOADS} deep in this index",
                "bind each to a name, in the kernel or in a @T.macro",
            )

    def _measure(self, node: Node) -> _Measure:
        if id(node) not in self._measures:
            depth = operations = loads = 0
            for _, its_depth, its_operations, its_loads in map(self._measure, children(node)):
                depth, loads = max(depth, its_depth), max(loads, its_loads)
                operations += its_operations
            loads += isinstance(node, BufferLoad) and node.buffer.scope is Scope.GLOBAL
            levels = _NARROW_FLOAT_LEVELS if isinstance(node, Call) and is_narrow_float(node.dtype) else 1
            self._measures[id(node)] = _Measure(node, depth + levels, operations + (depth > 0), loads)
        return self._measures[id(node)]


def _distinct_operations(value: Expr) -> int:
    pending: list[Node] = [value]
    seen = set()
    while pending:
        node = pending.pop()
        if id(node) not in seen and (parts := children(node)):
            seen.add(id(node))
            pending += parts
    return len(seen)
