"""Templates for vector memory access, masks, comparisons and integer conversions.

Each has a portable form in GCC's vector extensions. Where compilers miss an instruction, a line of
assembly names it; that builds with GCC and Clang alike and needs no header.
"""

from __future__ import annotations

from tilery import dtypes
from tilery.backends.cfamily.scalar_helpers import function
from tilery.dtypes import DType
from tilery.targets.cpu import CpuModel

_MEMORY = {
    "load": "static inline $T @self(const $E *p) { $T v; __builtin_memcpy(&v, p, sizeof v); return v; }",
    "store": "static inline void @self($E *p, $T v) { __builtin_memcpy(p, &v, sizeof v); }",
    "load_lanes": """
        static __attribute__((noinline)) $T @self(const $E *p, $M mask) {
            $T v = {0};
            for (int i = 0; i < $N; i++) if (mask[i]) v[i] = p[i];
            return v;
        }""",
    "store_lanes": """
        static __attribute__((noinline)) void @self($E *p, $T v, $M mask) {
            for (int i = 0; i < $N; i++) if (mask[i]) p[i] = v[i];
        }""",
    "load_masked": """
        static inline $T @self(const $E *p, $M mask) {
            return @all<MASK>(mask) ? @load(p) : @any<MASK>(mask) ? @load_lanes(p, mask) : ($T){0};
        }""",
    "store_masked": """
        static inline void @self($E *p, $T v, $M mask) {
            if (@all<MASK>(mask)) @store(p, v);
            else if (@any<MASK>(mask)) @store_lanes(p, v, mask);
        }""",
}
_FLOAT = {
    "abs": "($T)(($U)a << 1 >> 1)",
    "copysign": "($T)(($U)@abs(a) | (($U)b ^ ($U)@abs(b)))",
    "isnan": "__builtin_convertvector(a != a, $M)",
    "isinf": "__builtin_convertvector(@abs(a) == __builtin_inff(), $M)",
    "isfinite": "__builtin_convertvector(@abs(a) < __builtin_inff(), $M)",
    "rsqrt": "1 / @sqrt(a)",
    "max": "@blend(($S)(b != b), a, @max_ordered(a, b))",
    "min": "@blend(($S)(b != b), a, @min_ordered(a, b))",
    "max_nan": "@blend(($S)(a != a), a, @max_ordered(a, b))",
    "min_nan": "@blend(($S)(a != a), a, @min_ordered(a, b))",
}
_INTEGER = {
    **dict.fromkeys(("max", "max_nan"), "@max_ordered(a, b)"),
    **dict.fromkeys(("min", "min_nan"), "@min_ordered(a, b)"),
    "abs": "@blend(($S)(a < 0), -a, a)",
    "shl": "($T)((($U)a << (($U)b & LAST_BIT)) & ($U)(($U)b <= LAST_BIT))",
    "shr": "@blend(($S)(($U)b <= LAST_BIT), a >> (b & LAST_BIT), ($T)(a < 0))",
}
_ORDERED = {
    "max_ordered": "@blend(($S)(a > b), a, b)",
    "min_ordered": "@blend(($S)(a < b), a, b)",
}
_BOOL = {**dict.fromkeys(("max", "max_nan"), "a | b"), **dict.fromkeys(("min", "min_nan"), "a & b")}
_DOT_PRODUCTS = {
    "dot_bytes": """
        static inline $T @self($T sum, $T a, $T b) {
            __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); return sum;
        }""",
    "dot_byte_pairs": """
        static inline $<HALVES> @self($T a, $T b) {
            $<HALVES> r; __asm__("vpmaddubsw %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r;
        }""",
    "dot_halves": """
        static inline $<WORDS> @self($T a, $T b) {
            $<WORDS> r; __asm__("vpmaddwd %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r;
        }""",
}
_INFIX = {"add": "+", "bit_and": "&", "bit_or": "|", "bit_xor": "^"}
# The immediate operand of x86's rounding instruction, and Arm's mnemonic.
_ROUNDINGS = {"round": (8, "frintn"), "floor": (9, "frintm"), "ceil": (10, "frintp"), "trunc": (11, "frintz")}


def fits_avx(size_bytes: int, cpu: CpuModel) -> bool:
    """Whether a vector of this size is exactly one AVX register."""
    widest = 64 if "avx512f" in cpu.features else 32 if "avx2" in cpu.features else 0
    return 16 <= size_bytes <= widest


def assembly(op: str, dtype: DType, result: str, instruction: str, register: str, operands: str = "a") -> str:
    """A helper that is one instruction."""
    inputs = ", ".join(f'"{register}"({letter})' for letter in operands)
    return function(
        op, dtype, f'{result} r; __asm__("{instruction}" : "={register}"(r) : {inputs}); return r;'
    )


def template(op: str, dtype: DType, cpu: CpuModel) -> str | None:
    if op in _MEMORY:
        return _MEMORY[op].replace("MASK", dtypes.bool_.with_lanes(dtype.lanes))
    if op == "broadcast":
        lane = "-a" if dtype.kind == "bool" else "a"
        return f"static inline $T @self($E a) {{ return ($T){{{', '.join([lane] * dtype.lanes)}}}; }}"
    if op == "blend":
        return "static inline $T @self($S m, $T a, $T b) { return ($T)((m & ($S)a) | (~m & ($S)b)); }"
    if op == "select":
        chosen = (
            "(m & a) | (~m & b)" if dtype.kind == "bool" else "@blend(__builtin_convertvector(m, $S), a, b)"
        )
        return f"static inline $T @self($M m, $T a, $T b) {{ return {chosen}; }}"
    if op in ("any", "all"):
        return f"static inline int @self($T m) {{ return {_mask_test(op, dtype, cpu)}; }}"
    if op.startswith("reduce_"):
        return _reduction(op.removeprefix("reduce_"), dtype)
    if op.startswith("to_"):
        return _conversion(op, dtype, DType(op[3:]).with_lanes(dtype.lanes), cpu)
    if native := _instruction(op, dtype, cpu):
        return native
    table = {"float": _FLOAT | _ORDERED, "bool": _BOOL}.get(dtype.kind, _INTEGER | _ORDERED)
    if op in table:
        return function(op, dtype, f"return {table[op].replace('LAST_BIT', str(dtype.bits - 1))};")
    return None


