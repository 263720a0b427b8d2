"""The spellings of the Metal Shading Language. Names stay in `metal::`, so that a user's cannot clash."""

from __future__ import annotations

from tilery.backends.cfamily.scalar_helpers import function
from tilery.backends.gpu.dialect import CPP_KEYWORDS, MATH_NAMES, VECTOR_TYPE_NAMES, Dialect, bit_typedefs
from tilery.dtypes import float16, float32, int32, uint32
from tilery.ir import Scope

_EXACT = ("abs", "copysign", "floor", "ceil", "trunc", "round")  # which have no `precise` form
_MISSING = ("erf", "log1p")
_FUNCTIONS = {
    **{
        (op, float32): f"metal::{'precise::' * (op not in _EXACT)}{name}"
        for op, name in MATH_NAMES.items()
        if op not in _MISSING
    },
    **{(op, float32): f"metal::{op}" for op in ("isnan", "isinf", "isfinite")},
    **{(op, uint32): f"metal::{op}" for op in ("popcount", "clz")},
    ("as_uint32", float32): "as_type<uint>",
    ("as_float32", uint32): "as_type<float>",
}

_FETCH = """
    static inline $T @self($A$T* cell, $T value) {
        return metal::atomic_fetch_OP_explicit(($Ametal::atomic_$T*)cell, value, metal::memory_order_relaxed);
    }"""
_LOAD = """
    static inline $T @self($A$T* cell) {
        return metal::atomic_load_explicit(($Ametal::atomic_$T*)cell, metal::memory_order_relaxed);
    }"""
_SWAP = """
    /* Metal's exchange may fail even though the cell holds what is expected. */
    static inline $T @self($A$T* cell, $T expected, $T desired) {
        $T seen = expected;
        while (!metal::atomic_compare_exchange_weak_explicit(($Ametal::atomic_$T*)cell, &seen, desired,
                metal::memory_order_relaxed, metal::memory_order_relaxed) && seen == expected) {}
        return seen;
    }"""
_LOG1P = """
    /* The quotient undoes the rounding of the sum. */
    static inline float @self(float a) {
        const float sum = 1 + a;
        return sum == 1 || (a > 0 && @isinf(a)) ? a : @log(sum) * (a / (sum - 1));
    }"""
_ERF = """
    /* Near 0, the Taylor series. Further out, the continued fraction of erfc. */
    static inline float @self(float a) {
        const float size = @abs(a), square = a * a;
        if (size < 1.25f) {
            float sum = 0;
            for (int n = 12; n >= 0; n--) sum = 1.0f / (2 * n + 1) - sum * square / (n + 1);
            return 1.1283791671f * a * sum;
        }
        float fraction = size;
        for (int n = 32; n > 0; n--) fraction = size + 0.5f * n / fraction;
        return @copysign(1 - 0.5641895835f * @exp(-square) / fraction, a);
    }"""
_ATOMICS = {"add": "add", "min": "min", "max": "max", "bit_and": "and", "bit_or": "or", "bit_xor": "xor"}
_TEMPLATES = {
    **{
        (f"atomic_{op}", dtype): _FETCH.replace("OP", name)
        for op, name in _ATOMICS.items()
        for dtype in (int32, uint32)
    },
    ("atomic_load", uint32): _LOAD,
    ("atomic_cas", uint32): _SWAP,
    ("log1p", float32): _LOG1P,
    ("erf", float32): _ERF,
    ("to_float32", float16): function("to_float32", float16, "return (float)as_type<half>(a);"),
    ("to_float16", float32): function("to_float16", float32, "return as_type<ushort>((half)a);"),
}

_RESERVED = """
    kernel vertex fragment device constant thread threadgroup threadgroup_imageblock ray_data object_data half
    bfloat scalars MAXFLOAT HUGE_VALF HUGE_VALH MAXHALF
"""
_RESERVED_PATTERN = (
    r"(packed_)?(u?(char|short|int|long)|b?float|half|bool|double)\d+(x\d)?"
    r"|(M|FLT|HALF|FP|U?CHAR|SCHAR|U?SHRT|U?LONG|METAL)_[A-Z0-9_]+"
)
_SHUFFLES = {"shfl_xor": "_xor", "shfl_up": "_up", "shfl_down": "_down", "shfl_idx": ""}
_ALL_MEMORY = "metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device"
_DEVICE_WIDE = "metal::memory_order_seq_cst, metal::thread_scope_device"

DIALECT = Dialect(
    name="metal",
    type_names=VECTOR_TYPE_NAMES,
    functions=_FUNCTIONS,
    templates=_TEMPLATES,
    block_indices=("block_index.x", "block_index.y", "block_index.z"),
    thread_indices=("thread_index.x", "thread_index.y", "thread_index.z"),
    calls={
        "sync_threads": f"metal::threadgroup_barrier({_ALL_MEMORY})",
        **{op: f"metal::simd_shuffle{way}({{}}, (ushort)({{}}))" for op, way in _SHUFFLES.items()},
    },
    fence=f"metal::atomic_thread_fence({_ALL_MEMORY}, {_DEVICE_WIDE});",
    move_types={1: "uchar", 2: "uchar2", 4: "uchar4", 8: "uint2", 16: "uint4"},
    typedefs=bit_typedefs("uchar", "ushort"),
    address_spaces={
        Scope.GLOBAL: "device ",
        Scope.SHARED: "threadgroup ",
        Scope.LOCAL: "thread ",
        Scope.VAR: "thread ",
    },
    shared_qualifier="threadgroup ",
    restrict="__restrict",
    long_suffix="l",
    preamble="#include <metal_stdlib>",
    assumes_strict_aliasing=True,
    reserved=frozenset([*CPP_KEYWORDS.split(), *_RESERVED.split()]),
    reserved_pattern=_RESERVED_PATTERN,
)
