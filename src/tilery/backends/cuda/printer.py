"""Legalised per-thread code as CUDA C++."""

from __future__ import annotations

import math
import re
from typing import Any

from tilery import dtypes
from tilery.abi import KernelDefinition
from tilery.backends.cfamily.printer import PREFIX, Code
from tilery.backends.cfamily.text import string_literal
from tilery.backends.cuda import inline_ptx
from tilery.backends.cuda.dialect import cuda_dialect
from tilery.backends.cuda.faults import ASSERTION_PREFIX, index_message
from tilery.backends.gpu.groups import launch_of
from tilery.backends.gpu.host.signature import Parameter
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.printer import GpuPrinter
from tilery.backends.gpu.shared_memory import ARENA_ALIGNMENT
from tilery.errors import CompileError
from tilery.ir import Allocate, Assert, Call, Expr, For, LoopKind, Scope, Stmt, build
from tilery.ir.ptx import INSTRUCTIONS, Operand
from tilery.ir.traversal import walk


def capability_of(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


class CudaPrinter(GpuPrinter):
    def __init__(self, arch: str, model: GpuModel) -> None:
        super().__init__(cuda_dialect(capability_of(arch)), model)
        self._arch = arch
        self._tensor_maps: dict[Expr, str] = {}
        self._may_call = True

    def header(self, definition: KernelDefinition, symbol: str) -> str:
        cluster = definition.options.cluster_dim or launch_of(definition.body).cluster
        ops = {node.op for node in walk(definition.body) if isinstance(node, Call)}
        self._may_call = "wgmma_fence" not in ops
        # The assembler moves registers between warps only if it knows how many a block starts with.
        is_alone = "set_registers" in ops
        attributes = f"__launch_bounds__({math.prod(definition.block_dim)}{', 1' * is_alone})"
        if cluster != (1, 1, 1):
            attributes += f" __cluster_dims__{cluster}"
        return f'extern "C" __global__ void {attributes} {symbol}'

    def parameter(self, definition: KernelDefinition, parameter: Parameter, node: Any) -> str:
        if parameter.kind != "tensor_map":
            return super().parameter(definition, parameter, node)
        name = self._tensor_maps[node] = self.names.take(parameter.name)
        return f"const __grid_constant__ {self.helpers.named_type('tl_tensor_map')} {name}"

    def allocate(self, node: Allocate) -> None:
        buffer = node.buffer
        if buffer.scope is not Scope.SHARED:
            return super().allocate(node)
        # The launch gives its size, since only dynamic shared memory can pass 48 KiB.
        declared = f"{self.type_name(buffer.dtype)} {self.declare(buffer.data)}[]"
        self.line(f"extern __shared__ __align__({ARENA_ALIGNMENT}) {declared};")

    def statement(self, node: Stmt) -> None:
        match node:
            case Assert(condition, message):
                if self._may_call:
                    failure = f'__assertfail({self._report(ASSERTION_PREFIX + message)}, "", 1)'
                else:
                    failure = self.apply(
                        "trap", dtypes.int32, string_literal(ASSERTION_PREFIX + message)
                    ).text
                self.line(f"if (!{self.code(condition).within(PREFIX)}) {failure};")
            case For(kind=LoopKind.PIPELINED):
                self.line("#pragma unroll 1")
                super().statement(node)
            case _:
                super().statement(node)

    def _report(self, message: str) -> str:
        file, line = self.span or ("", 0)
        return f"{string_literal(message)}, {string_literal(file)}, {line}"

    def address(self, node: Expr) -> Code:
        return (
            Code(f"&{self._tensor_maps[node]}", PREFIX)
            if node in self._tensor_maps
            else super().address(node)
        )

    def intrinsic(self, node: Call) -> Code:
        if node in self._tensor_maps:
            return self.converted(self.address(node), node.dtype)
        if node.op in INSTRUCTIONS:
            return self._instruction(node)
        if node.op == "check_index":
            message = index_message(
                self.accessed.name if self.accessed else "a tile", self.expr(node.args[1])
            )
            if not self._may_call:
                return self.apply("trap_on_index", node.dtype, *node.args, string_literal(message))
            return self.apply(node.op, node.dtype, *node.args, self._report(message))
        return super().intrinsic(node)

    def _instruction(self, node: Call) -> Code:
        row = INSTRUCTIONS[node.op]
        if not row.exists_on(self._arch):
            opcode = re.findall(r"^[a-z][a-z_.]*[a-z]", row.ptx, re.MULTILINE) or [node.op]
            raise CompileError(
                f"the instruction {opcode[0]} needs {row.needs}, but the architecture is {self._arch}",
                hint=f'compile for "{self.model.name} -arch={row.needs.split()[0]}"',
                span=node.span or self.span,
            )
        pairs = list(zip(row.operands, node.args, strict=True))
        words = {
            operand.name: inline_ptx.pasted(operand, *build.static_ints((arg,)))
            for operand, arg in pairs
            if operand.is_constant
        }
        name = inline_ptx.helper_name(node.op, words)
        if name not in self.helpers.functions:
            self.helpers.functions[name] = inline_ptx.helper_text(name, row, words)
        passed = ", ".join(self._argument(operand, arg) for operand, arg in pairs if not operand.is_constant)
        code = Code(f"{name}({passed})")
        return (
            self.converted(code, node.dtype) if row.result[:1] == "b" and node.dtype.kind == "int" else code
        )

    def _argument(self, operand: Operand, value: Expr) -> str:
        if operand.access and not (
            operand.kind == "f32" and getattr(value.ty, "element", value).dtype == "float32"
        ):
            return self.address_as(value, inline_ptx.register_type(operand), Scope.LOCAL).text
        return (
            self.address(value).text if operand.access or inline_ptx.is_address(operand) else self.expr(value)
        )
