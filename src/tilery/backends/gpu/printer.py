"""Legalised per-thread code as the source of any C-like GPU language."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilery.abi import KernelDefinition
from tilery.backends.cfamily.text import comment
from tilery.backends.gpu.dialect import Dialect
from tilery.backends.gpu.expressions import GpuExpressions, names_in
from tilery.backends.gpu.groups import launch_of
from tilery.backends.gpu.host.signature import Parameter, parameters
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.shared_memory import shared_bytes
from tilery.backends.stamps import stamp
from tilery.errors import Span
from tilery.ir import (
    Allocate,
    Atomic,
    Bind,
    Body,
    Buffer,
    BufferStore,
    Call,
    DeclBuffer,
    Evaluate,
    For,
    If,
    LoopKind,
    PointerType,
    Scope,
    Section,
    Stmt,
    Var,
    build,
)
from tilery.ir.traversal import free_vars

_ARRAY_ALIGNMENT = 16


class Listing(NamedTuple):
    text: str
    spans: tuple[Span | None, ...]  # for each line of the text, the user's line that it comes from


def symbol_in(dialect: Dialect, definition: KernelDefinition) -> str:
    name = definition.options.kernel_name
    is_free = names_in(dialect).take(name) == name
    return name if is_free else names_in(dialect).take(f"{name}_kernel")


class GpuPrinter(GpuExpressions):
    """A target overrides `header`, and whatever else differs in shape. It prints one source file."""

    def __init__(self, dialect: Dialect, model: GpuModel) -> None:
        super().__init__(dialect, model)
        self._spans: list[Span | None] = []
        self._quoted: Span | None = None

    # What a target supplies

    def header(self, definition: KernelDefinition, symbol: str) -> str:
        """All that stands before the parameters."""
        raise NotImplementedError

    def symbol(self, definition: KernelDefinition) -> str:
        return symbol_in(self.dialect, definition)

    def parameters(self, definition: KernelDefinition) -> list[str]:
        return [self.parameter(definition, *each) for each in parameters(definition)]

    def parameter(self, definition: KernelDefinition, parameter: Parameter, node: Buffer | Var) -> str:
        if isinstance(node, Var):
            return f"{self.type_name(parameter.dtype)} {self.declare(node)}"
        element, name = self.type_name(node.dtype), self.declare(node.data)
        # Accesses through a restricted pointer may be moved across a barrier.
        if definition.buffers[parameter.position].visibility == "read":
            return f"{self.pointer_type(f'const {element}', Scope.GLOBAL)} {self.dialect.restrict} {name}"
        return f"{self.pointer_type(element, Scope.GLOBAL)} {name}"

    def prologue(self) -> list[str]:
        """Lines that open the body of the function whose parameters were just listed."""
        return []

    def allocate(self, node: Allocate) -> None:
        buffer = node.buffer
        qualifier = self.dialect.shared_qualifier * (buffer.scope is Scope.SHARED)
        size = max(math.prod(build.static_ints(buffer.shape)), 1)
        array = f"{qualifier}{self.type_name(buffer.dtype)} {self.declare(buffer.data)}[{size}]"
        alignment = max(node.align_bytes, _ARRAY_ALIGNMENT if self.model.vector_bytes else 0)
        self.line(f"{array} {self.dialect.alignment.format(alignment)};" if alignment else f"{array};")

    # The file

    def listing(self, definitions: Sequence[KernelDefinition]) -> Listing:
        for definition in definitions:
            self.names.reserve(self.symbol(definition))
        for definition in definitions:
            self._kernel(definition)
        preludes = dict.fromkeys(launch_of(definition.body).prelude for definition in definitions)
        if any(preludes):  # There are no headers, so a user's text gets its integer types from here.
            for name in self.dialect.typedefs:
                self.helpers.named_type(name)
        parts = (self.dialect.preamble, self.helpers.source(), *preludes)
        head = "".join(f"{text.strip()}\n\n" for text in parts if text)
        return Listing(head + self.take().rstrip() + "\n", (None,) * head.count("\n") + tuple(self._spans))

    def line(self, text: str) -> None:
        before = len(self._lines)
        super().line(text)
        self._spans += [self.span] * (len(self._lines) - before + text.count("\n"))

    def _kernel(self, definition: KernelDefinition) -> None:
        launch = launch_of(definition.body)
        self.prints_line_directives = definition.options.debug_symbols
        self.names.enter()
        self.span = self._quoted = None
        self.line(stamp(definition, build.index(shared_bytes(definition.body)), has_threads=True))
        self.span = launch.span
        header, listed = self.header(definition, self.symbol(definition)), self.parameters(definition)
        separator = "\n        " if len(header) + len(", ".join(listed)) > 110 else ""
        with self.block(f"{header}({separator}{f',{separator or chr(32)}'.join(listed)})"):
            for text in self.prologue():
                self.line(text)
            used = free_vars(launch.body)
            indices = (*self.dialect.block_indices[: len(launch.block_vars)], *self.dialect.thread_indices)
            for var, text in zip(launch.block_vars + launch.thread_vars, indices, strict=True):
                if var in used:
                    self.line(f"const {self.type_name(var.dtype)} {self.declare(var)} = {text};")
            self.statements(launch.body)
        self.line("")
        self.names.leave()

    # Statements

    def statements(self, body: Body) -> None:
        self.declare_by_stores(body)
        super().statements(body)

    def statement(self, node: Stmt) -> None:
        match node:
            case Allocate(buffer) if buffer.scope is not Scope.VAR:
                self.allocate(node)
            case Allocate(buffer):
                if buffer.data not in self._declared_by_store:
                    self.line(f"{self.type_name(buffer.dtype)} {self.declare(buffer.data)};")
            case Bind(Var(_, PointerType(element, scope)) as var, value):
                pointee = self.type_name(element.dtype)
                text = self.address_as(value, pointee, scope).text
                self.line(f"{self.pointer_type(pointee, scope)} {self.declare(var)} = {text};")
            case Evaluate(Call("move", (to, source, size))):
                self.line(self.move(to, source, size))
            case Atomic():
                self.atomic(node)
            case Section():
                self._section(node)
            case For(kind=LoopKind.UNROLL):
                self.line("#pragma unroll")
                super().statement(node)
            case _:
                super().statement(node)

    def atomic(self, node: Atomic) -> None:
        """A relaxed operation between fences has any stronger order."""
        buffer = node.buffer
        arguments = f"&{self.element(buffer, node.indices).text}"
        arguments += "" if node.op == "load" else f", {self.exact(node.value)}"
        update = f"{self.helpers.atomic(node.op, buffer.dtype, buffer.scope)}({arguments})"
        if node.order in ("release", "acq_rel", "seq_cst"):
            self.line(self.dialect.fence)
        kept = node.previous and f"const {self.type_name(buffer.dtype)} {self.declare(node.previous)} = "
        self.line(f"{kept or ''}{update};")
        if node.order in ("consume", "acquire", "acq_rel", "seq_cst"):
            self.line(self.dialect.fence)

    def _section(self, node: Section) -> None:
        """The first section of a line of the user's quotes it."""
        is_new = self.span is not None and self.span != self._quoted and self.span.text
        self.line(comment(self.span.text if self.span and is_new else node.name.partition(" [")[0]))
        self._quoted = self.span
        if all(
            isinstance(each, For | If | BufferStore | Evaluate | DeclBuffer | Section) for each in node.body
        ):
            self.statements(node.body)
        else:
            with self.block(""):
                self.statements(node.body)
