"""WGSL functions for the operations that it lacks, or defines otherwise than the IR does."""

from __future__ import annotations

from tilery import dtypes
from tilery.backends.cfamily.helpers import Helpers
from tilery.backends.small_floats import Syntax
from tilery.backends.wgsl.arithmetic import register_of
from tilery.backends.wgsl.math_helpers import MATH
from tilery.dtypes import DType
from tilery.ir.intrinsics import INTRINSICS, Result

ZERO = "tl_zero"  # a variable that holds 0, which no compiler can know

_TYPE_NAMES = {dtypes.bool_: "bool", dtypes.int32: "i32", dtypes.uint32: "u32", dtypes.float32: "f32"}

_WGSL = Syntax("let {} = {};", "select({2}, {1}, ({0}))", "bitcast<u32>({})", "bitcast<f32>({})")

# By the dtype of the operands, which are called a and b. An entry is an expression or a function's body.
_INTEGER = {
    "truncdiv": "select(a / b, $T(), b == $T())",
    # Vulkan leaves the remainder of a negative number undefined.
    "truncmod": "select(a - a / b * b, $T(), b == $T())",
    "shl": "select(a << u32(b), $T(), u32(b) > 31u)",
    "round_to_odd": """
        // To f32, in a way that a second rounding cannot tell from the exact value.
        let sticky = select($T(), $T(256), (a & $T(255)) != $T());
        return f32(select(a, (a & ~$T(255)) | sticky, u32(abs(a)) >= 0x1000000u));""",
}
_TABLES: dict[DType, dict[str, str]] = {
    dtypes.int32: {
        **_INTEGER,
        "floordiv": "@truncdiv(a, b) - i32(@truncmod(a, b) != 0 && (a ^ b) < 0)",
        "floormod": "@truncmod(a, b) + select(0, b, @truncmod(a, b) != 0 && (a ^ b) < 0)",
        "shr": "a >> min(u32(b), 31u)",
        "to_int8": "(a << 24u) >> 24u",
        "to_int16": "(a << 16u) >> 16u",
    },
    dtypes.uint32: {
        **_INTEGER,
        "shr": "select(a >> b, 0u, b > 31u)",
        "mul_high": """
            let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
            let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
            return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);""",
        "to_uint8": "a & 0xffu",
        "to_uint16": "a & 0xffffu",
        "opaque": f"a ^ {ZERO}",
    },
    dtypes.float16: {"to_float32": "unpack2x16float(a).x", "opaque": f"a ^ {ZERO}"},
    dtypes.bfloat16: {"to_float32": "bitcast<f32>(a << 16u)", "opaque": f"a ^ {ZERO}"},
    **{
        dtype: {"to_float32": "\n".join(_WGSL.widening(dtype, "a")), "opaque": f"a ^ {ZERO}"}
        for dtype in dtypes.FLOAT8
    },
    dtypes.float32: {
        **{f"to_{dtype}": "\n".join(_WGSL.narrowing(dtype, "a")) for dtype in dtypes.FLOAT8},
        "opaque": f"bitcast<f32>(bitcast<u32>(a) ^ {ZERO})",
        "isnan": "(bitcast<u32>(a) & 0x7fffffffu) > 0x7f800000u",
        "isinf": "(bitcast<u32>(a) & 0x7fffffffu) == 0x7f800000u",
        "isfinite": "(bitcast<u32>(a) & 0x7f800000u) != 0x7f800000u",
        "copysign": "bitcast<f32>((bitcast<u32>(a) & 0x7fffffffu) | (bitcast<u32>(b) & 0x80000000u))",
        "max": "select(b, a, (a > b) | @isnan(b))",
        "min": "select(b, a, (a < b) | @isnan(b))",
        "max_nan": "select(b, a, (a > b) | @isnan(a))",
        "min_nan": "select(b, a, (a < b) | @isnan(a))",
        "max_ordered": "select(b, a, (a > b))",
        "min_ordered": "select(b, a, (a < b))",
        "to_int32": "select(select(i32(a), 2147483647, a >= 2147483648.0f), 0, @isnan(a))",
        "to_uint32": "select(select(u32(a), 0xffffffffu, a >= 4294967296.0f), 0u, @isnan(a))",
        "to_bfloat16": """
            let bits = bitcast<u32>(a);
            let nearest = (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
            return select(nearest, (bits >> 16u) | 0x40u, @isnan(a));""",
        "to_float16": """
            // pack2x16float may round either way.
            let bits = bitcast<u32>(a) & 0x7fffffffu;
            let normal = min((bits - 0x37fff001u + ((bits >> 13u) & 1u)) >> 13u, 0x7c00u);
            let subnormal = u32(round(abs(a) * 16777216.0f));
            let size = select(select(normal, subnormal, bits < 0x38800000u), 0x7e00u, @isnan(a));
            return size | ((bitcast<u32>(a) >> 16u) & 0x8000u);""",
    },
}


def has_helper(op: str, dtype: DType) -> bool:
    return op in _TABLES.get(dtype, ()) or (dtype == dtypes.float32 and op in MATH)


class WgslHelpers(Helpers):
    def type_name(self, dtype: DType) -> str:
        return _TYPE_NAMES[register_of(dtype)]

    def template(self, op: str, dtype: DType) -> str:
        text = _TABLES[dtype].get(op) or MATH[op]
        if "fn @self" in text:
            return text
        if op.startswith("to_") or op == "round_to_odd":
            letters, result = "a", DType("float32" if op == "round_to_odd" else op.removeprefix("to_"))
        else:
            row = INTRINSICS[op]
            letters, result = "ab"[: row.arity], dtypes.bool_ if row.result is Result.BOOL else dtype
        header = f"fn @self({', '.join(f'{letter}: $T' for letter in letters)}) -> $<{result}> {{"
        if "\n" not in text:
            return f"{header} return {text}; }}"
        return "\n    ".join([header, *(line.strip() for line in text.strip().splitlines())]) + "\n}"
