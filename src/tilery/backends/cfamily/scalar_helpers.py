"""Templates, in plain C, for the scalar operations that C has no operator for or leaves undefined."""

from __future__ import annotations

from tilery import dtypes
from tilery.dtypes import DType, is_narrow_float
from tilery.ir.intrinsics import INTRINSICS, Result

_ANY = {
    "max": "a > b || b != b ? a : b",
    "min": "a < b || b != b ? a : b",
    "max_nan": "a > b || a != a ? a : b",
    "min_nan": "a < b || a != a ? a : b",
    "max_ordered": "a > b ? a : b",
    "min_ordered": "a < b ? a : b",
}
_FLOAT = {
    "isnan": "a != a",
    "rsqrt": "1 / @sqrt(a)",
    "exp10": "@pow(($T)10, a)",
}
_INTEGER = {
    **dict.fromkeys(("max", "max_nan"), "a > b ? a : b"),
    **dict.fromkeys(("min", "min_nan"), "a < b ? a : b"),
    "shl": "($U)b < 8 * sizeof a ? ($U)a << b : 0",
}
# Dividing the most negative value by -1 would trap, as dividing by 0 would.
_SIGNED = {
    "abs": "a < 0 ? ($T)(0 - ($U)a) : a",
    "shr": "($U)b < 8 * sizeof a ? a >> b : a < 0 ? -1 : 0",
    "truncdiv": "b == 0 ? 0 : b == -1 ? ($T)(0 - ($U)a) : a / b",
    "truncmod": "b == 0 || b == -1 ? 0 : a % b",
    "floordiv": "@truncdiv(a, b) - (@truncmod(a, b) != 0 && (a < 0) != (b < 0))",
    "floormod": "@truncmod(a, b) + (@truncmod(a, b) != 0 && (a < 0) != (b < 0) ? b : 0)",
}
_UNSIGNED = {
    "abs": "a",
    "mul_high": "($<uint64>)a * b >> 32",
    "shr": "b < 8 * sizeof a ? a >> b : 0",
    **dict.fromkeys(("truncdiv", "floordiv"), "b ? a / b : 0"),
    **dict.fromkeys(("truncmod", "floormod"), "b ? a % b : 0"),
}
_BY_KIND = {
    "bool": _ANY,
    "float": _ANY | _FLOAT,
    "int": _ANY | _INTEGER | _SIGNED,
    "uint": _ANY | _INTEGER | _UNSIGNED,
}

_ROUND_TO_ODD = """
    /* To float, in a way that a second rounding cannot tell from the exact value. */
    static inline float @self(double a) {
        const float nearest = a;
        const $<uint32> toward_zero = @as_uint32<float32>(nearest) - (@abs((double)nearest) > @abs(a));
        return @as_float32<uint32>(toward_zero | (nearest != a));
    }"""
COMBINERS = {"add": "+", "bit_and": "&", "bit_or": "|", "bit_xor": "^"}


def signature(op: str, dtype: DType) -> tuple[DType, str]:
    """The result of an elementwise helper, and the letters that name its parameters."""
    if op.startswith(("to_", "as_")):
        return DType(op[3:]).with_lanes(dtype.lanes), "a"
    if op == "round_to_odd":
        return dtypes.float32.with_lanes(dtype.lanes), "a"
    row = INTRINSICS[op]
    return dtypes.bool_.with_lanes(dtype.lanes) if row.result is Result.BOOL else dtype, "ab"[: row.arity]


def function(op: str, dtype: DType, *lines: str) -> str:
    """An elementwise helper with these lines as its body."""
    result, letters = signature(op, dtype)
    header = f"static inline $<{result}> @self({', '.join(f'$T {letter}' for letter in letters)}) {{"
    if len(lines) == 1:
        return f"{header} {lines[0]} }}"
    return "\n    ".join((header, *lines)) + "\n}"


def portable_template(op: str, dtype: DType) -> str | None:
    """`to_int8` and its like take a float."""
    if op == "round_to_odd":
        return _ROUND_TO_ODD
    if op == "sigmoid":
        return function(
            op, dtype, "const $T small = @exp(-@abs(a));", "return (a < 0 ? small : 1) / (1 + small);"
        )
    if op.startswith("to_") and DType(op[3:]).is_integer:
        return function(op, dtype, f"return {_saturated(DType(op[3:]))};")
    value = _BY_KIND[dtype.kind].get(op)
    return value and function(op, dtype, f"return {value};")


def _saturated(result: DType) -> str:
    bits = int(result.max_value).bit_length()
    highest = f"{result.max_value:#x}"
    lowest, too_small = (f"-{highest} - 1", f"-0x1p{bits}f") if result.kind == "int" else ("0", "0")
    return f"a != a ? 0 : a >= 0x1p{bits}f ? {highest} : a <= {too_small} ? {lowest} : ($<{result}>)a"


def combined(op: str, dtype: DType, a: str, b: str) -> str:
    """The value that an atomic `op` leaves, from the texts of two values of the helper's type."""
    if op == "exchange":
        return b
    if is_narrow_float(dtype):
        wide = combined(op, dtypes.float32, f"@to_float32({a})", f"@to_float32({b})")
        return f"@to_{dtype}<float32>({wide})"
    if op == "add" and dtype.kind == "int":
        return f"($T)(($U){a} + ($U){b})"
    text = f"{a} {COMBINERS[op]} {b}" if op in COMBINERS else f"@{op}<{dtype}>({a}, {b})"
    return f"({text}) != 0" if dtype.kind == "bool" else text
