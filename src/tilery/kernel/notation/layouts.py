"""How a tensor's arrays map to the arguments and results of the generated function."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.abi.signature import Operand
from tilery.arrays.sparse import Tensor, trusted
from tilery.arrays.sparse.levels import Array
from tilery.formats import Format


class Layout:
    def __init__(self, operand: Operand) -> None:
        self.format = format = Format.parse(operand.format, operand.rank)
        self.dtype = np.dtype(operand.dtype)
        self.rank = operand.rank
        self.is_dense = format.is_dense
        self.is_plain = operand.format == "dense"
        self.part = np.dtype(self.dtype.char.lower()) if self.dtype.kind == "c" else None
        # Places in `pos + crd`.
        self._places = [
            level + side * format.rank
            for level in range(format.rank)
            for side, is_there in enumerate((format.has_pos(level), format.has_crd(level)))
            if is_there
        ]
        self._pick: Any = operator.itemgetter(*self._places) if self._places else None

    def of_array(self, array: Array) -> Array:
        return array if self.part is None else array[..., None].view(self.part)

    def of_tensor(self, tensor: Tensor) -> tuple[Array, ...]:
        shape, format, pos, crd, values = tensor.levels
        if self._pick is None:
            return (self.of_array(values.reshape([shape[mode] for mode in format.order])),)
        return (*self._pick(pos + crd), values if self.part is None else self.of_array(values))

    def to_tensor(self, shape: tuple[int, ...], arrays: Sequence[Array]) -> Tensor:
        indices: list[Array | None] = [None] * (2 * self.rank)
        for place, array in zip(self._places, arrays, strict=False):
            indices[place] = array
        values = arrays[-1] if self.part is None else arrays[-1].reshape(-1).view(self.dtype)
        return trusted(shape, self.format, tuple(indices[: self.rank]), tuple(indices[self.rank :]), values)

    def new_dense(self, shape: tuple[int, ...]) -> Tensor:
        nothing = (None,) * self.rank
        return trusted(shape, self.format, nothing, nothing, np.empty(shape, self.dtype).reshape(-1))
