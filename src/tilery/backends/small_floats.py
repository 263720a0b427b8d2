"""Conversions between float32 and the narrower floats, in integer arithmetic and without a branch.

They are written once, and a `Syntax` spells them in C, in C's vectors or in WGSL.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilery import dtypes
from tilery.dtypes import DType

_NAN, _INFINITY = 0x7FC00000, 0x7F800000
# The bits of the mantissa, and the exponent's bias.
_FORMATS = {
    dtypes.float16: (10, 15),
    dtypes.bfloat16: (7, 127),
    dtypes.float8_e4m3fn: (3, 7),
    dtypes.float8_e5m2: (2, 15),
    dtypes.float8_e4m3fnuz: (3, 8),
    dtypes.float8_e5m2fnuz: (2, 16),
}


class Syntax(NamedTuple):
    """Formats. A word is a uint32."""

    define: str  # (name, word)
    choose: str  # (condition, word if true, word if false)
    as_word: str  # (float)
    as_float: str  # (word)

    def widening(self, dtype: DType, word: str) -> list[str]:
        """Statements that return the float whose code is in `word`."""
        steps = self._decode(dtype)
        return [*self._defined({"code": word, **steps}), f"return {self.as_float.format([*steps][-1])};"]

    def narrowing(self, dtype: DType, real: str, result: str = "{}") -> list[str]:
        """Statements that round to nearest even. Eight bits saturate, and sixteen overflow to infinity."""
        steps = {"bits": self.as_word.format(real), "size": "bits & 0x7fffffffu", **self._encode(dtype)}
        return [*self._defined(steps), f"return {result.format([*steps][-1])};"]

    def _defined(self, steps: dict[str, str]) -> list[str]:
        return [self.define.format(*step) for step in steps.items()]

    def _pick(self, condition: str, if_true: str | int, if_false: str) -> str:
        return self.choose.format(condition, _hex(if_true) if isinstance(if_true, int) else if_true, if_false)

    def _decode(self, dtype: DType) -> dict[str, str]:
        if dtype == dtypes.bfloat16:
            return {"bits": "code << 16u"}
        if dtype == dtypes.float8_e8m0fnu:
            return {
                "power": self._pick("code == 0u", 1 << 22, "code << 23u"),
                "bits": self._pick("code == 0xffu", _NAN, "power"),
            }
        (mantissa, bias), sign = _FORMATS[dtype], 1 << dtype.bits - 1
        if dtype.has_infinity:
            whole = self._pick(
                f"size >= {_hex(sign - (1 << mantissa))}", f"normal | {_hex(_INFINITY)}", "finite"
            )
        else:
            whole = self._pick("code == 0x80u" if _has_one_zero(dtype) else "size == 0x7fu", _NAN, "finite")
        raised = self.as_float.format("normal + 0x800000u")
        return {
            "size": f"code & {_hex(sign - 1)}",
            "normal": f"(size << {23 - mantissa}u) + {_hex(127 - bias << 23)}",
            "subnormal": self.as_word.format(f"{raised} - 0x1p{1 - bias}f"),
            "finite": self._pick(f"size < {_hex(1 << mantissa)}", "subnormal", "normal"),
            "whole": whole,
            "bits": f"whole | ((code & {_hex(sign)}) << {32 - dtype.bits}u)",
        }

    def _encode(self, dtype: DType) -> dict[str, str]:
        is_nan = f"size > {_hex(_INFINITY)}"
        if dtype == dtypes.float8_e8m0fnu:
            return {
                "power": self._pick("size >= 0x7f000000u", 0xFE, "(size + 0x400000u) >> 23u"),
                # Subtracting wraps what is too small around to beyond the negative numbers.
                "finite": self._pick("bits - 0x600000u >= 0x7fa00000u", 0, "power"),
                "code": self._pick(is_nan, 0xFF, "finite"),
            }
        (mantissa, bias), sign = _FORMATS[dtype], 1 << dtype.bits - 1
        dropped = 23 - mantissa
        rounded = f"(size + {_hex((1 << dropped - 1) - 1)} + ((size >> {dropped}u) & 1u)) >> {dropped}u"
        if bias == 127:
            steps = {"finite": rounded}
        else:
            # Adding a large value leaves a subnormal result, rounded, in the lowest bits.
            shifted = self.as_word.format(f"{self.as_float.format('size')} + 0x1p{1 - bias + dropped}f")
            largest = int(np.asarray(dtype.max_value, dtype.numpy).view(f"u{dtype.bytes}")) + (dtype.bits > 8)
            steps = {
                "normal": f"({rounded}) - {_hex(127 - bias << mantissa)}",
                "subnormal": f"{shifted} - {_hex(128 - bias + dropped << 23)}",
                "nearest": self._pick(f"size < {_hex(128 - bias << 23)}", "subnormal", "normal"),
                "finite": self._pick(f"nearest > {_hex(largest)}", largest, "nearest"),
            }
        signed = f"finite | ((bits >> {32 - dtype.bits}u) & {_hex(sign)})"
        if _has_one_zero(dtype):
            return steps | {
                "number": self._pick("finite == 0u", 0, signed),
                "code": self._pick(is_nan, sign, "number"),
            }
        return steps | {"code": self._pick(is_nan, sign - 1, signed)}


def _has_one_zero(dtype: DType) -> bool:
    """Then the code of a negative zero is the only NaN."""
    return dtype.endswith("uz")


def _hex(number: int) -> str:
    return f"{number:#x}u"
