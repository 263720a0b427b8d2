"""A 4-bit value is computed in a wider dtype that holds it exactly. Its code is a uint8 below 16."""

from __future__ import annotations

from tilery import dtypes
from tilery.dtypes import DType, float16, float32, int8, int16, uint8, uint16
from tilery.ir import Expr, build
from tilery.ir.build import call, cast

# With its exponent in the lowest bits of a float16's, an e2m1 is this much too small.
_SCALE = 2.0**14


def is_nibble(dtype: DType) -> bool:
    return dtype.bits == 4


def computed_in(dtype: DType) -> DType:
    return dtype if not is_nibble(dtype) else float32 if dtype.is_float else dtype.stored_as


def unpacked(dtype: DType) -> DType:
    """For a tile with one element to a cell. Tensor cores take each of these."""
    return float16 if dtype.is_float else dtype.stored_as


def decode(code: Expr, dtype: DType) -> Expr:
    """The upper half of the byte is ignored."""
    if dtype.kind == "uint":
        return call("bit_and", code, 15)
    if dtype.kind == "int":
        return call("shr", cast(call("shl", code, 4), int8), 4)
    spread = call("shr", cast(call("shl", cast(code, uint16), 12), int16), 3)
    half = build.reinterpret(call("bit_and", cast(spread, uint16), 0x8E00), float16)
    return call("mul", cast(half, float32), _SCALE)


def encode(value: Expr, dtype: DType) -> Expr:
    if dtype.is_integer:
        return call("bit_and", cast(value, uint8), 15)
    bits = call("shr", build.reinterpret(cast(call("mul", value, 1 / _SCALE), float16), uint16), 9)
    # One product brings the sign, in bit 6, next to the other three.
    return cast(call("shr", call("mul", bits, 0x1200), 12), uint8)


def narrow(value: Expr, dtype: DType) -> Expr:
    """Convert, as `evaluate.convert` does."""
    if dtype.is_float:
        return cast(_round(value if value.dtype == dtypes.float64 else cast(value, float32)), float32)
    if value.dtype.is_float:
        return call("max", call("min", cast(value, dtype.stored_as), dtype.max_value), dtype.min_value)
    return decode(cast(value, uint8), dtype)


def _round(value: Expr) -> Expr:
    size = call("abs", value)
    below_2, below_4, above = (build.const(step, value.dtype) for step in (0.5, 1.0, 2.0))
    step = build.select(call("lt", size, 2.0), below_2, build.select(call("lt", size, 4.0), below_4, above))
    rounded = call("mul", call("round", call("div", value, step)), step)
    return call("max", call("min", rounded, 6.0), -6.0)
