"""Templates for float32 elementary functions, and for conversions between float32 and the halves.

A scalar goes through lane 0 of the same code, so a value does not depend on whether its loop was
vectorised. Coefficients are minimax fits, rounded to float32 one at a time from the lowest.
"""

from __future__ import annotations

from tilery import dtypes
from tilery.backends.cfamily.scalar_helpers import function, signature
from tilery.backends.cpu.vector_helpers import assembly, fits_avx
from tilery.backends.small_floats import Syntax
from tilery.dtypes import DType
from tilery.targets.cpu import CpuModel


def _horner(x: str, *coefficients: float) -> str:
    text = f"{coefficients[-1]}f"
    for position, coefficient in enumerate(reversed(coefficients[:-1])):
        text = f"{coefficient}f + {x} * " + (f"({text})" if position else text)
    return text


def _clamp(low: int, high: int) -> str:
    return f"a = @max_ordered(@broadcast({low}.0f), @min_ordered(@broadcast({high}.0f), a));  /* keeps NaN */"


_EXP2 = _horner(
    "f", 1.0, 0.693147182, 0.240226477, 0.0555035993, 0.00961850584, 0.00133908063, 0.000153264613
)
_EXP = _horner("f", 1.0, 1.0, 0.49999994, 0.166665167, 0.041668281, 0.00836924836, 0.00138207874)
_LOG = _horner(
    "f",
    *(-0.499999881, 0.333333254, -0.250016093, 0.200020134, -0.166084304),
    *(0.141805962, -0.132475004, 0.129147291, -0.0762317032),
)
_TANH = _horner("z", -0.333332807, 0.133314058, -0.0537365153, 0.0206281673, -0.0056922962)
_ERF = _horner(
    "z", 0.128379166, -0.37612626, 0.112835787, -0.0268533472, 0.0051871622, -0.00079978531, 7.80690316e-05
)
_LOG2_ERFC = _horner(
    "t",
    *(-2.66841674, -3.80722094, -1.21641719, -0.0595690086),
    *(0.013517688, -0.00173757237, -0.000233509738, 0.000104415609),
)

# Adding this rounds to a whole number n, and leaves n plus two biases of an exponent in the last bits.
_ROUNDER = "(0x1.8p23f + 254)"

_SPLIT_FOR_LOG = (
    "/* a is 2^e * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). */",
    "const $S subnormal = a < 0x1p-126f;",
    "const $S bits = ($S)@blend(subnormal, a * 0x1p23f, a) - 0x3f3504f3;",
    "const $T e = __builtin_convertvector((bits >> 23) - (subnormal & 23), $T);",
    "const $T f = ($T)((bits & 0x7fffff) + 0x3f3504f3) - 1.0f;",
    f"const $T rest = f * f * ({_LOG});",
    'const $T special = @blend(a < 0.0f, @broadcast(__builtin_nanf("")),',
    "    @blend(a == 0.0f, @broadcast(-__builtin_inff()), a));",
    "const $S ordinary = (a > 0.0f) & (a < __builtin_inff());",
)

_FUNCTIONS = {
    "exp2": (
        _clamp(-152, 129),
        f"const $T rounded = a + {_ROUNDER}, n = rounded - {_ROUNDER}, f = a - n;",
        f"return @scale({_EXP2}, n, rounded);",
    ),
    "exp": (
        _clamp(-106, 89),
        f"const $T rounded = a * 1.44269504f + {_ROUNDER}, n = rounded - {_ROUNDER};",
        "const $T f = (a - n * 0.693359375f) + n * 2.12194440e-4f;  /* log(2) in two parts */",
        f"return @scale({_EXP}, n, rounded);",
    ),
    "log": (
        *_SPLIT_FOR_LOG,
        "return @blend(ordinary, e * 0.693359375f + (f + (rest - e * 2.12194440e-4f)), special);",
    ),
    "log2": (
        *_SPLIT_FOR_LOG,
        "return @blend(ordinary, e + (f + (f * 0.442695041f + rest * 1.44269504f)), special);",
    ),
    "tanh": (
        "const $T x = @abs(a), z = a * a;",
        f"const $T near_zero = x + x * z * ({_TANH});",
        "return @copysign(@blend(x < 0.625f, near_zero, 1.0f - 2.0f / (@exp(x + x) + 1.0f)), a);",
    ),
    "erf": (
        "const $T x = @min_ordered(@broadcast(4.0f), @abs(a)), z = x * x, t = x - 1.0f;",
        f"const $T near_zero = x + x * ({_ERF});",
        f"return @copysign(@blend(x < 1.0f, near_zero, 1.0f - @exp2({_LOG2_ERFC})), a);",
    ),
    "sigmoid": (
        "const $T small = @exp(-@abs(a));",
        "return @blend(a < 0.0f, small, @broadcast(1.0f)) / (1.0f + small);",
    ),
}
FUNCTIONS = frozenset(_FUNCTIONS)

_SCALE = """
    /* a * 2^n, in two steps so that subnormal results round once. A result that must be 0 is not left
       to underflow, which is slow on many processors. */
    static inline $T @self($T a, $T n, $T rounded) {
        const $U first = ($U)rounded >> 1 << 23, second = (($U)rounded << 23) - first;
        return a * ($T)(first & ($U)(n > -152.0f)) * ($T)second;
    }"""
