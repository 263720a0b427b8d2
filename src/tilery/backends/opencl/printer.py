"""Legalised per-thread code as OpenCL C."""

from __future__ import annotations

from tilery import dtypes
from tilery.abi import KernelDefinition
from tilery.backends.cfamily.scalar_helpers import function
from tilery.backends.gpu.dialect import MATH_NAMES, VECTOR_TYPE_NAMES, Dialect, bit_typedefs
from tilery.backends.gpu.host.signature import Parameter, parameters
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.printer import GpuPrinter
from tilery.backends.gpu.shared_memory import shared_bytes
from tilery.dtypes import float16, float32, float64, int32, int64, uint32, uint64
from tilery.ir import Allocate, Buffer, Scope, Var

_FLOATS = (float32, float64)
_ATOMICS = {"add": "add", "min": "min", "max": "max", "bit_and": "and", "bit_or": "or", "bit_xor": "xor"}
_FUNCTIONS = {
    **{(op, dtype): name for op, name in MATH_NAMES.items() for dtype in _FLOATS},
    **{(op, dtype): op for op in ("isnan", "isinf", "isfinite") for dtype in _FLOATS},
    **{
        (f"atomic_{op}", dtype): f"atomic_{name}"
        for op, name in _ATOMICS.items()
        for dtype in (int32, uint32)
    },
    **{(op, uint32): op for op in ("popcount", "clz")},
    ("atomic_cas", uint32): "atomic_cmpxchg",
    ("as_uint32", float32): "as_uint",
    ("as_float32", uint32): "as_float",
    ("as_uint64", float64): "as_ulong",
    ("as_float64", uint64): "as_double",
}
_TEMPLATES = {
    ("to_float32", float16): function(
        "to_float32", float16, "return vload_half(0, (const __private half*)&a);"
    ),
    ("to_float16", float32): function(
        "to_float16", float32, "$<float16> b; vstore_half_rte(a, 0, (__private half*)&b); return b;"
    ),
    ("atomic_cas", uint64): """
        #pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
        static inline $T @self($A$T* cell, $T expected, $T desired) {
            return atom_cmpxchg(cell, expected, desired);
        }""",
    # A plain read beside atomic writes would be a race.
    **{
        ("atomic_load", dtype): "static inline $T @self($A$T* cell) { return @atomic_cas(cell, 0, 0); }"
        for dtype in (uint32, uint64)
    },
}

# Some drivers make macros of the built-in functions, which would rename a kernel.
_RESERVED = """
    kernel global local constant private generic pipe uniform complex imaginary quad half vec_step true
    false read_only write_only read_write abs abs_diff acosh acospi add_sat all any asinh asinpi atan2pi
    atanh atanpi barrier bitselect cbrt clamp cospi cross ctz degrees distance dot erfc expm1 fdim fma fract
    frexp hadd hypot ilogb isequal isgreater isgreaterequal isless islessequal islessgreater isnormal
    isnotequal isordered isunordered ldexp length lgamma lgamma_r logb mad mad24 mad_hi mad_sat max maxmag
    min minmag mix modf mul24 mul_hi nan nextafter normalize pown powr prefetch radians remainder remquo
    rhadd rootn rotate round select shuffle shuffle2 sign signbit sincos sinpi smoothstep step sub_sat tanpi
    tgamma upsample kernel_exec read_mem_fence write_mem_fence wait_group_events to_global to_local
    to_private MAXFLOAT HUGE_VAL HUGE_VALF
    bit_reverse enqueue_marker INTTYPE
"""
_RESERVED_PATTERN = (
    r"(u?(char|short|int|long)|float|double|half|bool|quad)(2|3|4|8|16)|v(load|store)a?(\d+|_half\w*)?"
    r"|(as|convert)_(u?(char|short|int|long)|float|double|half)\w*|(read|write)_image\w*|async_work_group\w*"
    r"|(atom|atomic|native|half|fast|get|cl|cles|clk|memory|work_group|sub_group)_\w+"
    r"|(amd|arm|intel|bitfield|dot|ndrange|CLK)_\w+|\w+_event(_\w+)?|ALIGN[48]|MAX_(KERNEL_\w+|WORK_DIM)"
    r"|(M|CL|IMG|SPIR|FLT|DBL|HALF|FP|U?CHAR|SCHAR|U?SHRT|U?LONG|ATOMIC|POCL|LLVM|CLANG)_[A-Z0-9_]+"
)

DIALECT = Dialect(
    name="opencl",
    # The size of a bool is up to the device.
    type_names={**VECTOR_TYPE_NAMES, dtypes.bool_: "bool_t", float64: "double", int64: "long"},
    functions=_FUNCTIONS,
    templates=_TEMPLATES,
    block_indices=("get_group_id(0)", "get_group_id(1)", "get_group_id(2)"),
    thread_indices=("get_local_id(0)", "get_local_id(1)", "get_local_id(2)"),
    calls={"sync_threads": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"},
    fence="mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    move_types={1: "uchar", 2: "uchar2", 4: "uchar4", 8: "uint2", 16: "uint4"},
    typedefs={**bit_typedefs("uchar", "ushort"), "bool_t": "typedef uchar bool_t;"},
    address_spaces={Scope.GLOBAL: "__global ", Scope.SHARED: "__local "},
    restrict="restrict",
    long_suffix="l",
    assumes_strict_aliasing=True,
    reserved=frozenset(_RESERVED.split()),
    reserved_pattern=_RESERVED_PATTERN,
)


class OpenClPrinter(GpuPrinter):
    def __init__(self, model: GpuModel) -> None:
        super().__init__(DIALECT, model)
        self._moves: list[str] = []

    def header(self, definition: KernelDefinition, symbol: str) -> str:
        return f"__kernel __attribute__((reqd_work_group_size{definition.block_dim})) void {symbol}"

    def parameters(self, definition: KernelDefinition) -> list[str]:
        self._moves = []
        listed = [self.parameter(definition, *each) for each in parameters(definition, origins=True)]
        # PoCL takes a barrier to leave an array that the kernel itself declares unchanged.
        return listed + ["__local uint4* tl_local_memory"] * bool(shared_bytes(definition.body))

    def parameter(self, definition: KernelDefinition, parameter: Parameter, node: Buffer | Var) -> str:
        if parameter.kind != "origin":
            return super().parameter(definition, parameter, node)
        assert isinstance(node, Buffer)
        origin = self.names.take(parameter.name)
        self._moves.append(f"{self.name(node.data)} += {origin};")
        return f"int {origin}"

    def allocate(self, node: Allocate) -> None:
        if node.buffer.scope is not Scope.SHARED:
            return super().allocate(node)
        pointer = self.pointer_type(self.type_name(node.buffer.dtype), Scope.SHARED)
        self.line(f"{pointer} {self.declare(node.buffer.data)} = ({pointer})tl_local_memory;")

    def prologue(self) -> list[str]:
        return self._moves
