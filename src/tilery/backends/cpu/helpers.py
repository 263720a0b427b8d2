"""The C helpers that a source file needs, each defined once and only if it is used.

A helper comes from a template, in which `$T` is the type that it is made for, `$E` that type's element,
`$N` its lanes, `$S` and `$U` the signed and unsigned integers of its size, and `$M` its mask. `@name` is
another helper for the same type, or for the one in `@name<float32x8>`.
"""

from __future__ import annotations

import re
import textwrap

from tilery import dtypes
from tilery.backends.cpu import scalar_helpers, vector_helpers, vector_math
from tilery.dtypes import DType
from tilery.targets.cpu import CpuModel

_SCALAR_TYPES = {
    dtypes.bool_: "uint8_t",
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


class Helpers:
    def __init__(self, cpu: CpuModel, prefix: str) -> None:
        self._cpu = cpu
        self._prefix = prefix
        self._types: dict[str, str] = {}
        self._functions: dict[str, str] = {}

    def source(self) -> str:
        parts = ["#include <stdint.h>", "\n".join(self._types.values()), *self._functions.values()]
        return "".join(f"{part.strip()}\n\n" for part in parts if part)

    def type_name(self, dtype: DType) -> str:
        if dtype.lanes == 1:
            return _SCALAR_TYPES.get(dtype, f"{dtype}_t")
        # A lane of a mask is 32 bits, all set or all clear.
        element = dtypes.int32 if dtype.kind == "bool" else dtype.element
        size = element.bytes * dtype.lanes
        self._types[dtype] = (
            f"typedef {self.type_name(element)} {dtype} __attribute__((vector_size({size})));"
        )
        return str(dtype)

    def shuffle(self) -> str:
        self._functions.setdefault("tl_shuffle", _SHUFFLE)
        return "tl_shuffle"

    def function(self, op: str, dtype: DType) -> str:
        """The name of the helper that does `op` on operands of `dtype`."""
        name = f"{self._prefix}{op}_{dtype}"
        if name not in self._functions:
            template = textwrap.dedent(self._template(op, dtype))
            self._functions[name] = self._expand(template, name, dtype)
        return name

    def _template(self, op: str, dtype: DType) -> str:
        specific = vector_math.template(op, dtype, self._cpu)
        if specific is None and dtype.lanes > 1:
            specific = vector_helpers.template(op, dtype, self._cpu)
        return specific or scalar_helpers.template(op, dtype)

    def _expand(self, template: str, name: str, dtype: DType) -> str:
        def sized(kind: str) -> DType:
            return DType(f"{kind}{dtype.bits}").with_lanes(dtype.lanes)

        def variable(found: re.Match[str]) -> str:
            if found[2]:
                return self.type_name(DType(found[2]))
            if found[1] == "N":
                return str(dtype.lanes)
            mask = dtypes.bool_.with_lanes(dtype.lanes)
            choices = {"T": dtype, "E": dtype.element, "S": sized("int"), "U": sized("uint"), "M": mask}
            return self.type_name(choices[found[1]])

        def helper(found: re.Match[str]) -> str:
            if found[1] == "self":
                return name
            if found[1] == "shuffle":
                return self.shuffle()
            return self.function(found[1], DType(found[2]) if found[2] else dtype)

        text = re.sub(r"@(\w+)(?:<(\w+)>)?", helper, template)
        return re.sub(r"\$(?:([TENSUM])\b|<(\w+)>)", variable, text)
