"""The values of a program's sizes and control expressions, worked out from its arguments alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilery.errors import ArgumentError
from tilery.ir import evaluate
from tilery.ir.evaluate import Array
from tilery.ir.nodes import BufferLoad, Expr, Var
from tilery.ir.traversal import free_vars
from tilery.ir.values import compute


class UnknownValue(Exception):
    """An expression needs something that only running the kernel would tell."""


def value_of(expr: Expr, known: Mapping[Var, Array], tensors: Mapping[Var, Array] | None = None) -> Array:
    """`expr` for arrays of variables that broadcast together. `tensors` holds memory by its `data`."""

    def visit(node: Expr) -> Array:
        return compute(node, look_up)

    def look_up(node: Expr) -> Array:
        match node:
            case Var() if node in known:
                return evaluate.convert(known[node], node.dtype)
            case BufferLoad(buffer, indices) if tensors and buffer.data in tensors:
                array = tensors[buffer.data]
                # Not through a view of another shape or type.
                same = map(np.all, map(np.equal, map(visit, buffer.shape), array.shape))
                if array.ndim == len(indices) and array.dtype == buffer.dtype.numpy and all(same):
                    return _load(array, [visit(index).astype(np.int64) for index in indices])
        raise UnknownValue

    return visit(expr)


def _load(array: Array, indices: list[Array]) -> Array:
    inside = np.bool_(True)
    for index, extent in zip(indices, array.shape, strict=True):
        inside = inside & (index >= 0) & (index < extent)
    zeros = np.zeros(np.shape(inside), array.dtype)
    if not array.size:
        return zeros
    return np.where(inside, array[tuple(np.where(inside, index, 0) for index in indices)], zeros)


def size_names(size: int | Expr) -> list[str]:
    """The dynamic sizes that `size` is made of."""
    return [var.name for var in free_vars(size)] if isinstance(size, Expr) else []


def concrete_size(size: int | Expr, values: Mapping[str, Any]) -> int:
    """`size` for the given values of the dynamic sizes, by name."""
    if not isinstance(size, Expr):
        return size
    for name in size_names(size):
        if name not in values:
            raise ArgumentError(
                f"cannot make up an input without a value for the dynamic size {name}",
                hint=f"pass input_tensors, or dynamic_symbolic_constraints={{{name!r}: 1024}}",
            )
    return int(value_of(size, {var: np.asarray(values[var.name]) for var in free_vars(size)}))
