"""The spellings of CUDA C++, with no header: NVRTC knows the built-in functions by itself."""

from __future__ import annotations

import functools

from tilery import dtypes
from tilery.backends.cfamily.scalar_helpers import function
from tilery.backends.gpu import cuda_like
from tilery.backends.gpu.dialect import Dialect, bit_typedefs
from tilery.dtypes import DType, bfloat16, float16, float32, float64, int32, uint16

# The same types as in <stdint.h>, which an edited source may include.
_TYPEDEFS = {
    "int8_t": "typedef signed char int8_t;",
    "uint8_t": "typedef unsigned char uint8_t;",
    "int16_t": "typedef short int16_t;",
    "uint16_t": "typedef unsigned short uint16_t;",
    "uint32_t": "typedef unsigned uint32_t;",
    "int64_t": "typedef long int64_t;",
    "uint64_t": "typedef unsigned long uint64_t;",
    "uint": "typedef unsigned uint;",  # which nvcc's headers give to a user's own functions
    **bit_typedefs("unsigned char", "unsigned short"),
    "tl_tensor_map": "struct alignas(64) tl_tensor_map { unsigned char opaque[128]; };",
}
_TYPE_NAMES = {
    **{DType(name.removesuffix("_t")): name for name in _TYPEDEFS if name.endswith("_t")},
    dtypes.bool_: "bool",
    int32: "int",
    float32: "float",
    float64: "double",
}

_FUNCTIONS = {
    **cuda_like.FUNCTIONS,
    ("atomic_cas", uint16): "atomicCAS",
    # These saturate and take NaN to 0. Those of 64 bits do not.
    ("to_int32", float32): "__float2int_rz",
    ("to_uint32", float32): "__float2uint_rz",
}

_CHECK_INDEX = """
    static inline $T @self($T index, $T size, const char* message, const char* file, int line) {
        if (($U)index >= ($U)size) __assertfail(message, file, line, "", 1);
        return index;
    }"""
# A call anywhere in a kernel, even to `__assertfail`, makes the assembler wait for each wgmma by itself.
_TRAP = """
    static inline void @self(const char* message) {
        asm volatile("{ .reg .b64 failure; mov.b64 failure, %0; trap; }" :: "l"(message));
    }"""
_TRAP_ON_INDEX = """
    static inline $T @self($T index, $T size, const char* message) {
        if (($U)index >= ($U)size) @trap<int32>(message);
        return index;
    }"""


def _conversion(op: str, source: DType, opcode: str) -> str:
    constraints = '"=f"(b) : "h"(a)' if source.bits == 16 else '"=h"(b) : "f"(a)'
    return function(op, source, f'$<{op[3:]}> b; asm("{opcode} %0, %1;" : {constraints}); return b;')


def _float8_conversions(dtype: DType, kind: str) -> dict[tuple[str, DType], str]:
    """The instructions convert pairs, the first operand's into the upper byte."""
    narrow = f'asm("cvt.rn.satfinite.{kind}x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(a));'
    widen = f'asm("cvt.rn.f16x2.{kind}x2 %0, %1;" : "=r"(pair) : "h"(($<uint16>)a));'
    return {
        (f"to_{dtype}", float32): function(f"to_{dtype}", float32, f"$<uint16> pair; {narrow} return pair;"),
        ("to_float32", dtype): function(
            "to_float32", dtype, f"$<uint32> pair; {widen} return @to_float32<float16>(pair);"
        ),
    }


def _half_atomic_add(kind: str) -> str:
    return f"""
        static inline $T @self($T* cell, $T value) {{
            $T old;
            asm volatile("atom.add.noftz.{kind} %0, [%1], %2;"
                : "=h"(old) : "l"(cell), "h"(value) : "memory");
            return old;
        }}"""


_TEMPLATES = {
    **cuda_like.TEMPLATES,
    ("to_float32", float16): _conversion("to_float32", float16, "cvt.f32.f16"),
    ("to_float16", float32): _conversion("to_float16", float32, "cvt.rn.f16.f32"),
    **{("check_index", dtype): _CHECK_INDEX for dtype in _TYPE_NAMES if dtype.is_integer},
    **{("trap_on_index", dtype): _TRAP_ON_INDEX for dtype in _TYPE_NAMES if dtype.is_integer},
    ("trap", dtypes.int32): _TRAP,
    ("atomic_add", float16): _half_atomic_add("f16"),
}
# By the least architecture that has them.
_LATER_TEMPLATES = {
    80: {("to_bfloat16", float32): _conversion("to_bfloat16", float32, "cvt.rn.bf16.f32")},
    89: _float8_conversions(dtypes.float8_e4m3fn, "e4m3") | _float8_conversions(dtypes.float8_e5m2, "e5m2"),
    90: {("atomic_add", bfloat16): _half_atomic_add("bf16")},
}


@functools.cache
def cuda_dialect(capability: int) -> Dialect:
    """`capability` is 80 for sm_80."""
    later = (rows for since, rows in _LATER_TEMPLATES.items() if capability >= since)
    return Dialect(
        name="cuda",
        type_names=_TYPE_NAMES,
        functions=_FUNCTIONS,
        templates=_TEMPLATES | {key: text for rows in later for key, text in rows.items()},
        block_indices=cuda_like.BLOCK_INDICES,
        thread_indices=cuda_like.THREAD_INDICES,
        calls={
            "sync_threads": "__syncthreads()",
            "sync_grid": "__threadfence()",
            "block_count": "__syncthreads_count({})",
            "warp_index": "__shfl_sync({}, {}, {}, {})",
            **{f"warp_{way}": f"__shfl_{way}_sync({{}}, {{}}, {{}}, {{}})" for way in ("xor", "up", "down")},
            "warp_ballot": "__ballot_sync({}, {})",
            "warp_match": "__match_any_sync({}, {})",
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
        reserved=cuda_like.RESERVED,
        reserved_pattern=cuda_like.RESERVED_PATTERN,
    )
