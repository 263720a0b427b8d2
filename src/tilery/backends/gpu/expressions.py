"""Legalised expressions in the language of any C-like GPU. Each access has at most one index."""

from __future__ import annotations

import math
import re

from tilery import dtypes
from tilery.backends.cfamily.printer import ATOM, PREFIX, Code, CPrinter, bits_of
from tilery.backends.cfamily.text import Names
from tilery.backends.gpu.dialect import Dialect
from tilery.backends.gpu.helpers import GpuHelpers
from tilery.backends.gpu.model import GpuModel
from tilery.dtypes import DType, is_narrow_float
from tilery.errors import CompileError
from tilery.ir import AddressOf, Buffer, Call, Cast, Const, Expr, PointerType, Scope, Var, build
from tilery.ir.externs import extern_name
from tilery.ir.ptx import INSTRUCTIONS


def names_in(dialect: Dialect) -> Names:
    """Identifiers that shadow nothing which the dialect's spellings mention."""
    spellings = [
        *dialect.type_names.values(),
        *dialect.functions.values(),
        *dialect.calls.values(),
        *dialect.move_types.values(),
        *dialect.block_indices,
        *dialect.thread_indices,
        dialect.fence,
    ]
    mentioned = re.findall(r"(?<![.\w])[A-Za-z]\w*", " ".join(spellings))
    return Names(dialect.reserved.union(mentioned), dialect.reserved_pattern)


