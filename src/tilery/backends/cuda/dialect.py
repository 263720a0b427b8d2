"""The spellings of CUDA C++, with no header: NVRTC knows the built-in functions by itself."""

from __future__ import annotations

import functools

from tilery import dtypes
from tilery.backends.cfamily.scalar_helpers import function
from tilery.backends.gpu.dialect import CPP_KEYWORDS, MATH_NAMES, Dialect
from tilery.dtypes import DType, bfloat16, float16, float32, float64, int32, int64, uint16, uint32, uint64

# The same types as in <stdint.h>, which an edited source may include.
_TYPEDEFS = {
    "int8_t": "typedef signed char int8_t;",
    "uint8_t": "typedef unsigned char uint8_t;",
    "int16_t": "typedef short int16_t;",
    "uint16_t": "typedef unsigned short uint16_t;",
    "uint32_t": "typedef unsigned uint32_t;",
    "int64_t": "typedef long int64_t;",
    "uint64_t": "typedef unsigned long uint64_t;",
    "float16_t": "typedef unsigned short float16_t; /* its bits: convert it to compute */",
    "bfloat16_t": "typedef unsigned short bfloat16_t; /* its bits: convert it to compute */",
    "float8_e4m3fn_t": "typedef unsigned char float8_e4m3fn_t; /* its bits: convert it to compute */",
    "float8_e5m2_t": "typedef unsigned char float8_e5m2_t; /* its bits: convert it to compute */",
    "tl_tensor_map": "struct alignas(64) tl_tensor_map { unsigned char opaque[128]; };",
}
_TYPE_NAMES = {
    **{DType(name.removesuffix("_t")): name for name in _TYPEDEFS if name.endswith("_t")},
    dtypes.bool_: "bool",
    int32: "int",
    float32: "float",
    float64: "double",
}

_ATOMICS = {
    "add": "atomicAdd",
    "min": "atomicMin",
    "max": "atomicMax",
    "bit_and": "atomicAnd",
    "bit_or": "atomicOr",
    "bit_xor": "atomicXor",
}
_FUNCTIONS = {
    **{(op, float32): f"{name}f" for op, name in MATH_NAMES.items()},
    **{(op, float64): name for op, name in MATH_NAMES.items()},
    **{(op, dtype): op for op in ("isnan", "isinf", "isfinite") for dtype in (float32, float64)},
    **{(op, dtype): op for op in ("min", "max") for dtype in (int32, uint32)},
    **{(f"atomic_{op}", dtype): name for op, name in _ATOMICS.items() for dtype in (int32, uint32)},
    **{("atomic_add", dtype): "atomicAdd" for dtype in (float32, float64)},
    **{("atomic_cas", dtype): "atomicCAS" for dtype in (uint16, uint32)},
    ("as_uint32", float32): "__float_as_uint",
    ("as_float32", uint32): "__uint_as_float",
    ("as_float64", uint64): "__longlong_as_double",
    # These saturate and take NaN to 0. Those of 64 bits do not.
    ("to_int32", float32): "__float2int_rz",
    ("to_uint32", float32): "__float2uint_rz",
    ("popcount", uint32): "__popc",
    ("clz", uint32): "__clz",
}

_CHECK_INDEX = """
    static inline $T @self($T index, $T size, const char* message, const char* file, int line) {
        if (($U)index >= ($U)size) __assertfail(message, file, line, "", 1);
        return index;
    }"""


def _conversion(op: str, source: DType, opcode: str) -> str:
    constraints = '"=f"(b) : "h"(a)' if source.bits == 16 else '"=h"(b) : "f"(a)'
    return function(op, source, f'$<{op[3:]}> b; asm("{opcode} %0, %1;" : {constraints}); return b;')


def _wide_atomic(name: str, as_type: str, parameters: str = "value") -> str:
    declared = ", ".join(f"$T {each}" for each in parameters.split(", "))
    passed = ", ".join(f"({as_type}){each}" for each in parameters.split(", "))
    return f"static inline $T @self($T* cell, {declared}) {{ return {name}(({as_type}*)cell, {passed}); }}"


def _half_atomic_add(kind: str) -> str:
    return f"""
        static inline $T @self($T* cell, $T value) {{
            $T old;
            asm volatile("atom.add.noftz.{kind} %0, [%1], %2;"
                : "=h"(old) : "l"(cell), "h"(value) : "memory");
            return old;
        }}"""


_TEMPLATES = {
    ("to_float32", float16): _conversion("to_float32", float16, "cvt.f32.f16"),
    ("to_float16", float32): _conversion("to_float16", float32, "cvt.rn.f16.f32"),
    ("as_uint64", float64): function("as_uint64", float64, "return __double_as_longlong(a);"),
    **{("check_index", dtype): _CHECK_INDEX for dtype in _TYPE_NAMES if dtype.is_integer},
    **{
        (f"atomic_{op}", dtype): _wide_atomic(
            name, "long long" if dtype == int64 and op in ("min", "max") else "unsigned long long"
        )
        for op, name in _ATOMICS.items()
        for dtype in (int64, uint64)
    },
    ("atomic_cas", uint64): _wide_atomic("atomicCAS", "unsigned long long", "expected, desired"),
    ("atomic_add", float16): _half_atomic_add("f16"),
}
# By the least architecture that has them.
_LATER_TEMPLATES = {
    80: {("to_bfloat16", float32): _conversion("to_bfloat16", float32, "cvt.rn.bf16.f32")},
    90: {("atomic_add", bfloat16): _half_atomic_add("bf16")},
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
_RESERVED = frozenset(
    [
        *CPP_KEYWORDS.split(),
        *_BUILT_IN_OTHERS.split(),
        *(name + suffix for name in _BUILT_IN_MATHS.split() for suffix in ("", "f")),
    ]
)
_RESERVED_PATTERN = (
    r"(cuda|atomic|libraryProperty)[A-Z]\w*|CU(DA|uuid|_)\w*|NV_\w*"
    r"|(make_)?(u?(char|short|int|long|longlong)|float|double)[1-4](_\d+a)?"
)


@functools.cache
def cuda_dialect(capability: int) -> Dialect:
    """`capability` is 80 for sm_80."""
    later = (rows for since, rows in _LATER_TEMPLATES.items() if capability >= since)
    return Dialect(
        name="cuda",
        type_names=_TYPE_NAMES,
        functions=_FUNCTIONS,
        templates=_TEMPLATES | {key: text for rows in later for key, text in rows.items()},
        block_indices=("blockIdx.x", "blockIdx.y", "blockIdx.z"),
        thread_indices=("threadIdx.x", "threadIdx.y", "threadIdx.z"),
        calls={
            "sync_threads": "__syncthreads()",
            "shfl_xor": "__shfl_xor_sync(0xffffffff, {}, {})",
            "shfl_up": "__shfl_up_sync(0xffffffff, {}, {})",
            "shfl_down": "__shfl_down_sync(0xffffffff, {}, {})",
            "shfl_idx": "__shfl_sync(0xffffffff, {}, {})",
        },
        fence="__threadfence();",
        move_types={1: "uint8_t", 2: "uint16_t", 4: "uint32_t", 8: "uint2", 16: "uint4"},
        typedefs=_TYPEDEFS,
        helper_qualifier="__device__ __forceinline__",
        alignment="__align__({})",
        long_suffix="l",
        reserved=_RESERVED,
        reserved_pattern=_RESERVED_PATTERN,
    )
