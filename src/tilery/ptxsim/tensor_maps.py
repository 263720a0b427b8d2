"""Tensor maps, under the rules of `cuTensorMapEncodeTiled`. Their 128 bytes are laid out our own way."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.errors import ArgumentError
from tilery.ptxsim.scalars import Array

MAX_RANK, MAX_BOX, MAX_ELEMENT_STRIDE, ALIGNMENT = 5, 256, 8, 16
SWIZZLES = (0, 32, 64, 128)
ELEMENT_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16")
"""By their numbers in `tensormap.replace`."""

# The fields have the names that `tensormap.replace` gives them, and their axes go from the innermost.
_FIELDS = [
    ("global_address", "<i8"),
    ("global_stride", "<i8", MAX_RANK - 1),
    ("global_dim", "<u4", MAX_RANK),
    ("box_dim", "<u4", MAX_RANK),
    ("element_stride", "<u4", MAX_RANK),
    *((name, "<u4") for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")),
    ("unused", "<u8"),
]
LAYOUT = np.dtype(_FIELDS)
"""`rank` is one less than the number of axes."""

_NAMES = {
    "int32": "s32",
    "int64": "s64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
}


def swizzle_addresses(addresses: Array, width_bytes: int, first_row: int = 0) -> Array:
    """Permute the 16-byte chunks of each `width_bytes` by the number of their row of 128 bytes."""
    if not width_bytes:
        return addresses
    return np.asarray(addresses ^ ((addresses >> 7) - first_row & width_bytes // 16 - 1) << 4)


def _sizes(given: Any, name: str, rank: int, limit: int) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given))
    except TypeError:
        sizes = ()
    if len(sizes) != rank or not all(1 <= size <= limit for size in sizes):
        raise ArgumentError(f"a tensor map's {name} must be {rank} integers from 1 to {limit}, not {given!r}")
    return sizes


class TensorMap:
    """An argument that describes `array` to tensor copies, which move one `box` of it at a time.

    `box` and `element_strides` follow the array's axes, so the coordinates in PTX are in the reverse order.
    `swizzle` is 0, 32, 64 or 128 bytes, or the driver's number for it, 0 to 3. Elements beyond the array are
    read as `fill`, "zero" or "nan", and are not written.
    """

    def __init__(
        self,
        array: Array,
        box: Sequence[int],
        swizzle: int | None = 0,
        *,
        element_strides: Sequence[int] | None = None,
        fill: str = "zero",
    ) -> None:
        if not isinstance(array, np.ndarray) or not 1 <= array.ndim <= MAX_RANK or not array.size:
            raise ArgumentError(f"a tensor map needs a NumPy array of 1 to {MAX_RANK} axes that is not empty")
        self.array, self.fill = array, fill
        self.box = _sizes(box, "box", array.ndim, MAX_BOX)
        steps = [1] * array.ndim if element_strides is None else element_strides
        self.element_strides = _sizes(steps, "element_strides", array.ndim, MAX_ELEMENT_STRIDE)
        if swizzle not in (None, 1, 2, 3, *SWIZZLES):
            raise ArgumentError(f"a tensor map's swizzle is 0, 32, 64 or 128 bytes, not {swizzle!r}")
        self.swizzle = SWIZZLES[swizzle] if swizzle in (1, 2, 3) else swizzle or 0
        self._type = _NAMES.get(array.dtype.name, f"u{8 * array.itemsize}")
        if problem := self._problem():
            raise ArgumentError(f"a tensor map's {problem}")

    def _problem(self) -> str | None:
        array, row_bytes = self.array, self.box[-1] * self.array.itemsize
        if self._type not in ELEMENT_TYPES:
            return f"elements cannot be {array.dtype}"
        if self.fill not in ("zero", "nan") or (self.fill == "nan" and "f" not in self._type):
            return f'fill is "zero", or "nan" for floats of 16 bits or more, not {self.fill!r}'
        if array.shape[-1] > 1 and array.strides[-1] != array.itemsize:
            return "last axis must be contiguous"
        if any(stride % ALIGNMENT or not 0 <= stride < 1 << 40 for stride in array.strides[:-1]):
            return f"strides must be multiples of {ALIGNMENT} bytes, and are {array.strides[:-1]}"
        if row_bytes % ALIGNMENT:
            return f"box must have rows of a multiple of {ALIGNMENT} bytes, not {row_bytes}"
        if 0 < self.swizzle < row_bytes:
            return f"box has rows of {row_bytes} bytes, more than its swizzle of {self.swizzle}"
        return None

    def encode(self, address: int) -> np.void:
        """Its bytes, for an array at `address`."""
        if address % ALIGNMENT:
            raise ArgumentError(f"a tensor map's array must start at a multiple of {ALIGNMENT} bytes")
        record, rank = np.zeros((), LAYOUT), self.array.ndim
        record["global_address"], record["rank"] = address, rank - 1
        record["global_stride"][: rank - 1] = self.array.strides[-2::-1]
        record["global_dim"][:rank], record["box_dim"][:rank] = self.array.shape[::-1], self.box[::-1]
        record["element_stride"][:rank] = self.element_strides[::-1]
        record["elemtype"], record["swizzle_mode"] = (
            ELEMENT_TYPES.index(self._type),
            SWIZZLES.index(self.swizzle),
        )
        record["fill_mode"] = self.fill == "nan"
        return np.void(record.tobytes())
