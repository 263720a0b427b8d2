"""Turns whatever a call passes into storage, and checks that the extents agree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilery.abi.signature import Operand, Signature
from tilery.arrays import dense, places
from tilery.arrays.dlpack import Unusable
from tilery.arrays.sparse import Tensor, as_storage, is_sparse
from tilery.arrays.sparse.levels import MAX_INT32, Array
from tilery.arrays.sparse.operands import dense_array
from tilery.arrays.sparse.validation import value_dtype
from tilery.dtypes import DType
from tilery.errors import ArgumentError, FormatError, did_you_mean
from tilery.formats import Format
from tilery.notation import Assignment
from tilery.notation.dense import HALVES
from tilery.notation.lowering import indices_of

Shape = tuple[int, ...]
Bound = Tensor | Array

NUMBER_TYPES = (bool, int, float, complex)


def in_order(
    assignment: Assignment, args: Sequence[Any], named: Mapping[str, Any], out: Any
) -> tuple[list[Any], Any]:
    """The operands, and where the result goes."""
    names, result, given = list(assignment.operands), assignment.result.name, dict(named)
    takes = f"{assignment} takes {', '.join(names) or 'no operands'}"
    if "out" in names and out is not None:
        given["out"], out = out, None
    if len(args) > len(names):
        raise ArgumentError(f"{takes}, but got {len(args)} operands", hint="pass a result as out=")
    for name, value in zip(names, args, strict=False):
        if name in given:
            raise ArgumentError(f"{takes}, but got {name} twice")
        given[name] = value
    if out is None and result not in names:
        out = given.pop(result, None)
    if assignment.accumulates and out is not None:
        given.setdefault(result, out)
    for name in given:
        if name not in names:
            raise ArgumentError(f"{takes}, but got one called {name}", hint=did_you_mean(name, names))
    if missing := [name for name in names if name not in given]:
        raise ArgumentError(
            f"{takes}, but {', '.join(missing)} {'is' if len(missing) == 1 else 'are'} missing"
        )
    if assignment.accumulates and out is None and _is_updatable(given[result]):
        out = given[result]
    return [given[name] for name in names], out


def _is_updatable(value: Any) -> bool:
    return isinstance(value, Tensor) or not (
        is_sparse(value) or isinstance(value, (*NUMBER_TYPES, np.generic, list, tuple))
    )


def bind(signature: Signature, values: Sequence[Any]) -> list[Bound]:
    """Each operand as a tensor or a contiguous array, with the formats and types that were stated."""
    pairs = list(zip(signature.operands, values, strict=True))
    bound = {
        each.name: _bind(signature, each, value) for each, value in pairs if type(value) not in NUMBER_TYPES
    }
    dtypes = [each.dtype for each in bound.values()]
    for operand, value in pairs:
        if operand.name not in bound:
            dtype = (
                np.dtype(operand.dtype)
                if operand.name in signature.stated_dtypes
                else number_dtype(value, dtypes)
            )
            bound[operand.name] = _bind(signature, operand, _number(operand.name, value, dtype))
    return [bound[operand.name] for operand in signature.operands]


def operand_dtype(dtype: Any) -> np.dtype[Any]:
    """A dtype of sparse values, or one of `HALVES`."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return DType(name).numpy if name in HALVES else value_dtype(dtype)


