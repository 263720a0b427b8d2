"""How much work one call does: the operations in its `T.gemm`s, and the bytes in its tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilery.ir.build import static_ints
from tilery.ir.effects import memory_read, memory_written
from tilery.ir.evaluate import Array
from tilery.ir.nodes import (
    Bind,
    Body,
    Break,
    Buffer,
    Continue,
    Expr,
    For,
    Gemm,
    If,
    Launch,
    PrimFunc,
    Stmt,
    Var,
)
from tilery.ir.traversal import free_vars, walk
from tilery.profiler.values import UnknownValue, value_of

_MAX_CASES = 1 << 22


def bytes_moved(func: PrimFunc, arguments: Mapping[str, Any]) -> int:
    """The size of each tensor parameter that is read, plus that of each that is written."""
    read, written = memory_read(func.body), memory_written(func.body)
    return sum(
        arguments[param.name].nbytes * ((param.data in read) + (param.data in written))
        for param in func.params
        if isinstance(param, Buffer)
    )


def gemm_flops(func: PrimFunc, arguments: Mapping[str, Any]) -> int | None:
    """2 * M * N * K for each `T.gemm` that a call runs, or None if the arguments do not tell which do.

    `arguments` holds, by name, the NumPy arrays, the scalars and the dynamic sizes. Loop bounds and
    conditions are evaluated for every block, so a causal kernel is charged only for the tiles it visits.
    """
    written = memory_written(func.body)
    tensors = {
        param.data: arguments[param.name]
        for param in func.params
        if isinstance(param, Buffer) and param.data not in written
    }
    scalars = [var for var in free_vars(func) if np.ndim(arguments.get(var.name, ())) == 0]
    start = _Cases({var: np.array([arguments[var.name]]) for var in scalars}, np.ones(1, np.int64))
    try:
        return _Counter(tensors, _steering_vars(func.body)).count(func.body, start)
    except UnknownValue:
        return None


@dataclass(frozen=True)
class _Cases:
    """The ways in which a statement is reached: the variables' values in each, and how often each is."""

    values: dict[Var, Array]
    times: Array

    def take(self, chosen: Array) -> _Cases:
        return _Cases({var: value[chosen] for var, value in self.values.items()}, self.times[chosen])

    def with_value(self, var: Var, value: Array) -> _Cases:
        return replace(self, values={**self.values, var: value})


def _holds(tree: Stmt | Body, kinds: Any) -> bool:
    return any(isinstance(node, kinds) for node in walk(tree))


def _steering_vars(body: Body) -> set[Var]:
    """The variables that decide how often some `T.gemm` runs."""
    steering: set[Var] = set()
    for node in reversed(list(walk(body))):
        match node:
            case Bind(var, value) if var in steering:
                steering.update(free_vars(value))
            case For(_, start, stop) if _holds(node, Gemm):
                steering.update(free_vars((start, stop)))
            case If(condition) if _holds(node, Gemm):
                steering.update(free_vars(condition))
            case Launch(_, grid):
                steering.update(free_vars(grid))
    return steering


@dataclass(frozen=True)
class _Counter:
    tensors: Mapping[Var, Array]
    steering: set[Var]

    def count(self, body: Body, cases: _Cases) -> int:
        total = 0
        for statement in body:
            if isinstance(statement, Bind) and statement.var in self.steering:
                cases = cases.with_value(statement.var, self.value(statement.value, cases))
            elif _holds(statement, Gemm):
                total += self.count_statement(statement, cases)
        return total

    def count_statement(self, statement: Stmt, cases: _Cases) -> int:
        match statement:
            case Gemm(a, _, c, transpose_a):
                sizes = static_ints((*c.extents[-2:], a.extents[-2 if transpose_a else -1]))
                return 2 * math.prod(sizes) * int(cases.times.sum())
            case If(condition, then_body, else_body):
                taken = self.value(condition, cases)
                return self.count(then_body, cases.take(taken)) + self.count(else_body, cases.take(~taken))
            case For(var, start, stop, body) if not _may_skip(body):
                return self.count(body, self.loop(var, self.value(start, cases), stop, cases))
            case Launch(block_vars, grid):
                for var, extent in zip(block_vars, grid, strict=True):
                    cases = self.loop(var, np.zeros_like(cases.times), extent, cases)
                return self.count(statement.body, cases)
        raise UnknownValue

    def loop(self, var: Var, start: Array, stop: Expr, cases: _Cases) -> _Cases:
        trips = np.maximum(self.value(stop, cases).astype(np.int64) - start.astype(np.int64), 0)
        if var not in self.steering:
            return replace(cases, times=cases.times * trips)
        if trips.sum() > _MAX_CASES:
            raise UnknownValue
        owner = np.repeat(np.arange(len(trips)), trips)
        step = np.arange(len(owner)) - (np.cumsum(trips) - trips)[owner]
        return cases.take(owner).with_value(var, start[owner].astype(np.int64) + step)

    def value(self, expr: Expr, cases: _Cases) -> Array:
        return np.broadcast_to(value_of(expr, cases.values, self.tensors), cases.times.shape)


def _may_skip(body: Body) -> bool:
    """Whether a `break` or `continue` acts on the loop whose body this is."""
    return any(
        isinstance(statement, Break | Continue)
        or (isinstance(statement, If) and _may_skip(statement.then_body + statement.else_body))
        for statement in body
    )
