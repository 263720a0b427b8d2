"""The helpers that a source file needs, each defined once and only if it is used.

A helper comes from a template, in which `$T` is the type that it is made for, `$E` that type's element,
`$N` its lanes, `$S` and `$U` the signed and unsigned integers of its size, `$M` its mask, and `$<int32>`
any other type. `@self` is its own name, and `@name` another helper for the same type, or for the one in
`@name<float32>`.
"""

from __future__ import annotations

import re
import textwrap

from tilery import dtypes
from tilery.dtypes import DType


class Helpers:
    def __init__(self, prefix: str = "tl_") -> None:
        self.prefix = prefix
        self.types: dict[str, str] = {}
        self.functions: dict[str, str] = {}  # each after those that it calls

    def type_name(self, dtype: DType) -> str:
        raise NotImplementedError

    def template(self, op: str, dtype: DType) -> str:
        raise NotImplementedError

    def source(self) -> str:
        parts = ["\n".join(self.types.values()), *self.functions.values()]
        return "".join(f"{part.strip()}\n\n" for part in parts if part)

    def name_of(self, op: str, dtype: DType) -> str:
        return f"{self.prefix}{op}_{dtype}"

    def function(self, op: str, dtype: DType) -> str:
        """The name of the helper that does `op` on operands of `dtype`."""
        name = self.name_of(op, dtype)
        if name not in self.functions:
            self.functions[name] = self._expand(textwrap.dedent(self.template(op, dtype)), name, dtype)
        return name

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
            return self.function(found[1], DType(found[2]) if found[2] else dtype)

        text = re.sub(r"@(\w+)(?:<(\w+)>)?", helper, template)
        return re.sub(r"\$(?:([TENSUM])\b|<(\w+)>)", variable, text)
