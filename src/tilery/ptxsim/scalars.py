"""PTX's scalar types, and exact rounding. A float is held as its bits, and computed on as a float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Type(NamedTuple):
    name: str
    bits: int
    dtype: np.dtype[Any]
    precision: int = 0
    """The bits of a float's significand, the hidden one included."""
    max_exponent: int = 0

    @property
    def unsigned(self) -> np.dtype[Any]:
        return self.dtype if self.bits == 1 else np.dtype(f"u{self.bits // 8}")

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def largest(self) -> float:
        return (2 - 2.0 ** (1 - self.precision)) * 2.0**self.max_exponent

    @property
    def element(self) -> Type:
        return TYPES[self.name.removesuffix("x2")]


INTEGERS = [f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64)]
TYPES = {
    name: Type(name, int(name[1:]), np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}"))
    for name in INTEGERS
} | {
    name: Type(name, bits, np.dtype(f"u{bits // 8}"), precision, max_exponent)
    for name, bits, precision, max_exponent in [
        ("e4m3", 8, 4, 7),
        ("e4m3x2", 16, 4, 7),
        ("e5m2", 8, 3, 15),
        ("e5m2x2", 16, 3, 15),
        ("f16", 16, 11, 15),
        ("f16x2", 32, 11, 15),
        ("bf16", 16, 8, 127),
        ("bf16x2", 32, 8, 127),
        ("tf32", 32, 11, 127),
        ("f32", 32, 24, 127),
        ("f64", 64, 53, 1023),
    ]
}
PRED = TYPES["pred"] = Type("pred", 1, np.dtype(bool))
U32, S32, U64, F32, F64 = (TYPES[name] for name in ("u32", "s32", "u64", "f32", "f64"))

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


def _e4m3_value(bits: int) -> float:
    """It has no infinity, and only its last code is NaN."""
    exponent, fraction = bits >> 3 & 15, bits & 7
    size = np.nan if bits & 0x7F == 0x7F else (fraction + 8 * bool(exponent)) * 2.0 ** (max(exponent, 1) - 10)
    return -size if bits >> 7 else size


with np.errstate(invalid="ignore"):
    _BYTE_VALUES = {
        "e4m3": np.array([_e4m3_value(bits) for bits in range(256)]),
        "e5m2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float64),
    }


def widen(bits: Array, type: Type) -> Array:
    """The float64 values of a float type's bits."""
    if type.bits == 8:
        return np.asarray(_BYTE_VALUES[type.name][bits])
    if type.name == "bf16":
        bits = bits.astype(np.uint32) << 16
    elif type.name == "tf32":
        bits = bits & np.uint32(0xFFFFE000)
    return bits.view(f"f{bits.itemsize}").astype(np.float64)


def narrow(x: Array, type: Type, rounding: str = "rn") -> Array:
    """The bits of float64 values, rounded once to a float type."""
    if type is F64:
        return x.view(np.uint64)
    if rounding != "rn" or type.name in ("bf16", "tf32", *_BYTE_VALUES):
        quantum = np.maximum(np.frexp(x)[1], 2 - type.max_exponent) - type.precision
        rounded = np.ldexp(ROUNDINGS[rounding](np.ldexp(x, -quantum)), quantum)
        if type.bits == 8:
            # PTX has only conversions that saturate.
            finite = _BYTE_VALUES[type.name][:128][np.isfinite(_BYTE_VALUES[type.name][:128])]
            codes = finite[:-1].searchsorted(np.abs(rounded)) | np.signbit(x) << 7
            return np.where(np.isnan(x), 0x7F, codes).astype(np.uint8)
        largest = type.largest
        low = -largest if rounding in ("rz", "rp") else -np.inf
        high = largest if rounding in ("rz", "rm") else np.inf
        x = np.where(np.isinf(x), x, np.clip(rounded, low, high))
    if type.name == "bf16":
        bits = (x.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    else:
        bits = x.astype(f"f{type.bits // 8}").view(type.dtype)
    bits[np.isnan(x)] = (1 << type.bits - 1) - 1
    return bits


def flush_subnormals(x: Array, type: Type) -> Array:
    return np.where(np.abs(x) < 2.0 ** (1 - type.max_exponent), np.copysign(0.0, x), x)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def sticky_sum(a: Array, b: Array) -> Array:
    """`a + b` rounded to odd, after which a rounding to fewer bits acts as if on the exact sum."""
    total, error = _two_sum(a, b)
    if not np.count_nonzero(error):
        return total
    moves = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def directed_sum(a: Array, b: Array, rounding: str) -> Array:
    """`a + b` in float64, rounded down, up or towards zero."""
    total, error = _two_sum(a, b)
    error = np.where(np.isinf(total) & np.isfinite(a) & np.isfinite(b), -total, error)
    way = -np.sign(total) if rounding == "rz" else np.full_like(total, -1 if rounding == "rm" else 1)
    nearest = (
        -(-a - b) if rounding == "rm" else total
    )  # Rounding down, an exact zero from two signs is negative.
    return np.where(error * way > 0, np.nextafter(total, way * np.inf), nearest)


def _split(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """In float64, by Boldo and Melquiond's method. It rounds twice at the very ends of the range."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    high, low = _two_sum(c, product)
    result = high + sticky_sum(low, error)
    return np.where(np.isfinite(result) & (error != 0), result, product + c)
