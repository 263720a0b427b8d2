"""The CPU's types and helpers, scalar and vector."""

from __future__ import annotations

from tilery import dtypes
from tilery.backends.cfamily.helpers import Helpers
from tilery.backends.cpu import scalar_helpers, vector_helpers, vector_math
from tilery.dtypes import DType
from tilery.targets.cpu import CpuModel

_SCALAR_TYPES = {
    dtypes.bool_: "uint8_t",
    **dict.fromkeys(dtypes.FLOAT8, "uint8_t"),
    dtypes.float16: "uint16_t",
    dtypes.bfloat16: "uint16_t",
    dtypes.float32: "float",
    dtypes.float64: "double",
}

# GCC has this built-in from version 12.
_SHUFFLE = """
#if defined(__clang__) || __GNUC__ >= 12
#define tl_shuffle(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define tl_shuffle(type, a, b, ...) ({ \\
    const __auto_type first_ = (a); const __auto_type second_ = (b); \\
    const int from_[] = {__VA_ARGS__}, count_ = sizeof first_ / sizeof first_[0]; \\
    type picked_; \\
    _Pragma("GCC unroll 64") for (int i_ = 0; i_ < sizeof from_ / sizeof from_[0]; i_++) \\
        picked_[i_] = from_[i_] < count_ ? first_[from_[i_] % count_] : second_[from_[i_] % count_]; \\
    picked_; })
#endif
"""


class CpuHelpers(Helpers):
    def __init__(self, cpu: CpuModel, prefix: str) -> None:
        super().__init__(prefix)
        self._cpu = cpu

    def source(self) -> str:
        return f"#include <stdint.h>\n\n{super().source()}"

    def type_name(self, dtype: DType) -> str:
        if dtype.lanes == 1:
            return _SCALAR_TYPES.get(dtype, f"{dtype}_t")
        # A lane of a mask is 32 bits, all set or all clear.
        element = dtypes.int32 if dtype.kind == "bool" else dtype.element
        size = element.bytes * dtype.lanes
        self.types[dtype] = f"typedef {self.type_name(element)} {dtype} __attribute__((vector_size({size})));"
        return str(dtype)

    def shuffle(self) -> str:
        self.functions.setdefault("tl_shuffle", _SHUFFLE)
        return "tl_shuffle"

    def function(self, op: str, dtype: DType) -> str:
        return self.shuffle() if op == "shuffle" else super().function(op, dtype)

    def template(self, op: str, dtype: DType) -> str:
        specific = vector_math.template(op, dtype, self._cpu)
        if specific is None and dtype.lanes > 1:
            specific = vector_helpers.template(op, dtype, self._cpu)
        return specific or scalar_helpers.template(op, dtype)
