"""The device source of a CPU kernel: one C function per launch, which runs one block."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.abi import KernelDefinition
from tilery.backends.cfamily.printer import PREFIX, Code
from tilery.backends.cfamily.text import Names, comment, identifier, string_literal
from tilery.backends.cpu import debugging
from tilery.backends.cpu.fibers import text as fiber_text
from tilery.backends.cpu.printer import CpuPrinter
from tilery.backends.cpu.scratch import place_tiles, scratch_bytes
from tilery.backends.stamps import stamp
from tilery.errors import Span
from tilery.ir import (
    Allocate,
    Assert,
    Atomic,
    Bind,
    Body,
    Buffer,
    Call,
    Evaluate,
    Expr,
    For,
    Launch,
    LoopKind,
    PointerType,
    PrimFunc,
    Print,
    Scope,
    Section,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import memory_written, prints
from tilery.ir.intrinsics import INTRINSICS
from tilery.ir.traversal import free_vars, walk
from tilery.targets.cpu import CpuModel

BLOCK_DECLARATION = """\
#include <stdint.h>

#ifndef TL_BLOCK
#define TL_BLOCK
typedef struct tl_block {
    int64_t index[3];
    char *scratch;
    void (*fail)(int32_t kind, const char *file, int32_t line, const char *message);
} tl_block;
#endif
"""

# A function of ours with one of these names would capture the calls that the C compiler makes.
_LIBRARY_NAMES = {"memcpy", "memmove", "memset", "rint", "rintf", "fabs", "fabsf"}
# And one with these would clash with <stdio.h>, which printing needs.
_LIBRARY_NAMES |= {"remove", "rename", "rewind", "getc", "putc", "puts", "putchar", "getline", "sscanf"}
_LIBRARY_NAMES |= {op + suffix for op in INTRINSICS for suffix in ("", "f")}
# Enough that counting takes few of the instructions of a loop that asks to be unrolled.
_UNROLLED_STEPS = 4


def symbol(definition: KernelDefinition) -> str:
    name = identifier(definition.options.kernel_name)
    return f"{name}_kernel" if name in _LIBRARY_NAMES else name


def emit_device(definitions: Sequence[KernelDefinition], cpu: CpuModel) -> str:
    printer = _DevicePrinter(cpu, tuple(map(symbol, definitions)))
    for definition in definitions:
        printer.kernel(definition)
    launches = [node for each in definitions for node in each.body.body if isinstance(node, Launch)]
    preludes = "".join(f"{text}\n\n" for text in dict.fromkeys(launch.prelude for launch in launches) if text)
    helpers = printer.helper_source().removeprefix("#include <stdint.h>\n\n")
    helpers += debugging.PRINT_SUPPORT * any(map(prints, launches))
    helpers += fiber_text.SUPPORT * any(fiber_text.team_of(each.body) for each in definitions)
    helpers += debugging.BREAKABLE_SUPPORT * printer.prints_line_directives
    return f"{BLOCK_DECLARATION}\n{preludes}{helpers}{printer.take()}".rstrip() + "\n"


def _is_variable(var: Var) -> bool:
    """Whether `var` is the memory of a mutable scalar, which is a plain C variable."""
    return isinstance(var.type, PointerType) and var.type.storage_scope == Scope.VAR


class _DevicePrinter(CpuPrinter):
    def __init__(self, cpu: CpuModel, symbols: tuple[str, ...]) -> None:
        super().__init__(cpu, reserved=("block", *symbols))
        self._offsets: dict[Var, Expr] = {}
        self._scratch_bytes: Expr = build.index(0)
        self._section_names = Names(symbols)
        self._section_prefix = "tl_"
        self._sections: dict[Section, str] = {}
        self._by_reference: set[Var] = set()
        self._accessed: Buffer | None = None
        self._breakable: Span | None = None  # the line that the current body can stop at already

    def kernel(self, definition: KernelDefinition) -> None:
        func: PrimFunc = definition.body
        (launch,) = (node for node in func.body if isinstance(node, Launch))
        self.prints_line_directives = definition.options.debug_symbols
        # A profile then says whose section it shows.
        self._section_prefix = f"tl_{symbol(definition)}_" if self.prints_line_directives else "tl_"
        self._offsets, self._scratch_bytes = place_tiles(func)
        # Inner ones first, since C wants a function defined before it is called.
        self._define_sections(launch.body)
        self.names.enter()
        parameters, known = self._parameters(definition)
        known |= {var: f"block->index[{axis}]" for axis, var in enumerate(launch.block_vars)}
        self.span = None
        self.line(stamp(definition, scratch_bytes(definition)))
        self.span = launch.span
        with self.block(f"void {symbol(definition)}({', '.join(parameters)})"):
            used = free_vars(launch.body)
            for var, text in known.items():
                if var in used:
                    self.line(f"const {self.type_name(var.dtype)} {self.declare(var)} = {text};")
            self.statements(launch.body)
        self.line("")
        self.names.leave()

    def _parameters(self, definition: KernelDefinition) -> tuple[list[str], dict[Var, str]]:
        """The signature, and where to read each scalar and size from."""
        buffers = [param for param in definition.body.params if isinstance(param, Buffer)]
        scalars = [param for param in definition.body.params if isinstance(param, Var)]
        parameters: list[str] = []
        known: dict[Var, str] = {}
        # Accesses through a restricted pointer may be moved across an acquire or a release.
        is_ordered = any(
            isinstance(node, Atomic) and node.order != "relaxed" for node in walk(definition.body)
        )
        for binding, buffer in zip(definition.buffers, buffers, strict=True):
            name = self.declare(buffer.data)
            const = "const " if binding.visibility == "read" else ""
            qualifier = "" if is_ordered and not const else "restrict "
            parameters.append(f"{const}{self.type_name(binding.dtype)} *{qualifier}{name}")
            if binding.has_extended_meta:
                meta = self.names.take(f"{name}_meta")
                parameters.append(f"const int64_t *{meta}")
                for position, size in enumerate(buffer.shape + (buffer.strides or ()), start=1):
                    if isinstance(size, Var):
                        known.setdefault(size, f"{meta}[{position}]")
        for group in definition.scalars:
            name = self.names.take(f"{group.dtype}_scalars")
            parameters.append(f"const {self.type_name(group.dtype)} *{name}")
            members = [var for var in scalars if var.dtype == group.dtype]
            known |= {var: f"{name}[{position}]" for position, var in enumerate(members)}
        return [*parameters, "const tl_block *block"], known

    # Sections

    def _define_sections(self, body: Body) -> None:
        pending = [node for node in walk(body) if isinstance(node, Section)]
        inner = {each for node in pending for each in walk(node.body) if isinstance(each, Section)}
        for node in pending:
            if node not in inner:
                self._define_sections(node.body)
                self._define_section(node)

    def _define_section(self, node: Section) -> None:
        name = self._sections[node] = self._section_prefix + self._section_names.take(node.name)
        written = memory_written(node)
        self.names.enter()
        parameters = [self._section_parameter(var, var in written) for var in free_vars(node)]
        parameters += ["const tl_block *block"] * self._needs_block(node)
        self._by_reference = {var for var in free_vars(node) if var in written}
        self.span = node.span
        if node.span and node.span.text:
            self.line(comment(node.span.text))
        with self.block(f"static void {name}({', '.join(parameters) or 'void'})"):
            self.statements(node.body)
        self.line("")
        self._by_reference = set()
        self.names.leave()

    def _section_parameter(self, var: Var, is_written: bool) -> str:
        dtype = var.type.element.dtype if isinstance(var.type, PointerType) else var.dtype
        if isinstance(var.type, PointerType) and (is_written or not _is_variable(var)):
            return f"{'' if is_written else 'const '}{self.type_name(dtype)} *restrict {self.declare(var)}"
        return f"{self.type_name(dtype)} {self.declare(var)}"

    def _needs_block(self, section: Section) -> bool:
        return any(
            isinstance(node, Assert)
            or (isinstance(node, Call) and node.op == "check_index")
            or (isinstance(node, Allocate) and node.buffer.data in self._offsets)
            for node in walk(section)
        )

    def _call_section(self, node: Section) -> None:
        written = memory_written(node)
        arguments = [
            ("&" if var in written else "") + self._variable(var).text
            if _is_variable(var)
            else self.name(var)
            for var in free_vars(node)
        ]
        self.line(f"{self._sections[node]}({', '.join(arguments + ['block'] * self._needs_block(node))});")

    # Statements

    def statements(self, body: Body) -> None:
        self.declare_by_stores(body)
        outer, self._breakable = self._breakable, self.span
        super().statements(body)
        self._breakable = outer

    def statement(self, node: Stmt) -> None:
        if self.prints_line_directives and self.span != self._breakable:
            self._breakable = self.span
            self.line(debugging.BREAKABLE)
        match node:
            case Allocate(buffer) if buffer.data in self._declared_by_store:
                pass
            case Bind(Var(_, PointerType(element)) as var, Call("reinterpret", (address,))):
                pointer, text = f"{self.type_name(element.dtype)} *", self.code(address).within(PREFIX)
                self.line(f"{pointer}{self.declare(var)} = ({pointer}){text};")
            case For(kind=LoopKind.UNROLL) if not any(isinstance(each, For) for each in walk(node.body)):
                self.line(f"#pragma GCC unroll {_UNROLLED_STEPS}")
                super().statement(node)
            case Section():
                self._call_section(node)
            case Allocate(buffer):
                self._allocate(buffer)
            case Atomic(op, buffer, indices, value, previous, order):
                cell = f"&{self.element(buffer, indices).text}"
                update = self.apply(
                    f"atomic_{op}", buffer.dtype, cell, value, f"__ATOMIC_{order.upper()}"
                ).text
                kept = f"const {self.type_name(buffer.dtype)} {self.declare(previous)} = " if previous else ""
                self.line(f"{kept}{update};")
            case Evaluate(Call("fiber_start" | "fiber_stop")):
                pass  # They describe the launch to the host.
            case Evaluate(Call(op, args)) if op.startswith("barrier_"):
                self.line(f"tl_{op.removesuffix('_each')}({', '.join(map(self.expr, args))});")
            case Evaluate(Call("move", args)):
                self.line(f"__builtin_memcpy({', '.join(map(self.expr, args))});")
            case Print():
                self.line(debugging.print_statement(node, self.expr))
            case Assert(condition, message):
                failed = self.code(condition).within(PREFIX)
                self.line(f"if (!{failed}) block->fail(2, {self._where()}, {string_literal(message)});")
            case _:
                super().statement(node)

    def _allocate(self, buffer: Buffer) -> None:
        element, name = self.type_name(buffer.dtype), self.declare(buffer.data)
        if buffer.data in self._offsets:
            offset = self.expr(self._offsets[buffer.data])
            self.line(f"{element} *{name} = ({element} *)(block->scratch + {offset});")
        elif _is_variable(buffer.data):
            self.line(f"{element} {name};")
        else:
            self.line(f"{element} {name}[{max(math.prod(build.static_ints(buffer.shape)), 1)}];")

    def _where(self) -> str:
        return f"{string_literal(self.span.file)}, {self.span.line}" if self.span else '"", 0'

    # Expressions

    def _variable(self, var: Var) -> Code:
        return Code(f"*{self.name(var)}", PREFIX) if var in self._by_reference else Code(self.name(var))

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Code:
        if _is_variable(buffer.data):
            return self._variable(buffer.data)
        outer, self._accessed = self._accessed, buffer
        code = super().element(buffer, indices)
        self._accessed = outer
        return code

    def intrinsic(self, node: Call) -> Code:
        if node.op == "neighbour":  # The blocks of a cluster have their scratch memories side by side.
            address, ranks = (self.code(arg).within(PREFIX) for arg in node.args)
            return Code(f"((char *){address} + {ranks} * {self.expr(self._scratch_bytes)})")
        if node.op != "check_index":
            return super().intrinsic(node)
        assert self._accessed is not None
        size = self.expr(node.args[1])
        message = f"an index is out of range for {self._accessed.name}, along an axis of size {size}"
        return self.apply(node.op, node.dtype, *node.args, "block", self._where(), string_literal(message))
