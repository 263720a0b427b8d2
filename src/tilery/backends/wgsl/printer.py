"""Legalised IR as WGSL. One module holds an entry point for each launch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilery import dtypes
from tilery.abi import KernelDefinition
from tilery.backends.cfamily.printer import ATOM, ORDER, PREFIX, PRODUCT, SUM, Code, CPrinter, bits_of
from tilery.backends.cfamily.text import comment
from tilery.backends.gpu.groups import launch_of
from tilery.backends.gpu.host.signature import parameters
from tilery.backends.stamps import stamp
from tilery.backends.wgsl.helpers import ZERO, WgslHelpers, has_helper
from tilery.backends.wgsl.names import RESERVED, entry_point
from tilery.dtypes import DType
from tilery.errors import Span
from tilery.ir import (
    AddressOf,
    Allocate,
    Atomic,
    Bind,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Const,
    DeclBuffer,
    Expr,
    For,
    Scope,
    Section,
    Select,
    Stmt,
    Var,
    build,
)
from tilery.ir.traversal import free_vars, walk

_PRELUDE = f"""\
// Always 0, which no driver can know. It keeps fast math from folding infinities and NaN away.
var<private> {ZERO}: u32;

"""
_LOOSE = 0  # WGSL has no order among the operators that bind less than a comparison
_SUMS = {"add": "+", "sub": "-"}
_PRODUCTS = {"mul": "*", "div": "/"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LOGICAL = {"and": "&&", "or": "||"}
_BITWISE = {"bit_and": "&", "bit_or": "|", "bit_xor": "^"}
_DIVISIONS = {"truncdiv": "/", "truncmod": "%"}
_SHIFTS = {"shl": "<<", "shr": ">>"}
_PREFIXES = {"neg": "-", "bit_not": "~", "not": "!"}
_BUILT_INS = {
    **{name: name for name in ("abs", "min", "max", "sqrt", "floor", "ceil", "trunc", "round")},
    "rsqrt": "inverseSqrt",
    "popcount": "countOneBits",
    "clz": "countLeadingZeros",
    "sync_threads": "workgroupBarrier",
    "sync_global": "storageBarrier",
    "load_uniform": "workgroupUniformLoad",
}
_SPELLED = frozenset(_SUMS | _PRODUCTS | _COMPARISONS | _LOGICAL | _BITWISE | _PREFIXES | _BUILT_INS) | {
    "reinterpret",
    "try_exchange",
    "origin",
    "shl_masked",
    "shr_masked",
}
_ATOMICS = {
    op: f"atomic{op.removeprefix('bit_').title()}" for op in ("add", "min", "max", "exchange", *_BITWISE)
}


def print_module(definitions: Sequence[KernelDefinition]) -> str:
    printer = _Printer([entry_point(each.options.kernel_name) for each in definitions])
    kernels = [printer.kernel(each, f"_{at}" * (len(definitions) > 1)) for at, each in enumerate(definitions)]
    return _PRELUDE + printer.helpers.source() + "\n".join(kernels)


def can_print(node: Call) -> bool:
    return node.op in _SPELLED or (bool(node.args) and has_helper(node.op, node.args[0].dtype))


class _Printer(CPrinter):
    def __init__(self, entry_points: list[str]) -> None:
        super().__init__((*RESERVED, *entry_points))
        self.helpers = WgslHelpers()
        self._atomic: set[Var] = set()  # memory that some access needs to be atomic
        self._origins: dict[Var, str] = {}
        self._notes_lines = False
        self._noted: Span | None = None

    def type_name(self, dtype: DType) -> str:
        return self.helpers.type_name(dtype)

    # Declarations

    def kernel(self, definition: KernelDefinition, suffix: str) -> str:
        launch = launch_of(definition.body)
        self._notes_lines = definition.options.debug_symbols
        self._atomic = {node.buffer.data for node in walk(launch) if isinstance(node, Atomic)}
        self._atomic |= {
            node.buffer.data for node in walk(launch) if isinstance(node, AddressOf) and node.writes
        }
        self.line(stamp(definition, build.index(0), has_threads=True))
        arguments = f"tl_arguments{suffix}"
        values = self._bindings(definition, arguments)
        for node in walk(launch):
            if isinstance(node, Allocate) and node.buffer.scope is Scope.SHARED:
                self.line(f"var<workgroup> {self.declare(node.buffer.data)}: {self._array(node.buffer)};")
        self.line("")
        self.line(f"@compute @workgroup_size({', '.join(map(str, definition.block_dim))})")
        indices = (
            "@builtin(workgroup_id) tl_block: vec3<u32>, @builtin(local_invocation_id) tl_thread: vec3<u32>"
        )
        with self.block(f"fn {entry_point(definition.options.kernel_name)}({indices})"):
            self.line(f"{ZERO} = {arguments}.{ZERO};")
            for var, axis in zip(launch.block_vars, "xyz", strict=False):
                values[var] = f"i32(tl_block.{axis}) + {arguments}.tl_first_block.{axis}"
            for var, axis, extent in zip(launch.thread_vars, "xyz", launch.threads, strict=True):
                values[var] = f"i32(tl_thread.{axis})" if extent > 1 else "0"
            used = free_vars(launch.body)
            for var, value in values.items():
                if var in used:
                    self.line(f"let {self.declare(var)} = {value};")
            self.statements(launch.body)
        return self.take()

    def _bindings(self, definition: KernelDefinition, arguments: str) -> dict[Var, str]:
        """Declare the buffers, and one more for all other parameters. Gives the value of each of those."""
        passed = parameters(definition, origins=True)
        views = {
            node.buffer.data: node.buffer for node in walk(definition.body) if isinstance(node, DeclBuffer)
        }
        for binding, (_, buffer) in zip(definition.buffers, passed, strict=False):
            assert isinstance(buffer, Buffer)
            space = f"var<{binding.location}, {binding.visibility}>"
            name, array = self.declare(buffer.data), self._array(views[buffer.data])
            self.line(f"@group(0) @binding({binding.id}) {space} {name}: {array};")
        values = {}
        with self.block(f"struct {arguments}_type"):
            self.line("tl_first_block: vec3<i32>,")
            self.line(f"{ZERO}: u32,")
            for parameter, node in passed[len(definition.buffers) :]:
                field, is_bool = self.names.take(parameter.name), parameter.dtype.kind == "bool"
                self.line(f"{field}: {'u32' if is_bool else self.type_name(parameter.dtype)},")
                if isinstance(node, Buffer):
                    self._origins[node.data] = f"{arguments}.{field}"
                else:
                    values[node] = f"{arguments}.{field}{' != 0u' * is_bool}"
        self.line(
            f"@group(0) @binding({len(definition.buffers)}) var<uniform> {arguments}: {arguments}_type;"
        )
        return values

    def _array(self, buffer: Buffer) -> str:
        element = self.type_name(buffer.dtype)
        element = f"atomic<{element}>" if buffer.data in self._atomic else element
        if buffer.scope is Scope.GLOBAL:
            return f"array<{element}>"
        return f"array<{element}, {build.as_int(buffer.shape[0])}>" if buffer.shape else element

    # Statements

    def statement(self, node: Stmt) -> None:
        if self._notes_lines and node.span and node.span != self._noted:
            self._noted = node.span
            self.line(comment(f'#line {node.span.line} "{node.span.file}"'))  # WGSL has no directives.
        match node:
            case Allocate(buffer):
                if buffer.scope is not Scope.SHARED:
                    self.line(f"var {self.declare(buffer.data)}: {self._array(buffer)};")
            case Bind(var, value):
                self._let(var, self.expr(value))
            case BufferStore(buffer, indices, value) if buffer.data in self._atomic:
                self.line(f"{self._apply('atomicStore', AddressOf(buffer, indices), value).text};")
            case Atomic(op, buffer, indices, value, previous):
                self._let(previous, self._apply(_ATOMICS[op], AddressOf(buffer, indices), value).text)
            case For(var, start, stop, body):
                first, limit = self.expr(start), self.expr(stop)
                self.names.enter()
                name = self.declare(var)
                with self.block(f"for (var {name} = {first}; {name} < {limit}; {name}++)"):
                    self.statements(body)
                self.names.leave()
            case Section(name, body):
                self.line(comment(name))
                with self.block(""):
                    self.statements(body)
            case _:
                super().statement(node)

    def _let(self, var: Var | None, value: str) -> None:
        self.line(f"let {self.declare(var)} = {value};" if var else f"{value};")

    # Expressions

    def code(self, node: Expr) -> Code:
        if isinstance(node, BufferLoad) and node.buffer.data in self._atomic:
            return self._apply("atomicLoad", AddressOf(node.buffer, node.indices))
        return super().code(node)

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        return Code(self.name(buffer.data) + "".join(f"[{self.expr(index)}]" for index in indices))

    def constant(self, node: Const) -> Code:
        dtype = node.dtype
        if dtype.kind == "bool":
            text = str(bool(node.value)).lower()
        elif dtype.is_float:
            text = f"{np.float32(node.value)!s}f" if dtype == dtypes.float32 else f"{bits_of(node):#06x}u"
        elif dtype.kind == "uint":
            text = f"{node.value:#x}u" if node.value >= 1 << 16 else f"{node.value}u"
        else:
            text = f"i32({node.value})" if node.value == dtypes.int32.min_value else str(node.value)
        return Code(text, PREFIX if text.startswith("-") else ATOM)

    def _apply(self, function: str, *args: Expr) -> Code:
        # `f(a < b, c > d)` would read as a template.
        codes = [self.code(arg) for arg in args]
        texts = [
            code.within(SUM) if "<" in code.text and code is not codes[-1] else code.text for code in codes
        ]
        return Code(f"{function}({', '.join(texts)})")

    def _retyped(self, function: str, value: Expr, dtype: DType) -> Code:
        name = self.type_name(dtype)
        return (
            self.code(value)
            if name == self.type_name(value.dtype)
            else self._apply(function.format(name), value)
        )

    def cast(self, node: Cast) -> Code:
        op, source = f"to_{node.dtype}", node.value.dtype
        if has_helper(op, source):
            return self._apply(self.helpers.function(op, source), node.value)
        return self._retyped("{}", node.value, node.dtype)

    def select(self, node: Select) -> Code:
        return self._apply("select", node.if_false, node.if_true, node.condition)

    def call(self, node: Call) -> Code:
        op, args = node.op, node.args
        if (code := self.operator(node)) is not None:
            return code
        if args and has_helper(op, args[0].dtype):
            return self._apply(self.helpers.function(op, args[0].dtype), *args)
        match node:
            case Call("reinterpret", (value,)):
                return self._retyped("bitcast<{}>", value, node.dtype)
            case Call("try_exchange"):
                return Code(f"{self._apply('atomicCompareExchangeWeak', *args).text}.exchanged")
            case Call("origin", (Var() as data,)):
                return Code(self._origins[data])
        return self._apply(_BUILT_INS[op], *args)

    def operator(self, node: Call) -> Code | None:
        op = node.op
        if op in _PREFIXES:
            return Code(_PREFIXES[op] + self.code(node.args[0]).within(ATOM), PREFIX)
        if len(node.args) != 2:
            return None
        a, b = node.args
        for symbols, left, right, strength in (
            (_SUMS, SUM, PRODUCT, SUM),
            (_PRODUCTS, PRODUCT, PREFIX, PRODUCT),
            (_COMPARISONS, SUM, SUM, ORDER),
            (_BITWISE, PREFIX, PREFIX, _LOOSE),
            (_LOGICAL, _LOOSE if isinstance(a, Call) and a.op == op else ORDER, ORDER, _LOOSE),
        ):
            if op in symbols:
                return Code(
                    f"{self.code(a).within(left)} {symbols[op]} {self.code(b).within(right)}", strength
                )
        amount = build.as_int(b)
        if op.endswith("_masked"):
            return Code(
                f"{self.code(a).within(PREFIX)} {_SHIFTS[op[:3]]} {self.code(b).within(PREFIX)}", _LOOSE
            )
        if op in _SHIFTS and amount is not None and 0 <= amount < 32:
            return Code(f"{self.code(a).within(PREFIX)} {_SHIFTS[op]} {amount}u", _LOOSE)
        if op in _DIVISIONS and amount is not None and amount > 0:
            return Code(f"{self.code(a).within(PRODUCT)} {_DIVISIONS[op]} {self.expr(b)}", PRODUCT)
        return None
