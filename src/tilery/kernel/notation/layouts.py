"""How a tensor's arrays map to the arguments and results of the generated function."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilery.abi.signature import Operand
from tilery.arrays.sparse import Tensor, trusted
from tilery.arrays.sparse.levels import Array
from tilery.formats import Format
from tilery.kernel.notation.operands import operand_dtype


class Layout:
    def __init__(self, operand: Operand) -> None:
        self.format = format = Format.parse(operand.format, operand.rank)
        self.dtype = operand_dtype(operand.dtype)
        self.rank = operand.rank
        self.is_dense = format.is_dense
        self.is_plain = operand.format == "dense"
        self.part = np.dtype(self.dtype.char.lower()) if self.dtype.kind == "c" else None
        self.index_arrays = [
            (kind, level)
            for level in range(format.rank)
            for kind, is_there in (("pos", format.has_pos(level)), ("crd", format.has_crd(level)))
            if is_there
        ]

    def of_array(self, array: Array) -> Array:
        return array if self.part is None else array[..., None].view(self.part)

    def by_level(self, values: Array, shape: tuple[int, ...]) -> Array:
        """The values of a dense tensor, with an axis for each level."""
        return values.reshape([shape[mode] for mode in self.format.order])

    def arrays(self, bound: Tensor | Array) -> list[Array]:
        if not isinstance(bound, Tensor):
            return [self.of_array(bound)]
        values = self.by_level(bound.values, bound.shape) if self.is_dense else bound.values
        return [*(getattr(bound, kind)[level] for kind, level in self.index_arrays), self.of_array(values)]

    def to_tensor(self, shape: tuple[int, ...], arrays: Sequence[Array]) -> Tensor:
        pos: list[Array | None] = [None] * self.rank
        crd = pos.copy()
        for (kind, level), array in zip(self.index_arrays, arrays, strict=False):
            (pos if kind == "pos" else crd)[level] = array
        values = arrays[-1] if self.part is None else arrays[-1].reshape(-1).view(self.dtype)
        return trusted(shape, self.format, tuple(pos), tuple(crd), values)

    def new_dense(self, shape: tuple[int, ...]) -> Tensor:
        nothing = (None,) * self.rank
        return trusted(shape, self.format, nothing, nothing, np.empty(shape, self.dtype).reshape(-1))
