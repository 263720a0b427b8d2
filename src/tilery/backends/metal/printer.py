"""Legalised per-thread code in the Metal Shading Language."""

from __future__ import annotations

from tilery import dtypes
from tilery.abi import KernelDefinition
from tilery.backends.cfamily.printer import Code
from tilery.backends.gpu.host.signature import parameters
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.printer import GpuPrinter
from tilery.backends.metal.dialect import DIALECT
from tilery.ir import Call, Var


class MetalPrinter(GpuPrinter):
    def __init__(self, model: GpuModel) -> None:
        super().__init__(DIALECT, model)
        self._unpacking: list[str] = []

    def header(self, definition: KernelDefinition, symbol: str) -> str:
        return f"kernel void {symbol}"

    def parameters(self, definition: KernelDefinition) -> list[str]:
        """Metal has 31 slots, so the scalars share one. Each is the low bits of a word."""
        listed = parameters(definition)
        bound = [self.parameter(definition, each, node) for each, node in listed if not isinstance(node, Var)]
        scalars = [node for _, node in listed if isinstance(node, Var)]
        self._unpacking = [self._unpacked(var, f"scalars[{at}]") for at, var in enumerate(scalars)]
        bound += ["constant ulong* scalars"] * bool(scalars)
        return [
            *(f"{text} [[buffer({slot})]]" for slot, text in enumerate(bound)),
            "uint3 block_index [[threadgroup_position_in_grid]]",
            "uint3 thread_index [[thread_position_in_threadgroup]]",
        ]

    def _unpacked(self, var: Var, word: str) -> str:
        kind = self.type_name(var.dtype)
        value = f"as_type<float>((uint){word})" if var.dtype == dtypes.float32 else f"({kind}){word}"
        return f"const {kind} {self.declare(var)} = {value};"

    def prologue(self) -> list[str]:
        return self._unpacking

    def intrinsic(self, node: Call) -> Code:
        """A SIMD group shuffles neither bools nor 64-bit values."""
        if not node.op.startswith("shfl_") or not (node.dtype.bits == 64 or node.dtype.kind == "bool"):
            return super().intrinsic(node)
        value, lane = map(self.exact, node.args)
        shuffle, name = self.dialect.calls[node.op].format, self.type_name(node.dtype)
        if node.dtype.kind == "bool":
            return Code(f"({shuffle(f'(uint)({value})', lane)} != 0)")
        return Code(f"as_type<{name}>({shuffle(f'as_type<uint2>(({name})({value}))', lane)})")
