"""The arguments that candidates are timed on, and where they come from."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.abi import Param
from tilery.arrays import places
from tilery.arrays.dlpack import Unusable
from tilery.arrays.scalars import to_scalar
from tilery.autotuner.measuring.snapshot import Snapshot
from tilery.autotuner.options import TuningOptions
from tilery.errors import ArgumentError
from tilery.ir import PrimFunc, Var
from tilery.language.declarations import TensorType
from tilery.profiler.supply import TensorSupplyType, make_arguments
from tilery.profiler.values import size_names

# Makes up NumPy arguments for some positions of a program.
MakeUp = Callable[[PrimFunc, Sequence[int]], Sequence[Any]]


class UnknownSize(ArgumentError):
    """A dynamic size has no value to tune for."""


@dataclass(eq=False)
class Workload:
    arguments: list[Any]  # NumPy views of what may be the caller's arrays, and Python scalars
    originals: Sequence[Any] | None  # in the user's library; None if they were made up

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self.arguments)


class Supply:
    """Candidates whose parameters are alike share a workload."""

    def __init__(
        self, options: TuningOptions, captured: Sequence[Any] | None, make_up: MakeUp | None = None
    ) -> None:
        self._options = options
        self._captured = captured
        self._make_up = make_up
        self._workloads: dict[Hashable, Workload] = {}

    def workload(self, func: PrimFunc, positions: Sequence[int], call: Mapping[str, Any]) -> Workload:
        """`call` holds the run-time arguments of an eager call."""
        params = [Param.of(func.params[position]) for position in positions]
        key = tuple((each.name, each.dtype, str(each.shape), str(each.strides)) for each in params)
        if key not in self._workloads:
            self._workloads[key] = self._find(func, positions, params, call)
        return self._workloads[key]

    def extent(
        self, func: PrimFunc, positions: Sequence[int], call: Mapping[str, Any], slot: int, axis: int
    ) -> int | None:
        """None for an argument of too low a rank, which each candidate then refuses."""
        shape = self.workload(func, positions, call).arguments[slot].shape
        return shape[axis] if axis < len(shape) else None

    def _find(
        self, func: PrimFunc, positions: Sequence[int], params: list[Param], call: Mapping[str, Any]
    ) -> Workload:
        options = self._options
        if self._captured is not None:
            return _given(func, positions, self._captured, "set_autotune_inputs")
        if options.supply_prog is not None:
            return _given(func, positions, options.supply_prog(params), "supply_prog")
        if self._make_up is not None:
            return Workload(list(self._make_up(func, positions)), None)
        real = {name: value for name, value in call.items() if not isinstance(value, TensorType)}
        values = {param.name: real[param.name] for param in params if param.is_scalar and param.name in real}
        if all(param.name in real for param in params):
            called = _given(func, positions, [real[param.name] for param in params], "the call")
            if options.supply_type is TensorSupplyType.Auto:
                return called
            for param, argument in zip(params, called.arguments, strict=True):
                extents = zip(param.shape, np.shape(argument), strict=False)
                values |= {size.name: extent for size, extent in extents if isinstance(size, Var)}
        for name in (name for param in params for size in param.shape for name in size_names(size)):
            if name not in values:
                raise UnknownSize(
                    f"cannot tune {func.name} without a value for the dynamic size {name}",
                    hint="give it inputs of a typical size, with set_autotune_inputs or supply_prog",
                )
        rng = np.random.default_rng(0)
        return Workload(make_arguments(func, positions, values, options.supply_type, rng), None)


def _given(func: PrimFunc, positions: Sequence[int], given: Any, origin: str) -> Workload:
    values = list(given) if isinstance(given, list | tuple) else [given]
    if len(values) == len(func.params):  # The outputs may be there too.
        values = [values[position] for position in positions]
    params = [Param.of(func.params[position]) for position in positions]
    if len(values) != len(params):
        raise ArgumentError(
            f"{func.name} takes {len(params)} inputs ({', '.join(param.name for param in params)}), "
            f"but {origin} gives {len(values)}"
        )
    arguments = []
    for param, value in zip(params, values, strict=True):
        try:
            arguments.append(
                to_scalar(value, param.dtype).item() if param.is_scalar else places.host_copy(value)
            )
        except Unusable as reason:
            raise ArgumentError(f"{func.name}: {param.name}, from {origin}, {reason}") from None
    return Workload(arguments, values)
