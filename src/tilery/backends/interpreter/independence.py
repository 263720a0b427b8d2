"""What the body of a `Parallel` shares with the world outside it, found once for all of its runs."""

from __future__ import annotations

from collections import defaultdict

from tilery.ir.effects import Access, accesses
from tilery.ir.nodes import Atomic, Bind, BufferLoad, Call, Cast, Expr, Parallel, Scope, Var
from tilery.ir.traversal import defined_vars, free_vars, walk

PER_THREAD = (Scope.LOCAL, Scope.VAR)


class Sharing:
    def __init__(self, loop: Parallel) -> None:
        self._inner = {var for node in walk(loop) for var in defined_vars(node)}
        self._bound = {node.var: node.value for node in walk(loop) if isinstance(node, Bind)}
        uses: dict[Var, list[Access]] = defaultdict(list)
        for access in accesses(loop.body):
            uses[access.buffer.data].append(access)
        self._written = {data for data, found in uses.items() if any(access.writes for access in found)}
        private = {data for data, found in uses.items() if found[0].buffer.scope in PER_THREAD}

        self.outer_vars = [var for var in free_vars(loop.body) if var not in self._inner and var not in uses]
        self.uses_thread_memory = bool(private - self._inner)
        self.writes_thread_memory = bool((private - self._inner) & self._written)
        # The memories on which iterations could race.
        self.contested = [
            data
            for data in uses
            if data in self._written - private and not all(isinstance(use.node, Atomic) for use in uses[data])
        ]
        # Those of them where they still could if all threads agree on `outer_vars`.
        self.unproven = [data for data in self.contested if not self._is_partitioned(loop, uses[data])]

    def _is_partitioned(self, loop: Parallel, uses: list[Access]) -> bool:
        """Whether the element that is used tells which iteration uses it."""
        buffer = uses[0].buffer
        indices = [use.indices for use in uses if use.indices is not None and use.buffer == buffer]
        if len(indices) < len(uses) or buffer.strides is not None:
            return False
        common = [column[0] for column in zip(*indices, strict=True) if len(set(column)) == 1]
        return all(any(self._identifies(index, var) for index in common) for var in loop.vars)

    def _identifies(self, index: Expr, var: Var) -> bool:
        """Whether `index` is `var`, or its negative, plus something that all iterations agree on."""
        match index:
            case Var() if index in self._bound:
                return self._identifies(self._bound[index], var)
            case Cast(value, dtype):
                return dtype.is_integer and dtype.bits >= value.dtype.bits and self._identifies(value, var)
            case Call("add" | "sub", (a, b)):
                return any(self._identifies(x, var) and self._is_invariant(y) for x, y in ((a, b), (b, a)))
            case _:
                return index is var

    def _is_invariant(self, value: Expr) -> bool:
        for node in walk(value):
            if isinstance(node, Var) and node in self._inner:
                if node not in self._bound or not self._is_invariant(self._bound[node]):
                    return False
            elif isinstance(node, BufferLoad):
                if node.buffer.data in self._written or node.buffer.scope in PER_THREAD:
                    return False
        return True
