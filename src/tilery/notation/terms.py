"""Typed expressions whose sums are explicit, and the rule for where each is present."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from tilery.errors import CompileError
from tilery.formats import Format
from tilery.notation import syntax
from tilery.notation.functions import FUNCTIONS

ValueType = np.dtype[Any]
Indices = tuple[str, ...]
_Result = TypeVar("_Result")

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div"}


@dataclass(frozen=True, eq=False)
class Tensor:
    """An operand, the result or a temporary. A dense temporary may have a mask of the entries present."""

    name: str
    format: Format
    dtype: ValueType
    is_masked: bool = False


@dataclass(frozen=True)
class Read:
    tensor: Tensor
    indices: Indices  # by mode

    @property
    def dtype(self) -> ValueType:
        return self.tensor.dtype

    @cached_property
    def free(self) -> frozenset[str]:
        return frozenset(self.indices)

    @cached_property
    def by_level(self) -> Indices:
        return tuple(self.indices[mode] for mode in self.tensor.format.order)

    @cached_property
    def sparse_indices(self) -> frozenset[str]:
        levels = self.tensor.format.levels
        return frozenset(index for index, kind in zip(self.by_level, levels, strict=True) if kind != "d")

    def __str__(self) -> str:
        return str(syntax.Access(self.tensor.name, self.indices))


@dataclass(frozen=True)
class Constant:
    value: int | float | complex
    dtype: ValueType
    free: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Apply:
    """An operator or a function. "mul" takes any number of arguments, and "group" only holds one together."""

    op: str
    args: tuple[Term, ...]
    dtype: ValueType
    free: frozenset[str] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "free", frozenset().union(*(arg.free for arg in self.args)))


@dataclass(frozen=True)
class Sum:
    """A sum whose loops are not yet chosen."""

    indices: Indices
    body: Term

    @property
    def dtype(self) -> ValueType:
        return self.body.dtype

    @cached_property
    def free(self) -> frozenset[str]:
        return self.body.free.difference(self.indices)


@dataclass(frozen=True)
class Loop:
    """A sum as one loop, which runs as soon as the indices that it needs are bound."""

    index: str
    body: Term

    @property
    def dtype(self) -> ValueType:
        return self.body.dtype

    @cached_property
    def free(self) -> frozenset[str]:
        return self.body.free - {self.index}


Term = Read | Constant | Apply | Sum | Loop


def parts_of(term: Term) -> tuple[Term, ...]:
    if isinstance(term, Apply):
        return term.args
    return (term.body,) if isinstance(term, Sum | Loop) else ()


def walk(term: Term) -> Iterator[Term]:
    yield term
    for part in parts_of(term):
        yield from walk(part)


def reads_of(term: Term) -> list[Read]:
    return list(dict.fromkeys(node for node in walk(term) if isinstance(node, Read)))


def fold_pattern(
    term: Term,
    leaf: Callable[[Term], _Result | None],
    all_of: Callable[[list[_Result]], _Result],
    any_of: Callable[[list[_Result]], _Result],
) -> _Result:
    """Combine what `leaf` says of the reads as their patterns combine: products meet, and sums join.

    `leaf` gives None to look inside a term. `all_of([])` stands for a term that is present everywhere.
    """

    def fold(node: Term) -> _Result:
        if (found := leaf(node)) is not None:
            return found
        if isinstance(node, Sum | Loop):
            return fold(node.body)
        if not isinstance(node, Apply) or (node.op in FUNCTIONS and not FUNCTIONS[node.op].keeps_zero):
            return all_of([])
        if node.op in ("add", "sub", "mul"):
            return (all_of if node.op == "mul" else any_of)([fold(arg) for arg in node.args])
        return fold(node.args[0])

    return fold(term)


def is_full(term: Term) -> bool:
    def leaf(node: Term) -> bool | None:
        return node.tensor.format.is_dense and not node.tensor.is_masked if isinstance(node, Read) else None

    return fold_pattern(term, leaf, all, any)


# Types


def real_type(dtype: ValueType) -> ValueType:
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def _promoted(args: Sequence[Term]) -> ValueType:
    """As in NumPy, where a Python number adapts to the arrays that it meets."""
    return np.result_type(*(arg.dtype if reads_of(arg) else arg.dtype.type(0).item() for arg in args))


def _inexact(dtype: ValueType) -> ValueType:
    return np.dtype("float64") if dtype.kind == "i" else dtype


def product(factors: Sequence[Term], whole: ValueType) -> Term:
    """Some factors of a product of the type `whole`, multiplied in its precision."""
    dtype = whole if any(factor.dtype.kind == "c" for factor in factors) else real_type(whole)
    return (
        factors[0] if len(factors) == 1 and factors[0].dtype == dtype else Apply("mul", tuple(factors), dtype)
    )


def flatten(term: Term) -> tuple[Indices, list[Term]]:
    """`term` as one sum of one product."""
    if isinstance(term, Sum):
        indices, factors = flatten(term.body)
        return term.indices + indices, factors
    if isinstance(term, Apply) and term.op == "mul":
        parts = [flatten(arg) for arg in term.args]
        return sum((part[0] for part in parts), ()), [factor for part in parts for factor in part[1]]
    return (), [term]


def summed(indices: Iterable[str], body: Term) -> Term:
    indices = tuple(indices)
    return Sum(indices, body) if indices else body


# From the syntax


def term_of(assignment: syntax.Assignment, tensors: Mapping[str, Tensor]) -> Term:
    """The right side. An index that the result lacks is summed in the smallest part with all its uses."""
    uses = Counter(index for access in syntax.accesses_of(assignment.value) for index in access.indices)

    def convert(node: syntax.Expression) -> Term:
        term = build(node)
        own = Counter(index for access in syntax.accesses_of(node) for index in access.indices)
        complete = [index for index in own if own[index] == uses[index] and index in term.free]
        return summed((index for index in complete if index not in assignment.result.indices), term)

    def build(node: syntax.Expression) -> Term:
        match node:
            case syntax.Access(name, indices):
                return Read(tensors[name], indices)
            case syntax.Number(value):
                fits = not isinstance(value, int) or value < 2**63
                return Constant(value, np.result_type(value if fits else 0.0))
            case syntax.Negate(operand):
                inner = convert(operand)
                return Apply("neg", (inner,), inner.dtype)
            case syntax.Function(name, operand):
                return _function(name, convert(operand))
        assert isinstance(node, syntax.Binary)
        left, right = convert(node.left), convert(node.right)
        if node.op == "/":
            _check_divisor(right, node.right)
        return _operator(_OPERATORS[node.op], left, right)

    value = convert(assignment.value)
    return _operator("add", build(assignment.result), value) if assignment.accumulates else value


def _operator(op: str, *args: Term) -> Term:
    dtype = _inexact(_promoted(args)) if op == "div" else _promoted(args)
    for arg in args:
        if isinstance(arg, Constant) and dtype == np.int32 and abs(arg.value) >= 2**31:
            raise CompileError(f"the number {arg.value} does not fit int32", hint="use int64 operands")
    return Apply(op, args, dtype)


def _function(name: str, operand: Term) -> Term:
    traits = FUNCTIONS[name]
    if operand.dtype.kind == "c" and not traits.takes_complex:
        raise CompileError(
            f"{name} does not take complex values", hint="apply it to real(...), imag(...) or abs(...)"
        )
    dtype = operand.dtype if traits.keeps_integers else _inexact(operand.dtype)
    return Apply(name, (operand,), real_type(dtype) if traits.gives_real else dtype)


def _check_divisor(divisor: Term, text: syntax.Expression) -> None:
    def leaf(node: Term) -> bool | None:
        return node.tensor.format.is_dense if isinstance(node, Read) else isinstance(node, Sum) or None

    if not fold_pattern(divisor, leaf, all, any):
        raise CompileError(
            f"cannot divide by {text}, which is sparse: each absent entry would be a division by zero",
            hint="divide by a scalar or a dense operand",
        )
