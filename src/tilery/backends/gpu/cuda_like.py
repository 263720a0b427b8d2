"""The spellings that CUDA C++ and HIP share."""

from __future__ import annotations

from tilery.backends.cfamily.scalar_helpers import function
from tilery.backends.gpu.dialect import CPP_KEYWORDS, MATH_NAMES
from tilery.dtypes import float32, float64, int32, int64, uint32, uint64

BLOCK_INDICES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_INDICES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")

_ATOMICS = {
    "add": "atomicAdd",
    "min": "atomicMin",
    "max": "atomicMax",
    "bit_and": "atomicAnd",
    "bit_or": "atomicOr",
    "bit_xor": "atomicXor",
}
FUNCTIONS = {
    **{(op, float32): f"{name}f" for op, name in MATH_NAMES.items()},
    **{(op, float64): name for op, name in MATH_NAMES.items()},
    **{(op, dtype): op for op in ("isnan", "isinf", "isfinite") for dtype in (float32, float64)},
    **{(op, dtype): op for op in ("min", "max") for dtype in (int32, uint32)},
    **{(f"atomic_{op}", dtype): name for op, name in _ATOMICS.items() for dtype in (int32, uint32)},
    **{("atomic_add", dtype): "atomicAdd" for dtype in (float32, float64)},
    **{("atomic_exchange", dtype): "atomicExch" for dtype in (int32, uint32, float32)},
    ("atomic_cas", uint32): "atomicCAS",
    ("as_uint32", float32): "__float_as_uint",
    ("as_float32", uint32): "__uint_as_float",
    ("as_float64", uint64): "__longlong_as_double",
}


def _wide_atomic(name: str, as_type: str, parameters: str = "value") -> str:
    declared = ", ".join(f"$T {each}" for each in parameters.split(", "))
    passed = ", ".join(f"({as_type}){each}" for each in parameters.split(", "))
    return f"static inline $T @self($T* cell, {declared}) {{ return {name}(({as_type}*)cell, {passed}); }}"


TEMPLATES = {
    # The built-in functions give an int.
    ("popcount", uint32): function("popcount", uint32, "return __popc(a);"),
    ("clz", uint32): function("clz", uint32, "return __clz(a);"),
    ("as_uint64", float64): function("as_uint64", float64, "return __double_as_longlong(a);"),
    **{
        (f"atomic_{op}", dtype): _wide_atomic(
            name, "long long" if dtype == int64 and op in ("min", "max") else "unsigned long long"
        )
        for op, name in _ATOMICS.items()
        for dtype in (int64, uint64)
    },
    ("atomic_cas", uint64): _wide_atomic("atomicCAS", "unsigned long long", "expected, desired"),
}

# A kernel cannot have the name of a built-in function, a type or a macro, nor one that PTX keeps.
# One called A7 crashes the assembler.
_BUILT_IN_MATHS = """
    acosh asinh atanh cbrt cospi cyl_bessel_i0 cyl_bessel_i1 erfc erfcinv erfcx erfinv expm1 fdim fdivide fma
    frexp hypot ilogb j0 j1 jn ldexp lgamma llrint llround logb lrint lround modf nan nearbyint nextafter norm
    norm3d norm4d normcdf normcdfinv rcbrt remainder remquo rhypot rnorm rnorm3d rnorm4d round scalbln scalbn
    sincos sincospi sinpi tgamma y0 y1 yn
"""
_BUILT_IN_OTHERS = """
    abs labs llabs llmax llmin ullmax ullmin umax umin signbit clock clock64 free malloc memcpy memset vprintf
    dim3 blockDim gridDim warpSize A7 va_list va_start va_end va_arg va_copy
    WARP_SZ function_name inlined_at
"""
RESERVED = frozenset(
    [
        *CPP_KEYWORDS.split(),
        *_BUILT_IN_OTHERS.split(),
        *(name + suffix for name in _BUILT_IN_MATHS.split() for suffix in ("", "f")),
    ]
)
RESERVED_PATTERN = (
    r"(cuda|atomic|libraryProperty)[A-Z]\w*|CU(DA|uuid|_)\w*|NV_\w*"
    r"|(make_)?(u?(char|short|int|long|longlong)|float|double)[1-4](_\d+a)?"
)
