"""Index notation as Python operators: `y[i] = A[i, j] * x[j]`.

An assignment prints itself as text, with names given in order of appearance, and `evaluate` does the rest.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tilery import notation
from tilery.arrays.sparse import Tensor
from tilery.errors import ArgumentError, CompileError
from tilery.notation.functions import FUNCTIONS, NUMPY_NAMES
from tilery.sparse.evaluation import RESULT, evaluate_into, operand_name

_INDEX_LETTERS = "ijklmnpqrstuvwxyzabcdefgh"
# Far past what the parser takes. It only keeps the printing of a runaway loop's expression off the stack.
_MAX_DEPTH = 128
_UFUNC_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


class IndexVar:
    """An index. Two are the same index only if they are the same object: the name is for messages."""

    __slots__ = ("name",)

    def __init__(self, name: str = "i") -> None:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ArgumentError(f"the name of an index must be an identifier, but is {name!r}")
        self.name = name

    def __repr__(self) -> str:
        return self.name

    # What `Tensor.__getitem__` and `Tensor.__setitem__` hand over to.

    @staticmethod
    def access(tensor: Tensor, indices: tuple[Any, ...]) -> Expression:
        _check_indices(tensor, indices)
        return Expression(lambda names: names.access(tensor, indices))

    @staticmethod
    def assign(tensor: Tensor, indices: tuple[Any, ...], value: Any) -> Tensor:
        _check_indices(tensor, indices)
        names = _Names()
        result = notation.Access(RESULT, names.of_indices(indices))
        text = str(notation.Assignment(result, _as_expression(value).build(names)))
        return evaluate_into(tensor, text, names.operands)


def index_vars(names: int | str | Iterable[str]) -> list[IndexVar]:
    """That many new indices, or one for each name, as in `index_vars("i j k")`."""
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    elif not isinstance(names, Iterable):
        names = [_INDEX_LETTERS[k] if k < len(_INDEX_LETTERS) else f"i{k}" for k in range(names)]
    return [IndexVar(name) for name in names]


class Expression:
    """The right side of an assignment. Nothing is computed until it is assigned."""

    __slots__ = ("build", "depth")
    assign = staticmethod(IndexVar.assign)

    def __init__(self, build: Callable[[_Names], notation.Expression], *parts: Expression) -> None:
        self.build = build
        self.depth: int = 1 + max((part.depth for part in parts), default=0)
        if self.depth > _MAX_DEPTH:
            message = f"the expression nests deeper than the limit of {_MAX_DEPTH}"
            raise CompileError(message, hint="split the expression into several")

    def __add__(self, other: Any) -> Expression:
        return _binary("+", self, other)

    def __radd__(self, other: Any) -> Expression:
        return _binary("+", other, self)

    def __sub__(self, other: Any) -> Expression:
        return _binary("-", self, other)

    def __rsub__(self, other: Any) -> Expression:
        return _binary("-", other, self)

    def __mul__(self, other: Any) -> Expression:
        return _binary("*", self, other)

    def __rmul__(self, other: Any) -> Expression:
        return _binary("*", other, self)

    def __truediv__(self, other: Any) -> Expression:
        return _binary("/", self, other)

    def __rtruediv__(self, other: Any) -> Expression:
        return _binary("/", other, self)

    def __neg__(self) -> Expression:
        return Expression(lambda names: notation.Negate(self.build(names)), self)

    def __pos__(self) -> Expression:
        return self

    def __abs__(self) -> Expression:
        return elementwise("abs")(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """For `np.exp(A[i, j])`, and for a NumPy scalar on the left of an operator."""
        name = NUMPY_NAMES.get(ufunc.__name__, ufunc.__name__)
        if method == "__call__" and not options:
            if name in _UFUNC_OPERATORS:
                return _binary(_UFUNC_OPERATORS[name], *inputs)
            if name in FUNCTIONS:
                return elementwise(name)(self)
        return NotImplemented

    def __bool__(self) -> bool:
        raise ArgumentError(f"{self} has no value until it is assigned to a tensor")

    def __repr__(self) -> str:
        return str(self.build(_Names()))


def elementwise(name: str) -> Callable[[Any], Expression]:
    def function(operand: Any) -> Expression:
        inner = _as_expression(operand)
        return Expression(lambda names: notation.Function(name, inner.build(names)), inner)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}` of each element of an index expression."
    return function


def _binary(op: str, left: Any, right: Any) -> Expression:
    a, b = _as_expression(left), _as_expression(right)
    return Expression(lambda names: notation.Binary(op, a.build(names), b.build(names)), a, b)


def _as_expression(value: Any) -> Expression:
    """A number becomes an operand and not a constant, so that a new value compiles nothing."""
    if isinstance(value, Expression):
        return value
    if type(value) in (bool, int, float, complex) or getattr(value, "ndim", None) == 0:
        return Expression(lambda names: names.scalar(value))
    raise ArgumentError(
        f"an index expression is made of indexed tensors and numbers, not of a {type(value).__name__}",
        hint="wrap an array with sparse.asarray, and index it as in x[j]",
    )


def _check_indices(tensor: Tensor, indices: tuple[Any, ...]) -> None:
    if len(indices) != tensor.ndim or not all(isinstance(index, IndexVar) for index in indices):
        raise ArgumentError(f"{tensor!r} takes {tensor.ndim} index variables, but got {indices}")


class _Names:
    def __init__(self) -> None:
        self.operands: dict[str, Any] = {}
        self._indices: dict[IndexVar, str] = {}

    def of_indices(self, indices: tuple[IndexVar, ...]) -> tuple[str, ...]:
        for index in indices:
            if index not in self._indices:
                choices = itertools.chain([index.name], (f"{index.name}{k}" for k in itertools.count(2)))
                self._indices[index] = next(name for name in choices if name not in self._indices.values())
        return tuple(self._indices[index] for index in indices)

    def access(self, tensor: Tensor, indices: tuple[IndexVar, ...]) -> notation.Access:
        known = next((name for name, operand in self.operands.items() if operand is tensor), None)
        return notation.Access(known or self._add(tensor), self.of_indices(indices))

    def scalar(self, value: Any) -> notation.Access:
        return notation.Access(self._add(value))

    def _add(self, operand: Any) -> str:
        name = operand_name(len(self.operands))
        self.operands[name] = operand
        return name