_SCALE_AVX512 = """
    /* a * 2^n */
    static inline $T @self($T a, $T n, $T rounded) {
        $T r; __asm__("vscalefps %2, %1, %0" : "=v"(r) : "v"(a), "v"(n)); return r;
    }"""

# WORDS is uint32 and HALVES is uint16, with the helper's lanes.
_WIDEN = {
    dtypes.bfloat16: ("return ($<FLOATS>)(@to_uint32<HALVES>(a) << 16);",),
    dtypes.float16: (
        "const $<WORDS> bits = @to_uint32<HALVES>(a), magnitude = (bits & 0x7fff) << 13;",
        "const $<WORDS> scaled = ($<WORDS>)(($<FLOATS>)magnitude * 0x1p112f);",
        "const $<WORDS> not_finite = ($<WORDS>)(magnitude >= 0x0f800000) & 0x7f800000;",
        "return ($<FLOATS>)(scaled | not_finite | (bits & 0x8000) << 16);",
    ),
}
_NARROW = {
    dtypes.bfloat16: (
        "const $U bits = ($U)a, rounded = bits + 0x7fff + (bits >> 16 & 1);",
        "return @to_uint16<WORDS>(@blend<WORDS>(a != a, bits | 0x400000, rounded) >> 16);",
    ),
    dtypes.float16: (
        "const $U magnitude = ($U)a & 0x7fffffff;",
        "const $U normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;",
        "const $U subnormal = ($U)(($T)magnitude + 0.5f) - 0x3f000000;",
        "const $U not_finite = 0x7c00 | (($U)(a != a) & 0x200);",
        "const $U finite = @blend<WORDS>(magnitude < 0x38800000, subnormal, normal);",
        "const $U half = @blend<WORDS>(magnitude < 0x47800000, finite, not_finite);",
        "return @to_uint16<WORDS>(half | (($U)a >> 16 & 0x8000));",
    ),
}


def template(op: str, dtype: DType, cpu: CpuModel) -> str | None:
    if op == "scale":
        return _SCALE_AVX512 if "avx512vl" in cpu.features and fits_avx(dtype.bytes, cpu) else _SCALE
    if op in _FUNCTIONS and dtype.element == dtypes.float32:
        return function(op, dtype, *_FUNCTIONS[op]) if dtype.lanes >= 4 else _padded(op, dtype, 4)
    if op == "to_float32" and dtype.element in _WIDEN:
        return _half_conversion(op, dtype, dtype.element, cpu)
    if op.startswith("to_") and op[3:] in _NARROW:
        return _half_conversion(op, dtype, DType(op[3:]), cpu)
    if op.startswith("to_") and (dtype.element in dtypes.FLOAT8 or op[3:] in dtypes.FLOAT8):
        return _float8_conversion(op, dtype) if dtype.lanes >= 4 else _padded(op, dtype, 4)
    return None


def _float8_conversion(op: str, dtype: DType) -> str:
    words, floats, codes = (
        each.with_lanes(dtype.lanes) for each in (dtypes.uint32, dtypes.float32, dtypes.uint8)
    )
    syntax = Syntax(
        f"const $<{words}> {{}} = {{}};",
        f"@blend<{words}>({{}}, ($<{words}>){{{{0}}}} | ({{}}), {{}})",
        f"($<{words}>)({{}})",
        f"($<{floats}>)({{}})",
    )
    if op == "to_float32":
        return function(op, dtype, *syntax.widening(dtype.element, f"@to_uint32<{codes}>(a)"))
    return function(op, dtype, *syntax.narrowing(DType(op[3:]), "a", f"@to_uint8<{words}>({{}})"))


def _padded(op: str, dtype: DType, lanes: int) -> str:
    """A helper that uses the first lanes of a wider one."""
    result, _ = signature(op, dtype)
    wide = dtype.with_lanes(lanes)
    if dtype.lanes == 1:
        return function(op, dtype, f"return @{op}<{wide}>(($<{wide}>){{a}})[0];")
    first = ", ".join(map(str, range(dtype.lanes)))
    repeated = ", ".join([first] * (lanes // dtype.lanes))
    return function(
        op,
        dtype,
        f"const $<{result.with_lanes(lanes)}> r = @{op}<{wide}>(@shuffle($<{wide}>, a, a, {repeated}));",
        f"return @shuffle($<{result}>, r, r, {first});",
    )


def _half_conversion(op: str, dtype: DType, half: DType, cpu: CpuModel) -> str:
    widens = op == "to_float32"
    result = f"$<{signature(op, dtype)[0]}>"
    has_f16c = half == dtypes.float16 and "f16c" in cpu.features
    fewest = 8 if has_f16c else 4
    if dtype.lanes < fewest:
        return _padded(op, dtype, fewest)
    if has_f16c and fits_avx(dtype.lanes * 4, cpu):
        return assembly(op, dtype, result, "vcvtph2ps %1, %0" if widens else "vcvtps2ph $0, %1, %0", "v")
    if half == dtypes.float16 and "neon" in cpu.features and dtype.lanes == 4:
        return assembly(op, dtype, result, "fcvtl %0.4s, %1.4h" if widens else "fcvtn %0.4h, %1.4s", "w")
    text = function(op, dtype, *(_WIDEN if widens else _NARROW)[half])
    for word, element in (("WORDS", dtypes.uint32), ("HALVES", dtypes.uint16), ("FLOATS", dtypes.float32)):
        text = text.replace(word, element.with_lanes(dtype.lanes))
    return text
