"""The CPU's dialect of C: GCC's vector extensions, and helpers for what they lack."""

from __future__ import annotations

import re

from tilery import dtypes
from tilery.abi.dlpack import type_code
from tilery.backends.cfamily.printer import BIT_AND, BIT_OR, PREFIX, Code, CPrinter, bits_of, infix
from tilery.backends.cpu.helpers import CpuHelpers
from tilery.dtypes import DType, is_narrow_float
from tilery.errors import Span
from tilery.ir import Call, Cast, Const, Expr, Select, build
from tilery.ir.intrinsics import INTRINSICS, Result
from tilery.targets.cpu import CpuModel


class CpuPrinter(CPrinter):
    def __init__(self, cpu: CpuModel, prefix: str = "tl_", reserved: tuple[str, ...] = ()) -> None:
        super().__init__(reserved)
        self.helpers = CpuHelpers(cpu, prefix)

    def helper_source(self) -> str:
        return self.helpers.source()

    @staticmethod
    def line_directive(span: Span) -> str:
        """GCC copies the name into its assembly unescaped, where the rest of it would be instructions."""
        return CPrinter.line_directive(Span(re.sub(r'["\\\n\r]', "?", span.file), span.line))

    def type_name(self, dtype: DType) -> str:
        return self.helpers.type_name(dtype)

    def apply(self, op: str, dtype: DType, *args: Expr | str) -> Code:
        texts = (arg if isinstance(arg, str) else self.expr(arg) for arg in args)
        return Code(f"{self.helpers.function(op, dtype)}({', '.join(texts)})")

    def constant(self, node: Const) -> Code:
        if node.dtype.lanes > 1 and node == build.const(0, node.dtype):
            return Code(f"({self.type_name(node.dtype)}){{0}}")
        if node.dtype.lanes > 1:
            return self.apply("broadcast", node.dtype, Const(node.value, node.dtype.element))
        if is_narrow_float(node.dtype):
            return Code(f"{bits_of(node):#06x}")
        return super().constant(node)

    def cast(self, node: Cast) -> Code:
        source, result = node.value.dtype, node.dtype
        if source.lanes > 1 and result.kind == "bool":
            return self._mask(Code(f"{self.code(node.value).within(PREFIX)} != 0", 0), source)
        if source.lanes > 1 and source.kind == "bool":
            ones = f"-{self.code(node.value).within(PREFIX + 1)}"
            return self.apply(f"to_{result.element}", dtypes.int32.with_lanes(source.lanes), ones)
        if (
            source.lanes > 1
            or is_narrow_float(source)
            or is_narrow_float(result)
            or (source.is_float and result.is_integer)
        ):
            return self.apply(f"to_{result.element}", source, node.value)
        return super().cast(node)

    def select(self, node: Select) -> Code:
        if node.condition.dtype.lanes > 1:
            return self.apply("select", node.dtype, node.condition, node.if_true, node.if_false)
        return super().select(node)

    def _mask(self, comparison: Code, operands: DType) -> Code:
        """A vector comparison has lanes as wide as its operands', and a mask's have 32 bits."""
        if operands.bits == 32 or operands.kind == "bool":
            return comparison
        mask = self.type_name(dtypes.bool_.with_lanes(operands.lanes))
        return Code(f"__builtin_convertvector({comparison.text}, {mask})")

    def operator(self, node: Call) -> Code | None:
        if node.dtype.lanes == 1 or node.dtype.kind != "bool":
            return super().operator(node)
        if node.op == "not":
            return Code(f"~{self.code(node.args[0]).within(PREFIX)}", PREFIX)
        if node.op in ("and", "or"):
            symbol, strength = ("&", BIT_AND) if node.op == "and" else ("|", BIT_OR)
            return infix(self.code(node.args[0]), symbol, self.code(node.args[1]), strength)
        code = super().operator(node)
        is_comparison = code is not None and INTRINSICS[node.op].result is Result.BOOL
        return self._mask(code, node.args[0].dtype) if code and is_comparison else code

    def intrinsic(self, node: Call) -> Code:
        op, args, dtype = node.op, node.args, node.dtype
        match op:
            case "reinterpret" if dtype.lanes > 1:
                return self.converted(self.code(args[0]), dtype)
            case "reinterpret":
                return self.apply(f"as_{dtype}", args[0].dtype, *args)
            case "vector":
                sign = "-" if dtype.kind == "bool" else ""
                lanes = ", ".join(sign + self.code(arg).within(PREFIX + 1 if sign else 0) for arg in args)
                return Code(f"(({self.type_name(dtype)}){{{lanes}}})")
            case "lane":
                lane = f"{self.code(args[0]).within(PREFIX + 1)}[{self.expr(args[1])}]"
                return Code(f"-{lane}", PREFIX) if dtype.kind == "bool" else Code(lane)
            case "shuffle":
                operands = ", ".join(map(self.expr, args))
                return Code(f"{self.helpers.shuffle()}({self.type_name(dtype)}, {operands})")
            case "prefetch":
                return Code(f"__builtin_prefetch({self.expr(args[0])}, 0, 2)")
            case "broadcast" | "load" | "load_masked":
                return self.apply(op, dtype, *args)
            case "store" | "store_masked":
                return self.apply(op, args[1].dtype, *args)
        return self.apply(op, args[0].dtype, *args)


def dlpack_dtype(dtype: DType) -> str:
    """The initialiser of a `DLDataType`."""
    return f"{{{type_code(dtype)}, {dtype.bits}, 1}}"
