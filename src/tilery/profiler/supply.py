"""Made-up arguments for a kernel's parameters."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from tilery.abi import Param
from tilery.dtypes import DType
from tilery.errors import ArgumentError
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Buffer, PrimFunc
from tilery.profiler.index_inputs import index_uses
from tilery.profiler.libraries import for_user
from tilery.profiler.values import UnknownValue, concrete_size, size_names


class TensorSupplyType(Enum):
    Integer = 1  # whole numbers from -2 to 2
    Uniform = 2  # from -1 to 1
    Normal = 3  # normal about -1, as in TileLang, whose examples choose their tolerances for that
    Randn = 4  # standard normal
    Zero = 5
    One = 6
    Auto = 7  # floats as `Uniform`, bytes over their range, other integers from 1 to 8, and indices in range


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[Param], Any]:
    """A function from a parameter to a tensor: PyTorch's if the user has imported it, else NumPy's."""
    return lambda param: for_user(make_argument(param, {}, supply_type, shared_generator()))


def shared_generator() -> np.random.Generator:
    """A generator that follows NumPy's global seed, which `testing.set_random_seed` sets."""
    return np.random.default_rng(np.random.randint(2**31))


def make_arguments(
    func: PrimFunc,
    positions: Iterable[int],
    values: Mapping[str, Any],
    supply_type: TensorSupplyType,
    rng: np.random.Generator,
) -> list[Any]:
    """NumPy arrays and Python scalars for some parameters. `values` names dynamic sizes and scalars."""
    uses = index_uses(func) if supply_type is TensorSupplyType.Auto else {}
    arguments = []
    for position in positions:
        declared = func.params[position]
        param = Param.of(declared)
        argument = make_argument(param, values, supply_type, rng)
        if isinstance(declared, Buffer) and declared.data in uses and param.dtype.is_integer:
            with contextlib.suppress(UnknownValue):
                argument[...] = uses[declared.data].generate(argument.shape, param.dtype, values, rng)
        arguments.append(argument)
    return arguments


def make_argument(
    param: Param, values: Mapping[str, Any], supply_type: TensorSupplyType, rng: np.random.Generator
) -> Any:
    if param.is_scalar:
        return values.get(param.name, param.dtype.numpy.type(supply_type is not TensorSupplyType.Zero).item())
    shape = tuple(concrete_size(extent, values) for extent in param.shape)
    if min(shape, default=0) < 0:
        raise ArgumentError(f"{param.name} would have the shape {shape}", hint="no size may be negative")
    if math.prod(shape) > sys.maxsize // 8:  # where NumPy would raise a ValueError
        raise MemoryError(f"{param.name} would have the shape {shape}")
    return laid_out(np.asarray(_draw(shape, param.dtype, supply_type, rng), param.dtype.numpy), param, values)


def _draw(shape: tuple[int, ...], dtype: DType, kind: TensorSupplyType, rng: np.random.Generator) -> Any:
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        return np.full(shape, kind is TensorSupplyType.One, dtype.numpy)
    if dtype.is_float and kind is not TensorSupplyType.Integer:
        precision = np.float64 if dtype.bits == 64 else np.float32
        if kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
            return rng.standard_normal(shape, precision) - (kind is TensorSupplyType.Normal)
        return rng.random(shape, precision) * 2 - 1
    if kind is TensorSupplyType.Auto and dtype.kind != "bool":
        # Bytes are mostly quantised weights, and wider integers lengths and counts.
        low, high = (int(dtype.min_value), int(dtype.max_value)) if dtype.bits == 8 else (1, 8)
    else:
        low, high = int(max(dtype.min_value, -2)), int(min(dtype.max_value, 2))
    return rng.integers(low, high, shape, np.int16, endpoint=True)


def laid_out(array: Array, param: Param, values: Mapping[str, Any]) -> Array:
    """`array` with the strides that `param` declares. Those with no value pack it."""
    if param.strides is None or not array.size:
        return array
    fixed = {
        axis: concrete_size(stride, values)
        for axis, stride in enumerate(param.strides)
        if all(name in values for name in size_names(stride))
    }
    return _with_strides(array, [stride * array.itemsize for stride in packed_strides(array.shape, fixed)])


def packed_strides(shape: Sequence[int], fixed: Mapping[int, int]) -> list[int]:
    """The `fixed` strides, and for each other axis, from the last, the least that steps over them all."""
    strides = dict(fixed)
    for axis in reversed(range(len(shape))):
        strides.setdefault(axis, max([1, *(abs(stride) * shape[other] for other, stride in strides.items())]))
    return [strides[axis] for axis in range(len(shape))]


def copy_of(argument: Any) -> Any:
    """A copy that keeps an array's strides, which the kernel may depend on."""
    if not isinstance(argument, np.ndarray):
        return argument
    return argument.copy() if argument.flags.c_contiguous else _with_strides(argument, list(argument.strides))


def _with_strides(array: Array, strides_bytes: list[int]) -> Array:
    reach = [stride * (extent - 1) for stride, extent in zip(strides_bytes, array.shape, strict=True)]
    memory = np.zeros(sum(map(abs, reach)) + array.itemsize, np.uint8)
    first = -sum(distance for distance in reach if distance < 0)
    view: Array = np.ndarray(array.shape, array.dtype, memory, first, strides_bytes)
    view[...] = array
    return view
