"""The arguments of a run: from files and NAME=VALUE where given, and made up otherwise."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilery.abi import Param
from tilery.arrays.dlpack import Unusable
from tilery.arrays.scalars import to_scalar
from tilery.cli.npy import with_dtype_of
from tilery.cli.reporting import UsageError
from tilery.ir import Atomic, Buffer, Copy, Expr, PrimFunc, Var
from tilery.ir.effects import accesses
from tilery.ir.evaluate import Array
from tilery.profiler.supply import TensorSupplyType, laid_out, make_arguments
from tilery.profiler.values import concrete_size, size_names

DEFAULT_SIZE = 256
DEFAULT_SCALAR = 1
_MAX_SIZE = 2**31 - 1


class InputFile(NamedTuple):
    path: Path
    array: Array


def run_time_names(params: Iterable[Param]) -> list[str]:
    """The scalar parameters and the sizes that a call may choose."""
    names = []
    for param in params:
        sizes = [name for size in param.shape + (param.strides or ()) for name in size_names(size)]
        names += [param.name] if param.is_scalar else sizes
    return list(dict.fromkeys(names))


def check_size(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value <= _MAX_SIZE:
        raise UsageError(f"the size {name} must be a whole number from 0 to {_MAX_SIZE}, but is {value!r}")
    return value


def choose_sizes(
    params: Sequence[Param], given: Mapping[str, Any], files: Mapping[str, InputFile]
) -> tuple[dict[str, Any], list[str]]:
    """A value for each size in the shapes, and the names of those that had to be made up."""
    names = run_time_names(param for param in params if not param.is_scalar)
    sizes = {name: check_size(name, given[name]) for name in names if name in given}
    measured = [
        pair
        for param in params
        if param.name in files and files[param.name].array.ndim == len(param.shape)
        for pair in zip(param.shape, files[param.name].array.shape, strict=True)
    ]
    # Bare sizes first: they may be needed to solve for the others.
    for size, extent in sorted(measured, key=lambda pair: not isinstance(pair[0], Var)):
        sizes |= _solve(size, extent, sizes)
    in_shapes = [name for param in params for size in param.shape for name in size_names(size)]
    made_up = [name for name in dict.fromkeys(in_shapes) if name not in sizes]
    return sizes | dict.fromkeys(made_up, DEFAULT_SIZE), made_up


def _solve(size: int | Expr, extent: int, known: Mapping[str, Any]) -> dict[str, int]:
    """The one unknown in `size`, taken to be linear in it. A wrong answer fails the check of the shape."""
    unknown = [name for name in size_names(size) if name not in known]
    if len(unknown) != 1:
        return {}
    at_0, at_1 = (concrete_size(size, {**known, unknown[0]: value}) for value in (0, 1))
    return {unknown[0]: max((extent - at_0) // (at_1 - at_0), 0)} if at_0 != at_1 else {}


def choose_scalars(params: Iterable[Param], given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A value for each scalar parameter, and the names of those that had to be made up."""
    scalars = {}
    for param in params:
        if param.is_scalar:
            try:
                scalars[param.name] = to_scalar(given.get(param.name, DEFAULT_SCALAR), param.dtype).item()
            except Unusable as reason:
                raise UsageError(f"{param.name} {reason}") from None
    return scalars, [name for name in scalars if name not in given]


def make_inputs(
    func: PrimFunc,
    positions: Sequence[int],
    values: Mapping[str, Any],
    files: Mapping[str, InputFile],
    seed: int,
) -> dict[str, Any]:
    """The arguments at `positions`, by name and in order."""
    # A tensor that is only stored or added to is a result, and starts as zeros.
    consumed = {
        access.buffer.data
        for access in accesses(func.body)
        if access.reads and not (access.writes and isinstance(access.node, Atomic | Copy))
    }
    rng = np.random.default_rng(seed)
    inputs = {}
    for position in positions:
        declared = func.params[position]
        if declared.name in files:
            inputs[declared.name] = _from_file(Param.of(declared), files[declared.name], values)
        else:
            is_result = isinstance(declared, Buffer) and declared.data not in consumed
            supply = TensorSupplyType.Zero if is_result else TensorSupplyType.Auto
            (inputs[declared.name],) = make_arguments(func, [position], values, supply, rng)
    return inputs


def _from_file(param: Param, file: InputFile, values: Mapping[str, Any]) -> Array:
    array = file.array
    if array.ndim != len(param.shape):
        raise UsageError(
            f"{param.name} must have {len(param.shape)} axes, but {file.path} has the shape {array.shape}"
        )
    shape = tuple(concrete_size(size, values) for size in param.shape)
    if array.shape != shape:
        raise UsageError(f"{param.name} must have the shape {shape}, but {file.path} has {array.shape}")
    return laid_out(with_dtype_of(param, array, file.path), param, values)
