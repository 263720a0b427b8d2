"""Weights as 4-bit or 8-bit integers, packed as the kernels read them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery import dtypes
from tilery.errors import ArgumentError
from tilery.kernel.transfer import to_device
from tilery.ops.compiling import resolve
from tilery.ops.kernels.packing import PANEL, first_bit
from tilery.ops.operands import aligned_zeros, describe, on_host, whole_number
from tilery.targets import Target, TargetLike

_DEFAULT_GROUP_SIZES = {4: 32, 8: 128}
_LARGEST_GROUP = 1 << 16
# Weights are converted a piece at a time, so that the temporaries stay in the cache.
_PIECE_ELEMENTS = 1 << 17
_LOW_HALF = 0xFFFF
# How many steps a group's least and greatest weights may lie beyond the first and last integers.
_OVERHANGS = [(-0.2, -0.2), (-0.2, 0.3), (0.3, -0.2), (0.3, 0.3)]

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """The result of `quantize`. A weight is `integer * scale + offset`, with its group's scale and offset.

    The layout is not a stored format. Rows come in panels, whose rows are neighbours in memory:
    `words[panel, group, word, row]` holds 32 bits of integers, and `scales[panel, group, row]` two bfloat16.
    """

    shape: tuple[int, int]
    bits: int
    group_size: int
    words: Any = field(repr=False)
    scales: Any = field(repr=False)

    @property
    def nbytes(self) -> int:
        return 4 * int(self.words.size + self.scales.size)

    def dequantize(self, rows: Any = None) -> NDArray[np.float32]:
        """The weights that the integers stand for, or only some `rows`, as for an embedding."""
        n, k = self.shape
        picked = np.arange(n) if rows is None else np.asarray(rows)
        if not picked.size:  # NumPy takes an empty list for floats.
            picked = picked.astype(np.int64)
        if picked.dtype.kind not in "iu" or ((picked < 0) | (picked >= n)).any():
            raise ArgumentError(f"dequantize: rows must be integers from 0 to {n - 1}, but are {rows!r}")
        panel, lane = np.divmod(picked.ravel(), PANEL)
        words, scales = np.asarray(self.words)[panel, ..., lane], np.asarray(self.scales)[panel, :, lane]
        integers = (words[..., None] >> _first_bits(self.bits) & (1 << self.bits) - 1).astype(np.float32)
        scale, offset = (
            each.view(np.float32)[..., None, None] for each in (scales & ~_LOW_HALF, scales << 16)
        )
        values = (integers * scale + offset).reshape(*picked.shape, scales.shape[1] * self.group_size)
        return np.ascontiguousarray(values[..., :k])


def quantize(
    weight: Any, bits: int = 4, group_size: int | None = None, *, target: TargetLike = "auto"
) -> QuantizedWeight:
    """Round an (outputs, inputs) matrix to integers of 4 or 8 `bits`, and pack them on `target`'s device.

    Each `group_size` neighbours of a row share a scale and an offset: by default 32, or 128 for 8 bits.
    """
    (n, k), _ = describe("quantize", "weight", weight, 2)
    if not isinstance(bits, int | np.integer) or bits not in _DEFAULT_GROUP_SIZES:
        raise ArgumentError(f"quantize: bits must be 4 or 8, but is {bits!r}")
    bits = int(bits)
    size = (
        _DEFAULT_GROUP_SIZES[bits]
        if group_size is None
        else whole_number("quantize", "group_size", group_size, 8)
    )
    if size % 8 or size > _LARGEST_GROUP:
        raise ArgumentError(
            f"quantize: group_size must be a multiple of 8 up to {_LARGEST_GROUP}, but is {size}"
        )
    if not n * k:
        raise ArgumentError(f"quantize: weight must not be empty, but has the shape {(n, k)}")
    source, chosen = on_host("quantize", "weight", weight), Target(resolve(target, weight))
    panels, groups = -(-n // PANEL), -(-k // size)
    words = aligned_zeros((panels, groups, size * bits // 32, PANEL), dtypes.int32)
    scales = aligned_zeros((panels, groups, PANEL), dtypes.int32)
    step = max(_PIECE_ELEMENTS // (PANEL * k), 1)
    for first in range(0, panels, step):
        piece = source[first * PANEL : (first + step) * PANEL].astype(np.float32)
        if piece.shape[0] % PANEL or k % size:
            piece = np.pad(piece, ((0, -len(piece) % PANEL), (0, -k % size)), "edge")
        grouped = np.ascontiguousarray(piece.reshape(-1, PANEL, groups, size).transpose(0, 2, 3, 1))
        words[first : first + step], scales[first : first + step] = _packed(grouped, bits)
    if chosen.is_gpu:
        return QuantizedWeight((n, k), bits, size, to_device(words, chosen), to_device(scales, chosen))
    return QuantizedWeight((n, k), bits, size, words, scales)


def _packed(values: Floats, bits: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The words and the scales of `values[panel, group, element, row]`."""
    levels = (1 << bits) - 1
    with np.errstate(all="ignore"):
        # Rounded outwards, so that no weight is clipped.
        offset = _as_bfloat16(low := values.min(2, keepdims=True), _LOW_HALF * (low < 0))
        scale = _as_bfloat16((values.max(2, keepdims=True) - offset) / np.float32(levels), _LOW_HALF)
        if not (np.isfinite(values).all() and np.isfinite(scale).all()):
            raise ArgumentError(
                "quantize: weight must be finite, but holds NaN, an infinity or a value near one"
            )
        if bits == 4:  # With 8 bits the error is too small to repay this.
            scale, offset = _refitted(values, scale, offset, levels)
    steps = np.rint(_in_steps(values, scale, offset)).clip(0, levels)
    integers = steps.astype(np.int32).reshape(*values.shape[:2], -1, 32 // bits, PANEL)
    words = np.bitwise_or.reduce(integers << _first_bits(bits)[:, None], axis=3)
    return words, (scale.view(np.int32) | offset.view(np.int32) >> 16 & _LOW_HALF)[:, :, 0]


def _in_steps(values: Floats, scale: Floats, offset: Floats) -> Floats:
    steps: Floats = (values - offset) / np.where(scale > 0, scale, np.float32(1))
    return steps


def _refitted(values: Floats, scale: Floats, offset: Floats, levels: int) -> tuple[Floats, Floats]:
    """The line through a few roundings of each group with the least squared error.

    It is taken only if it too moves no weight by more than half of `scale`.
    """
    size, exact = values.shape[2], _in_steps(values, scale, offset)
    mean = exact.mean(2, keepdims=True)
    centred = exact - mean
    most, slope, centre = np.zeros_like(scale), np.ones_like(scale), mean
    for below, above in _OVERHANGS:
        steps = np.rint(exact * np.float32(1 + (below + above) / levels) - np.float32(below))
        middle = steps.mean(2, keepdims=True)
        shared, squares = (np.einsum("pgej,pgej->pgj", steps, each)[:, :, None] for each in (centred, steps))
        fitted = shared / (squares - size * middle * middle)
        is_better = fitted * shared > most  # The squared error is a constant less this.
        most, slope, centre = (
            np.where(is_better, *pair)
            for pair in [(fitted * shared, most), (fitted, slope), (middle, centre)]
        )
    new_scale = _as_bfloat16(scale * slope, _LOW_HALF // 2)
    new_offset = _as_bfloat16(offset + (scale * mean - new_scale * centre), _LOW_HALF // 2)
    exact = _in_steps(values, new_scale, new_offset)
    worst = np.abs(exact - np.rint(exact).clip(0, levels)).max(2, keepdims=True) * new_scale
    is_safe = (worst <= scale / 2) & (new_scale > 0)
    return np.where(is_safe, new_scale, scale), np.where(is_safe, new_offset, offset)


def _first_bits(bits: int) -> NDArray[np.int32]:
    return np.array([first_bit(position, bits) for position in range(32 // bits)], np.int32)


def _as_bfloat16(values: Floats, carry: Any) -> Floats:
    """`carry` is added to the bits that are dropped: all of them rounds away from zero."""
    carried: NDArray[np.int32] = values.view(np.int32) + np.int32(carry)
    return (carried & ~_LOW_HALF).view(np.float32)