def number_dtype(value: complex, others: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """The dtype of a Python number, which adapts to the arrays beside it."""
    dtype = np.result_type(*others, type(value + 0)(0))
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" and not isinstance(value, complex) else dtype


def _number(name: str, value: complex, dtype: np.dtype[Any]) -> Array:
    try:
        if np.result_type(dtype, value) == dtype:
            return np.array(value, dtype)
    except OverflowError:
        pass
    raise ArgumentError(f"{name} is {value!r}, which does not fit the dtype {dtype}")


def stand_in(value: Any) -> Array | None:
    """For an array on a device, one of the same shape and dtype that takes no memory."""
    try:
        view = places.device_view(value)
    except Unusable as reason:
        raise ArgumentError(f"it {reason}") from None
    return None if view is None else np.broadcast_to(np.zeros((), view.dtype), view.shape)


def _bind(signature: Signature, operand: Operand, value: Any) -> Bound:
    name = operand.name
    try:
        described = None if is_sparse(value) else stand_in(value)
        bound = (
            as_storage(value) if is_sparse(value) else dense_array(value if described is None else described)
        )
        if bound.ndim != operand.rank:
            raise ArgumentError(
                f"the expression gives it {operand.rank} indices, but it has the shape {bound.shape}"
            )
        if name in signature.stated_dtypes and bound.dtype != operand.dtype:
            raise ArgumentError(f"it must have dtype {operand.dtype}, but has dtype {bound.dtype}")
        if described is not None:
            operand_dtype(described.dtype)
            return described
        is_plain = isinstance(bound, np.ndarray) and operand.format == "dense"
        if name in signature.stated_formats and not is_plain:
            bound = as_storage(bound, Format.parse(operand.format, operand.rank))
        if isinstance(bound, np.ndarray):
            return np.require(bound, operand_dtype(bound.dtype), ["C", "A"])
        is_other = name in signature.stated_index_dtypes and bound.index_dtype != operand.index_dtype
        return bound.astype(index_dtype=np.dtype(operand.index_dtype)) if is_other else bound
    except (ArgumentError, FormatError) as error:
        raise type(error)(f"{name}: {error.message}", hint=error.hint) from None


def describe(operand: Operand, bound: Bound, signature: Signature) -> Operand:
    format = str(bound.format) if isinstance(bound, Tensor) else "dense"
    width = operand.index_dtype if operand.name in signature.stated_index_dtypes else "int32"
    if isinstance(bound, Tensor) and not bound.format.is_dense:
        width = dtype_name(bound.index_dtype)
    return Operand(operand.name, operand.rank, format, dtype_name(bound.dtype), width)


def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.type.__name__.replace("longlong", "int64")  # `dtype.name` takes microseconds


def bind_out(out: Any, rank: int) -> Bound:
    if isinstance(out, Tensor):
        bound: Bound = out
    elif is_sparse(out):
        raise ArgumentError("out must be a sparse.Tensor or a dense array", hint="pass an earlier result")
    elif (described := stand_in(out)) is not None:
        bound = described
    else:
        try:
            bound = dense.view(out)
        except Unusable as reason:
            raise ArgumentError(f"out {reason}") from None
    if bound.ndim != rank:
        raise ArgumentError(f"out must have {rank} axes, but has the shape {bound.shape}")
    array = bound.values if isinstance(bound, Tensor) else bound
    if (not array.flags.writeable or dense.overlaps_itself(array)) and not places.kind_of(out):
        raise ArgumentError("out is written, so it must be writable, but is read-only or overlaps itself")
    return bound


def extents_of(assignment: Assignment, shapes: Sequence[Shape], out_shape: Shape | None) -> Shape:
    """Of each index, in the order in which the function takes them."""
    by_name = dict(zip(assignment.operands, shapes, strict=True))
    uses = [(access.name, access, by_name[access.name]) for access in assignment.accesses]
    if out_shape is not None:
        uses.append((f"out, the result {assignment.result.name}", assignment.result, out_shape))
    known: dict[str, tuple[int, str, int]] = {}
    for name, access, shape in uses:
        for axis, (index, extent) in enumerate(zip(access.indices, shape, strict=True)):
            first, holder, first_axis = known.setdefault(index, (extent, name, axis))
            if first != extent:
                raise ArgumentError(
                    f"the index {index} has the extent {first} in {holder} (axis {first_axis}), "
                    f"but {extent} in {name} (axis {axis})"
                )
    for index in assignment.result.indices:
        if index not in known:
            raise ArgumentError(
                f"no operand has the index {index} of {assignment.result}, so its extent is unknown",
                hint="pass the result as out=",
            )
    return tuple(known[index][0] for index in indices_of(assignment))


def needs_wide_indices(extents: Shape) -> bool:
    return max(extents, default=0) > MAX_INT32
