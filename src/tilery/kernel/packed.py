"""Tensors of 4-bit elements travel as arrays of bytes, whichever dtype of one byte a library calls them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilery.abi import Artifact
from tilery.arrays import pytorch
from tilery.dtypes import DType

_BYTES = ("int8", "uint8", "float4_e2m1fn_x2")


class PackedTensors:
    def __init__(self, artifact: Artifact) -> None:
        declared = {at: param.dtype for at, param in enumerate(artifact.func.params) if param.dtype.bits < 8}
        self._inputs, self._outputs = (
            {slot: declared[position] for slot, position in enumerate(positions) if position in declared}
            for positions in (artifact.plan.inputs, artifact.plan.outputs)
        )

    def __bool__(self) -> bool:
        return bool(self._inputs or self._outputs)

    def arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            _stored(arg, self._inputs[at]) if at in self._inputs else arg for at, arg in enumerate(args)
        )

    def result(self, result: Any) -> Any:
        if not isinstance(result, list):
            return self._output(0, result)
        return [self._output(slot, array) for slot, array in enumerate(result)]

    def _output(self, slot: int, array: Any) -> Any:
        is_renamed = slot in self._outputs and pytorch.is_tensor(array)
        return array.view(self._outputs[slot].as_torch()) if is_renamed else array


def _stored(value: Any, dtype: DType) -> Any:
    name = str(getattr(value, "dtype", "")).removeprefix("torch.")
    if name == dtype.stored_as or name not in _BYTES:
        return value
    if pytorch.is_tensor(value):
        return value.view(dtype.stored_as.as_torch())
    return value.view(dtype.stored_as.numpy) if isinstance(value, np.ndarray) else value
