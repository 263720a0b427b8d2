"""Legalised per-thread code as HIP, with no header: hipRTC knows the built-in functions by itself."""

from __future__ import annotations

import math

from tilery import dtypes
from tilery.abi import KernelDefinition
from tilery.backends.cfamily.scalar_helpers import function
from tilery.backends.gpu import cuda_like
from tilery.backends.gpu.dialect import Dialect, bit_typedefs
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.printer import GpuPrinter
from tilery.dtypes import DType, float16, float32
from tilery.ir import Allocate, Scope

# hipRTC's releases differ in which of <stdint.h>'s names they define.
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_TYPE_NAMES = {
    **{DType(f"int{bits}"): f"{'signed ' * (bits == 8)}{name}" for bits, name in _INTEGERS.items()},
    **{DType(f"uint{bits}"): f"unsigned {name}" for bits, name in _INTEGERS.items()},
    **{DType(name.removesuffix("_t")): name for name in bit_typedefs("", "")},
    dtypes.bool_: "bool",
    dtypes.float32: "float",
    dtypes.float64: "double",
}
_TEMPLATES = {
    **cuda_like.TEMPLATES,
    ("to_float32", float16): function("to_float32", float16, "return __builtin_bit_cast(_Float16, a);"),
    ("to_float16", float32): function(
        "to_float16", float32, "return __builtin_bit_cast($<float16>, (_Float16)a);"
    ),
}
_RESERVED = """
    half half2 uchar ushort uint ulong ullong abort cooperative_groups lane_mask texture textureReference
"""
_MACROS = r"(HIP|AMD_HIP|CHAR|ADDRESS|GENERIC|GETREG|HW|ICMP|MAYBE|TEXTURE)_\w*|MASK\d"

DIALECT = Dialect(
    name="hip",
    type_names=_TYPE_NAMES,
    functions=cuda_like.FUNCTIONS,
    templates=_TEMPLATES,
    block_indices=cuda_like.BLOCK_INDICES,
    thread_indices=cuda_like.THREAD_INDICES,
    calls={
        "sync_threads": "__syncthreads()",
        **{f"shfl_{way}": f"__shfl_{way}({{}}, {{}})" for way in ("xor", "up", "down")},
        "shfl_idx": "__shfl({}, {})",
    },
    fence="__threadfence();",
    move_types={1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "uint2", 16: "uint4"},
    typedefs=bit_typedefs("unsigned char", "unsigned short"),
    helper_qualifier="static __device__ inline",
    long_suffix="l",
    reserved=cuda_like.RESERVED | frozenset(_RESERVED.split()),
    reserved_pattern=rf"{cuda_like.RESERVED_PATTERN}|(hip[A-Z_m]|amd_|launch_bounds_)\w*|{_MACROS}",
)


class HipPrinter(GpuPrinter):
    def __init__(self, model: GpuModel) -> None:
        super().__init__(DIALECT, model)

    def header(self, definition: KernelDefinition, symbol: str) -> str:
        return f'extern "C" __global__ void __launch_bounds__({math.prod(definition.block_dim)}) {symbol}'

    def allocate(self, node: Allocate) -> None:
        if node.buffer.scope is not Scope.SHARED:
            return super().allocate(node)
        array = f"{self.type_name(node.buffer.dtype)} {self.declare(node.buffer.data)}[]"
        self.line(f"extern __shared__ {array} {self.dialect.alignment.format(16)};")
