"""Templates for the scalar operations that need GCC's built-in functions."""

from __future__ import annotations

from tilery import dtypes
from tilery.backends.cfamily.scalar_helpers import COMBINERS, combined, function, portable_template, signature
from tilery.dtypes import DType

_LIBM_NAMES = {"abs": "fabs", "round": "rint"}

_VALUES = {
    "isinf": "@abs(a) == __builtin_inff()",
    "isfinite": "@abs(a) < __builtin_inff()",
    "popcount": "__builtin_popcountll(($U)a)",
    "clz": "a ? __builtin_clzll(($U)a) - (64 - 8 * sizeof a) : 8 * sizeof a",
}
_CHECK_INDEX = """
    static inline $T @self($T index, $T size, const tl_block *block, const char *file, int line,
            const char *message) {
        if (__builtin_expect(index < 0 || index >= size, 0)) {
            block->fail(1, file, line, message);
            __builtin_unreachable();
        }
        return index;
    }"""
_ATOMIC_LOAD = """
    static inline $T @self($T *cell, $T unused, int order) {
        $T value;
        __atomic_load(cell, &value, order);
        return value;
    }"""
_ATOMIC = """
    static inline $T @self($T *cell, $T value, int order) {
        $T old, next;
        __atomic_load(cell, &old, __ATOMIC_RELAXED);
        do next = COMBINED;
        while (!__atomic_compare_exchange(cell, &old, &next, 1, order, __ATOMIC_RELAXED));
        return old;
    }"""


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
    if op == "check_index":
        return _CHECK_INDEX
    if op.startswith("as_"):
        return function(op, dtype, f"return (union {{ $T from; $<{result}> to; }}){{a}}.to;")
    name = _LIBM_NAMES.get(op, op) + ("f" if dtype == dtypes.float32 else "")
    value = _VALUES.get(op, f"__builtin_{name}({', '.join(letters)})")
    return portable_template(op, dtype) or function(op, dtype, f"return {value};")


def _atomic(op: str, dtype: DType) -> str:
    if op == "load":
        return _ATOMIC_LOAD
    if dtype.is_integer and op in COMBINERS:
        built_in = f"__atomic_fetch_{op.removeprefix('bit_')}(cell, value, order)"
        return f"static inline $T @self($T *cell, $T value, int order) {{ return {built_in}; }}"
    return _ATOMIC.replace("COMBINED", combined(op, dtype, "old", "value"))