class GpuExpressions(CPrinter):
    def __init__(self, dialect: Dialect, model: GpuModel) -> None:
        super().__init__()
        self.dialect, self.model = dialect, model
        self.names = names_in(dialect)
        self.long_suffix = dialect.long_suffix
        self.helpers = GpuHelpers(dialect)
        self.accessed: Buffer | None = None  # whose indices are being printed

    def type_name(self, dtype: DType) -> str:
        return self.helpers.type_name(dtype)

    def pointer_type(self, element: str, scope: str) -> str:
        return f"{self.dialect.address_spaces.get(Scope(scope), '')}{element}*"

    def apply(self, op: str, dtype: DType, *args: Expr | str) -> Code:
        texts = (arg if isinstance(arg, str) else self.exact(arg) for arg in args)
        return Code(f"{self.helpers.function(op, dtype)}({', '.join(texts)})")

    def exact(self, node: Expr) -> str:
        """The text for an argument, whose type may choose among overloads."""
        return self.typed(node).text

    # Values

    def code(self, node: Expr) -> Code:
        if isinstance(node, Var | AddressOf | Call) and isinstance(node.ty, PointerType):
            return self.converted(self.address(node), dtypes.uint64)
        return super().code(node)

    def constant(self, node: Const) -> Code:
        dtype = node.dtype
        if is_narrow_float(dtype):
            return Code(f"{bits_of(node):#0{2 + dtype.bits // 4}x}")
        if dtype.is_float and not math.isfinite(node.value):
            word = DType(f"uint{dtype.bits}")
            suffix = f"u{self.long_suffix * (dtype.bits == 64)}"
            return self.apply(f"as_{dtype}", word, f"{bits_of(node):#x}{suffix}")
        if dtype == dtypes.uint64 and node.value >= 2**32:  # Such a number is a pattern of bits.
            return Code(f"{node.value:#x}u{self.long_suffix}")
        if dtype.kind == "int" and dtype.bits >= 32 and node.value == dtype.min_value:
            return Code(f"({node.value + 1} - 1)")
        return super().constant(node)

    def cast(self, node: Cast) -> Code:
        source, result = node.value.dtype, node.dtype
        if is_narrow_float(source) or is_narrow_float(result) or (source.is_float and result.is_integer):
            return self.apply(f"to_{result}", source, node.value)
        return super().cast(node)

    def reinterpreted(self, value: Expr, dtype: DType) -> Code:
        """Floats go by way of the unsigned integer of their size."""
        word, code, held = DType(f"uint{dtype.bits}"), self.code(value), value.dtype
        if held.is_float and held.bits >= 32:
            code, held = self.apply(f"as_{word}", held, code.text), word
        if not (dtype.is_float and dtype.bits >= 32):
            return code if held == dtype else self.converted(code, dtype)
        is_word = held == word and not isinstance(value, Const)
        return self.apply(f"as_{dtype}", word, (code if is_word else self.converted(code, word)).text)

    def intrinsic(self, node: Call) -> Code:
        op, args = node.op, node.args
        if op in self.dialect.calls:
            code = Code(self.dialect.calls[op].format(*map(self.exact, args)))
            # A narrow value is shuffled as an int.
            return self.converted(code, node.dtype) if args and node.dtype.bits < 32 else code
        if name := extern_name(op):
            texts = (
                self.address(arg).text if isinstance(arg.ty, PointerType) else self.exact(arg) for arg in args
            )
            return Code(f"{name}({', '.join(texts)})")
        if op == "reinterpret":
            return self.reinterpreted(args[0], node.dtype)
        if op in INSTRUCTIONS or not args:
            raise CompileError(
                f"the {self.dialect.name} target has no instruction {op}",
                hint="compile for a CUDA target",
                span=node.span or self.span,
            )
        return self.apply(op, args[0].dtype, *args)

    # Memory

    def address(self, node: Expr) -> Code:
        """`node` as a C pointer, which `code` would make an integer of."""
        match node:
            case Var(_, PointerType()):
                return Code(self.name(node))
            case AddressOf(buffer, indices):
                return Code(f"&{self.element(buffer, indices).text}", PREFIX)
            case Call("reinterpret", (value,)) if isinstance(node.ty, PointerType):
                return self.address_as(value, self.type_name(node.ty.element.dtype), node.ty.storage_scope)
        return self.address_as(node, "void", Scope.GLOBAL)

    def address_as(self, node: Expr, element: str, scope: str) -> Code:
        while isinstance(node, Call) and node.op == "reinterpret" and node.args[0].dtype == dtypes.uint64:
            node = node.args[0]
        code = self.address(node) if isinstance(node.ty, PointerType) else self.code(node)
        return Code(f"({self.pointer_type(element, scope)}){code.within(PREFIX)}", PREFIX)

    def pointer(self, buffer: Buffer) -> Code:
        memory = buffer.data.type
        assert isinstance(memory, PointerType)
        if memory.element.dtype == buffer.dtype:
            return Code(self.name(buffer.data))
        return self.address_as(buffer.data, self.helpers.aliasing_type_name(buffer.dtype), buffer.scope)

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        if buffer.scope is Scope.VAR:
            return Code(self.name(buffer.data))
        return self._indexed(self.pointer(buffer), buffer, indices)

    def _indexed(self, pointer: Code, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        outer, self.accessed = self.accessed, buffer
        offset = self.expr(indices[0]) if indices else "0"
        self.accessed = outer
        return Code(f"{pointer.within(ATOM)}[{offset}]")

    def move(self, to: Expr, source: Expr, size: Expr) -> str:
        (size_bytes,) = build.static_ints((size,))
        element = self.helpers.named_type(self.dialect.move_types[size_bytes])
        return (
            f"{self._wide(to, element, size_bytes)} = {self._wide(source, f'const {element}', size_bytes)};"
        )

    def _wide(self, pointer: Expr, element: str, size_bytes: int) -> str:
        """An index in whole vectors keeps compilers from losing the alignment and splitting the access."""
        if (
            isinstance(pointer, AddressOf)
            and pointer.indices
            and size_bytes % pointer.buffer.dtype.bytes == 0
        ):
            buffer = pointer.buffer
            if (index := _divided(pointer.indices[0], size_bytes // buffer.dtype.bytes)) is not None:
                return self._indexed(
                    self.address_as(buffer.data, element, buffer.scope), buffer, (index,)
                ).text
        scope = pointer.ty.storage_scope if isinstance(pointer.ty, PointerType) else Scope.GLOBAL
        return f"*{self.address_as(pointer, element, scope).text}"


def _divided(value: Expr, divisor: int) -> Expr | None:
    """The quotient, if every term of `value` has `divisor` as a factor."""
    if divisor == 1:
        return value
    match value:
        case Const(number) if number % divisor == 0:
            return build.const(int(number) // divisor, value.dtype)
        case Call("add" | "sub" as op, (a, b)):
            left, right = _divided(a, divisor), _divided(b, divisor)
            return left and right and build.call(op, left, right)
        case Call("mul", (a, Const() as factor)) if (part := _divided(factor, divisor)) is not None:
            return a if build.as_int(part) == 1 else build.call("mul", a, part)
        case Cast(narrow) if narrow.dtype == dtypes.int32 and value.dtype == dtypes.int64:
            part = _divided(narrow, divisor)
            return part and build.cast(part, value.dtype)
    return None
