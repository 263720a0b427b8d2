"""All-dense index notation as plain loops, for a default schedule to tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from tilery import ir
from tilery.abi.signature import Signature
from tilery.dtypes import DType
from tilery.formats import Format
from tilery.ir import build
from tilery.notation import numbers
from tilery.notation.code import Array, Code, Scalar
from tilery.notation.levels import Values, values_shape
from tilery.notation.lowering import indices_of, parameter, tensor_of, value_of
from tilery.notation.numbers import Number
from tilery.notation.parser import parse
from tilery.notation.terms import (
    Apply,
    Constant,
    Indices,
    Read,
    Sum,
    Tensor,
    Term,
    flatten,
    product,
    reads_of,
)

Point = dict[str, Scalar]

HALVES = ("float16", "bfloat16")  # which only an all-dense expression takes, and sums in float32
LONGEST_SHORT_EXTENT = 16
LEAST_WORK_FOR_A_VARIANT = 1 << 18


def is_dense(signature: Signature) -> bool:
    return all(tensor_of(each).format.is_dense for each in (*signature.operands, signature.result))


def short_extents(extents: Sequence[int]) -> tuple[int | None, ...]:
    """Those worth a variant of their own, since they change the best schedule of much work."""
    if min(extents, default=0) > LONGEST_SHORT_EXTENT or math.prod(extents) < LEAST_WORK_FOR_A_VARIANT:
        return ()
    return tuple(extent if extent <= LONGEST_SHORT_EXTENT else None for extent in extents)


def loop_nest(signature: Signature) -> ir.PrimFunc:
    """A function with the parameters that `lowering.lower` gives. Each sum has a temporary of its own."""
    assignment = parse(signature.text)
    value = value_of(assignment, signature.operands)
    result = Read(tensor_of(signature.result), assignment.result.indices)
    extents = {index: build.var(f"{index}_size") for index in indices_of(assignment)}
    known = dict(zip(extents, signature.short_extents, strict=False))
    sizes = {
        index: Scalar(var if known.get(index) is None else build.index(known[index] or 0))
        for index, var in extents.items()
    }
    reads = {read.tensor.name: read for read in reversed(reads_of(value))}
    given = [*(reads[operand.name] for operand in signature.operands), result]
    arrays: list[Array] = []
    writer = _Writer(sizes, given)
    for read in given:
        writer.values[read.tensor] = parameter(read, DType("int32"), sizes, arrays).values
    writer.assign(result, writer.without_sums(value))
    params = [*(array.buffer for array in arrays), *extents.values()]
    return ir.PrimFunc(
        f"compute_{result.tensor.name}",
        tuple(param for param in params if isinstance(param, ir.Buffer | ir.Var)),
        writer.code.finish(arrays[-1:]),
    )


class _Writer:
    def __init__(self, sizes: Point, given: Sequence[Read]) -> None:
        self.code = Code()
        self.values: dict[Tensor, Values] = {}
        self._sizes = sizes
        self._given = given

    def without_sums(self, term: Term) -> Term:
        """`term`, reading the temporaries that this computes its sums into."""
        indices, factors = flatten(term)
        if not indices:
            if isinstance(term, Apply):
                return Apply(term.op, tuple(map(self.without_sums, term.args)), term.dtype)
            return term
        factors, left = [self.without_sums(factor) for factor in factors], list(indices)
        while left:
            total = min((_first_sum(index, left, factors, term) for index in left), key=self._cost)
            factors = [*(each for each in factors if total.indices[0] not in each.free), self._stored(total)]
            left = [index for index in left if index not in total.indices]
        return product(factors, term.dtype)

    def _cost(self, total: Sum) -> tuple[int, bool]:
        """Sizes are unknown, so: the fewest loops, and then a temporary no larger than some given array."""
        return len(total.body.free), not any(total.free <= read.free for read in self._given)

    def _stored(self, total: Sum) -> Read:
        order = [index for read in reversed(self._given) for index in read.by_level]
        indices = tuple(sorted(total.free, key=order.index))
        dtype = np.dtype(np.float32) if total.dtype.name in HALVES else total.dtype
        tensor = Tensor(f"sum_{''.join(total.indices)}", Format.parse("dense", len(indices)), dtype)
        shape = values_shape([self._sizes[index] for index in indices], dtype)
        array = self.code.allocate(tensor.name, shape, numbers.part_type(dtype))
        values = self.values[tensor] = Values(array, dtype)
        with self._loops(indices) as point:
            element = tuple(point.values())
            values.store(self.code, element, numbers.constant(0, dtype))
            with self._loops(total.indices) as inner:
                values.store(self.code, element, self._value(total.body, point | inner), adds=True)
        return Read(tensor, indices)

    def assign(self, target: Read, term: Term) -> None:
        with self._loops(target.by_level) as point:
            self.values[target.tensor].store(self.code, tuple(point.values()), self._value(term, point))

    @contextmanager
    def _loops(self, indices: Indices) -> Iterator[Point]:
        with ExitStack() as loops:
            yield {
                index: loops.enter_context(self.code.loop(index, 0, self._sizes[index])) for index in indices
            }

    def _value(self, term: Term, point: Point) -> Number:
        if isinstance(term, Read):
            return self.values[term.tensor][tuple(point[index] for index in term.by_level)]
        if isinstance(term, Constant):
            return numbers.constant(term.value, term.dtype)
        assert isinstance(term, Apply)
        return numbers.apply(self.code, term.op, [self._value(arg, point) for arg in term.args], term.dtype)


def _first_sum(index: str, indices: Sequence[str], factors: Sequence[Term], whole: Term) -> Sum:
    """The factors that have `index`, summed over it and over whatever else only they have."""
    inside = [factor for factor in factors if index in factor.free]
    outside = {each for factor in factors if index not in factor.free for each in factor.free}
    own = [each for each in indices if each != index and each not in outside]
    return Sum((index, *own), product(inside, whole.dtype))