def _instruction(op: str, dtype: DType, cpu: CpuModel) -> str | None:
    if op in _DOT_PRODUCTS:
        words, halves = (each.with_lanes(dtype.bytes // each.bytes) for each in (dtypes.int32, dtypes.int16))
        return _DOT_PRODUCTS[op].replace("WORDS", words).replace("HALVES", halves)
    if not dtype.is_float:
        return None
    if fits_avx(dtype.bytes, cpu):
        suffix = "ps" if dtype.bits == 32 else "pd"
        if op in _ORDERED:
            return assembly(op, dtype, "$T", f"v{op[:3]}{suffix} %2, %1, %0", "v", "ab")
        if op == "sqrt":
            return assembly(op, dtype, "$T", f"vsqrt{suffix} %1, %0", "v")
        if op in _ROUNDINGS:
            name = "vrndscale" if "avx512vl" in cpu.features else "vround"
            return assembly(op, dtype, "$T", f"{name}{suffix} ${_ROUNDINGS[op][0]}, %1, %0", "v")
    if "neon" in cpu.features and dtype.bytes == 16 and (op == "sqrt" or op in _ROUNDINGS):
        shape = "4s" if dtype.bits == 32 else "2d"
        name = "fsqrt" if op == "sqrt" else _ROUNDINGS[op][1]
        return assembly(op, dtype, "$T", f"{name} %0.{shape}, %1.{shape}", "w")
    return None


def _mask_test(op: str, dtype: DType, cpu: CpuModel) -> str:
    lanes = dtype.lanes
    floats = f"($<{dtypes.float32.with_lanes(lanes)}>)m"
    if cpu.arch == "x86_64" and lanes == 4:
        bits = f"__builtin_ia32_movmskps({floats})"
    elif lanes == 8 and fits_avx(32, cpu):
        bits = f"__builtin_ia32_movmskps256({floats})"
    elif lanes == 16 and fits_avx(64, cpu):
        bits = "__builtin_ia32_cvtd2mask512(m)"
    else:
        return f"@reduce_bit_{'or' if op == 'any' else 'and'}<{dtypes.int32.with_lanes(lanes)}>(m) != 0"
    return f"{bits} != 0" if op == "any" else f"{bits} == {(1 << lanes) - 1:#x}"


def _reduction(op: str, dtype: DType) -> str:
    """Combine the two halves, until one lane is left."""
    count = dtype.lanes // 2
    half = dtype.with_lanes(count)
    if count == 1:
        low, high = "a[0]", "a[1]"
    else:
        low, high = (
            f"@shuffle($<{half}>, a, a, {', '.join(map(str, range(first, first + count)))})"
            for first in (0, count)
        )
    combined = f"low {_INFIX[op]} high" if op in _INFIX else f"@{op}<{half}>(low, high)"
    return f"""
        static inline $E @self($T a) {{
            const $<{half}> low = {low}, high = {high};
            return {combined if count == 1 else f"@reduce_{op}<{half}>({combined})"};
        }}"""


def _conversion(op: str, source: DType, result: DType, cpu: CpuModel) -> str | None:
    def through(middle: DType) -> str:
        step = f"@{op}<{middle.with_lanes(source.lanes)}>(@to_{middle}(a))"
        return function(op, source, f"return {step};")

    if source.is_float and result.is_integer:
        return _saturating(op, source, result)
    if source.is_integer and result.is_float and source.bits < 32:
        return through(dtypes.int32)
    if source.is_integer and result.is_integer:
        if result.bits == 32 > source.bits and source.bytes >= 16 and fits_avx(result.bytes, cpu):
            name = f"vpmov{'s' if source.kind == 'int' else 'z'}x{'b' if source.bits == 8 else 'w'}d"
            return assembly(op, source, f"$<{result}>", f"{name} %1, %0", "v")
        # GCC converts lane by lane unless the width just doubles or halves.
        if result.bits > 2 * source.bits:
            return through(DType(f"{source.kind}{source.bits * 2}"))
        if source.bits > 2 * result.bits:
            return through(DType(f"{source.kind}{source.bits // 2}"))
    return function(op, source, f"return __builtin_convertvector(a, $<{result}>);")


def _saturating(op: str, source: DType, result: DType) -> str | None:
    if source.bits != 32 or result.max_value > dtypes.int32.max_value:
        return None
    largest = min(result.max_value, 2**31 - 128)  # the last float32 that int32 holds
    clamped = f"@min_ordered(@max_ordered(a, @broadcast({result.min_value}.0f)), @broadcast({largest}.0f))"
    whole = f"__builtin_convertvector({clamped}, $S) & (a == a)"
    if result.bits == 32:
        return function(op, source, f"return ({whole}) | ((a >= 0x1p31f) & INT32_MAX);")
    return function(op, source, f"return @{op}<{dtypes.int32.with_lanes(source.lanes)}>({whole});")
