"""Undo `widen_indices` wherever it would do the same again, so that a program prints as people write it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilery.dtypes import int32, int64
from tilery.ir import (
    Atomic,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Const,
    Expr,
    For,
    Launch,
    Node,
    Parallel,
    PrimFunc,
    Region,
    Var,
    build,
)
from tilery.ir.intrinsics import COMPARISONS
from tilery.ir.traversal import defined_vars, map_children, walk

_ARITHMETIC = frozenset({"add", "sub", "mul", "floordiv", "floormod", "min", "max"})


def with_plain_indices(func: PrimFunc, sizes: Mapping[Var, Var]) -> PrimFunc:
    """`sizes` gives the int32 variable for each dynamic size that has one.

    Before:  for i in T.serial(T.int64(4)): B[i] = T.int32(i)
    After:   for i in T.serial(4): B[i] = i
    """
    plain: PrimFunc = _Narrower(sizes).node(func)
    return plain


def _only_wraps(value: Expr) -> bool:
    """Whether its low bits are the same in any width."""
    return all(node.op in ("add", "sub", "mul") for node in walk(value) if isinstance(node, Call))


class _Narrower:
    def __init__(self, sizes: Mapping[Var, Var]) -> None:
        self._narrow = dict(sizes)

    def _narrowed(self, value: Expr) -> Expr | None:
        match value:
            case Const(number) if int32.min_value <= number <= int32.max_value:
                return build.const(number, int32)
            case Var():
                return self._narrow.get(value)
            case Call(op, args) if op in _ARITHMETIC:
                narrow = [each for each in map(self._narrowed, args) if each is not None]
                return Call(op, tuple(narrow), int32) if len(narrow) == len(args) else None
        return None

    def _all(self, values: tuple[Expr, ...]) -> tuple[Expr, ...] | None:
        narrow = tuple(each for each in map(self._narrowed, values) if each is not None)
        return narrow if len(narrow) == len(values) else None

    def _each(self, values: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(self._narrowed(value) or self.node(value) for value in values)

    def _bounds(self, node: For | Parallel | Launch, bounds: tuple[Expr, ...]) -> tuple[Expr, ...]:
        if (narrow := self._all(bounds)) is None:
            return map_children(bounds, self.node)
        self._narrow |= {var: build.var(var.name, int32) for var in defined_vars(node)}
        return narrow

    def _counters(self, counters: tuple[Var, ...]) -> tuple[Var, ...]:
        return tuple(self._narrow.get(var, var) for var in counters)

    def node(self, node: Node) -> Any:
        match node:
            case Buffer(_, _, _, shape, strides):
                return replace(node, shape=self._each(shape), strides=strides and self._each(strides))
            case Region(buffer, starts, extents):
                return Region(self.node(buffer), self._each(starts), self._each(extents))
            case BufferLoad() | BufferStore() | Atomic():
                return replace(
                    map_children(replace(node, indices=()), self.node), indices=self._each(node.indices)
                )
            case For(var, start, stop, body):
                start, stop = self._bounds(node, (start, stop))
                body = map_children(body, self.node)
                return replace(node, var=self._narrow.get(var, var), start=start, stop=stop, body=body)
            case Parallel(counters, extents, body):
                extents = self._bounds(node, extents)
                return Parallel(
                    self._counters(counters), extents, map_children(body, self.node), span=node.span
                )
            case Launch(blocks, grid, threads, _, body):
                grid = self._bounds(node, grid)
                blocks, threads = self._counters(blocks), self._counters(threads)
                body = map_children(body, self.node)
                return replace(node, block_vars=blocks, grid=grid, thread_vars=threads, body=body)
            case Cast(Var() as value) if value in self._narrow and node.dtype == int32:
                return self._narrow[value]
            case Cast(Cast(value, "int32")) if (
                node.dtype.is_float and (plain := self._narrowed(value)) and _only_wraps(value)
            ):
                return Cast(plain, node.dtype)
            case Call(op, args) if (
                op in COMPARISONS and args[0].dtype == int64 and (narrow := self._all(args))
            ):
                return replace(node, args=narrow)
            case Var() | Call() if node.dtype == int64 and (plain := self._narrowed(node)):
                return Cast(plain, int64)
        return map_children(node, self.node)
