"""Comparing what a target wrote with what the interpreter wrote."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tilery.dtypes import DType
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Call, Cast, Copy, Gemm, PrimFunc, Reduce, Scan
from tilery.ir.traversal import walk

# Room for sums in another order, and for a narrow value that lands on the other side of a rounding.
_TOLERANCES = {
    "float64": 1e-11,
    "float32": 1e-4,
    "float16": 2e-3,
    "bfloat16": 2**-6,
    "float8_e4m3fn": 2**-3,
    "float8_e4m3fnuz": 2**-3,
    "float8_e5m2": 2**-2,
    "float8_e5m2fnuz": 2**-2,
    "float8_e8m0fnu": 2**-1,
}


@dataclass(frozen=True, slots=True)
class Comparison:
    name: str
    tolerance: float
    max_error: float | None  # None if it is not finite
    mismatches: int
    first_mismatch: str | None

    def __str__(self) -> str:
        if self.mismatches:
            return (
                f"FAILED: {self.name} differs from the interpreter in {self.mismatches} places, "
                f"first {self.first_mismatch}"
            )
        detail = f"largest error {self.max_error:.2g}" if self.max_error else "exactly"
        return f"passed: {self.name} matches the interpreter ({detail})"


def tolerance_for(func: PrimFunc, dtype: DType) -> float:
    """Integers must be equal. For floats, the coarsest type that the program rounds to decides."""
    if not dtype.is_float:
        return 0.0
    return max(_TOLERANCES.get(rounded, 0.0) for rounded in (dtype, *_computed_dtypes(func)))


def _computed_dtypes(func: PrimFunc) -> Iterator[DType]:
    for node in walk(func.body):
        match node:
            case Call() | Cast():
                yield node.dtype
            case Gemm(c=result) | Reduce(dst=result) | Scan(dst=result):
                yield result.buffer.dtype
            case Copy(src, dst, atomic) if atomic or src.buffer.dtype != dst.buffer.dtype:
                yield dst.buffer.dtype


def compare(name: str, actual: Array, expected: Array, tolerance: float) -> Comparison:
    """An element may be off by `tolerance` times its own size plus the tensor's typical size."""
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(ours) & np.isnan(theirs))
        errors = np.where(same, 0, np.abs(ours - theirs))
        # The median, so that a few huge entries (masks, say) do not excuse errors in the others.
        sizes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
        typical = np.median(sizes) if sizes.size else 0.0
        spacing = 1.5 * float(ml_dtypes.finfo(actual.dtype).smallest_subnormal) if tolerance else 0.0
        wrong = ~same & ~(errors < tolerance * (np.abs(theirs) + typical) + spacing)
    first = None
    if wrong.any():
        place = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
        first = f"at {list(place)}: {actual[place]} instead of {expected[place]}"
    largest = float(errors.max(initial=0))
    return Comparison(name, tolerance, largest if math.isfinite(largest) else None, int(wrong.sum()), first)
