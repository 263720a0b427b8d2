"""Templates for the scalar operations that C has no operator for, or leaves undefined."""

from __future__ import annotations

from tilery import dtypes
from tilery.dtypes import DType
from tilery.ir.intrinsics import INTRINSICS, Result

_LIBM_NAMES = {"abs": "fabs", "round": "rint"}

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
    "isinf": "@abs(a) == __builtin_inff()",
    "isfinite": "@abs(a) < __builtin_inff()",
    "rsqrt": "1 / @sqrt(a)",
    "exp10": "@pow(10, a)",
    "sigmoid": "(a < 0 ? @exp(a) : 1) / (1 + @exp(-@abs(a)))",
}
_INTEGER = {
    "max": "a > b ? a : b",
    "min": "a < b ? a : b",
    "abs": "a < 0 ? -a : a",
    "shl": "($U)b < 8 * sizeof a ? ($U)a << b : 0",
    "shr": "($U)b < 8 * sizeof a ? a >> b : a < 0 ? -1 : 0",
    "popcount": "__builtin_popcountll(($U)a)",
    "clz": "a ? __builtin_clzll(($U)a) - (64 - 8 * sizeof a) : 8 * sizeof a",
}
# Dividing the most negative value by -1 would trap, as dividing by 0 would.
_SIGNED = {
    "truncdiv": "b == 0 ? 0 : b == -1 ? -a : a / b",
    "truncmod": "b == 0 || b == -1 ? 0 : a % b",
    "floordiv": "@truncdiv(a, b) - (@truncmod(a, b) != 0 && (a < 0) != (b < 0))",
    "floormod": "@truncmod(a, b) + (@truncmod(a, b) != 0 && (a < 0) != (b < 0) ? b : 0)",
}
_UNSIGNED = {
    **dict.fromkeys(("truncdiv", "floordiv"), "b ? a / b : 0"),
    **dict.fromkeys(("truncmod", "floormod"), "b ? a % b : 0"),
}
_BY_KIND = {
    "bool": _ANY,
    "float": _ANY | _FLOAT,
    "int": _ANY | _INTEGER | _SIGNED,
    "uint": _ANY | _INTEGER | _UNSIGNED,
}

_WHOLE = {
    "round_to_odd": """
        /* To float, in a way that a second rounding cannot tell from the exact value. */
        static inline float @self(double a) {
            const float nearest = a;
            const uint32_t toward_zero = @as_uint32<float32>(nearest) - (@abs(nearest) > @abs(a));
            return @as_float32<uint32>(toward_zero | (nearest != a));
        }""",
    "check_index": """
        static inline $T @self($T index, $T size, const tl_block *block, const char *file, int line,
                const char *message) {
            if (__builtin_expect(index < 0 || index >= size, 0)) {
                block->fail(1, file, line, message);
                __builtin_unreachable();
            }
            return index;
        }""",
}
_ATOMIC = """
    static inline $T @self($T *cell, $T value, int order) {
        $T old, next;
        __atomic_load(cell, &old, __ATOMIC_RELAXED);
        do next = COMBINED;
        while (!__atomic_compare_exchange(cell, &old, &next, 1, order, __ATOMIC_RELAXED));
        return old;
    }"""
_COMBINERS = {"add": "+", "bit_and": "&", "bit_or": "|", "bit_xor": "^"}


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


def template(op: str, dtype: DType) -> str:
    """The helper for a scalar, and for a vector that has no better one: lane by lane."""
    if op.startswith("atomic_"):
        return _atomic(op.removeprefix("atomic_"), dtype)
    result, letters = signature(op, dtype)
    if dtype.lanes > 1:
        lane = f"@{op}<{dtype.element}>({', '.join(f'{letter}[i]' for letter in letters)})"
        sign = "-" if result.kind == "bool" else ""
        loop = f"for (int i = 0; i < $N; i++) r[i] = {sign}{lane};"
        return function(op, dtype, f"$<{result}> r;", loop, "return r;")
    if op in _WHOLE:
        return _WHOLE[op]
    if op.startswith("as_"):
        return function(op, dtype, f"return (union {{ $T from; $<{result}> to; }}){{a}}.to;")
    if op.startswith("to_"):
        return function(op, dtype, f"return {_saturated(result)};")
    if op in _BY_KIND[dtype.kind]:
        return function(op, dtype, f"return {_BY_KIND[dtype.kind][op]};")
    name = _LIBM_NAMES.get(op, op) + ("f" if dtype == dtypes.float32 else "")
    return function(op, dtype, f"return __builtin_{name}({', '.join(letters)});")


def _saturated(result: DType) -> str:
    lowest = f"{result.upper()}_MIN" if result.kind == "int" else "0"
    too_large = f"a >= 0x1p{int(result.max_value).bit_length()}"
    return f"a != a ? 0 : {too_large} ? {result.upper()}_MAX : a <= {lowest} ? {lowest} : ($<{result}>)a"


def _atomic(op: str, dtype: DType) -> str:
    if dtype.is_integer and op in _COMBINERS:
        built_in = f"__atomic_fetch_{op.removeprefix('bit_')}(cell, value, order)"
        return f"static inline $T @self($T *cell, $T value, int order) {{ return {built_in}; }}"
    is_half = dtype.is_float and dtype.bits < 32
    a, b = (f"@to_float32({name})" if is_half else name for name in ("old", "value"))
    wide = dtypes.float32 if is_half else dtype
    combined = f"{a} {_COMBINERS[op]} {b}" if op in _COMBINERS else f"@{op}<{wide}>({a}, {b})"
    if is_half:
        combined = f"@to_{dtype}<float32>({combined})"
    return _ATOMIC.replace("COMBINED", f"({combined}) != 0" if dtype.kind == "bool" else combined)
