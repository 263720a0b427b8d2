"""The C interface of an exported kernel: its header, and the thin functions behind it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

from tilery.abi import Plan
from tilery.backends.cfamily.text import Names, comment, string_literal
from tilery.backends.cpu.legalize import legalize_host
from tilery.backends.cpu.printer import CpuPrinter, dlpack_dtype
from tilery.backends.plan_text import tensor_text
from tilery.ir import Bind, Buffer, Expr, Var, build
from tilery.ir.traversal import free_vars
from tilery.targets import CpuModel

# A parameter of the header must not have a name that C++, <complex.h> or the header itself has taken.
_TAKEN = "I DLTensor DLDataType DLDevice catch class delete export friend namespace new operator private"
_TAKEN += " protected public template this throw typename using virtual xor"


class Interface(NamedTuple):
    header: str
    source: str


def source(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def emit_interface(name: str, plan: Plan, cpu: CpuModel, *, sizes_outputs: bool) -> Interface:
    """`name` is ASCII. A kernel that `sizes_outputs` as it runs cannot be given memory beforehand."""
    printer = _ApiPrinter(plan, cpu)
    prefix = f"tilery_{name}"
    printer.signature(cpu)
    if not sizes_outputs:
        printer.with_pointers(prefix)
        printer.with_tensors(f"{prefix}_dl")
    printer.forward(
        "Run it, and ask for the outputs' memory. Each input, in order, points at a DLTensor or a scalar.",
        f"int {prefix}_call(void *const *inputs, tilery_allocator *allocate, void *context)",
        "return tl_export_call(inputs, allocate, context);",
    )
    printer.forward(
        "Why this thread's last call failed.",
        f"const char *{prefix}_error(void)",
        "return tl_export_error();",
    )
    printer.forward(
        "How many threads later calls use. 0, the default, means TILERY_NUM_THREADS, else every core.",
        f"void {prefix}_set_threads(int threads)",
        "tl_export_set_threads(threads);",
    )
    for symbol in dict.fromkeys((name, "main")):
        printer.line(
            f"TL_PUBLIC int __tvm_ffi_{symbol}(void *self, const void *args, int32_t count, void *result) "
            "{ return tl_export_ffi(args, count, result); }"
        )
    header = Template(source("header.h.in")).substitute(
        name=name,
        prefix=prefix,
        processor=" ".join([cpu.arch, *sorted(cpu.features)]),
        parameters="\n".join(f" *   {_describe(plan, position)}" for position in range(len(plan.params))),
        functions="\n\n".join(printer.declarations),
    )
    preamble = '#include "export.h"\n\ntypedef tl_allocator tilery_allocator;\n'
    return Interface(header, f"{preamble}{printer.helper_source()}\n{printer.take()}")


def _describe(plan: Plan, position: int) -> str:
    param = plan.params[position]
    if isinstance(param, Var):
        text = f"a scalar of dtype {param.dtype}"
    else:
        use = "an output" if position in plan.outputs else "written" if position in plan.written else "read"
        text = f"{tensor_text(param)}; {use}"
    return comment(f"{position}  {param.name}: {text}").removeprefix("/* ").removesuffix(" */")


class _ApiPrinter(CpuPrinter):
    def __init__(self, plan: Plan, cpu: CpuModel) -> None:
        super().__init__(cpu, "tl_api_")
        self.declarations: list[str] = []
        self._plan = plan
        self._written = {*plan.written, *plan.outputs}

    def signature(self, cpu: CpuModel) -> None:
        plan = self._plan
        self.line("static const tl_parameter tl_parameters[] = {")
        for position, param in enumerate(plan.params):
            rank = len(param.shape) if isinstance(param, Buffer) else -1
            output = plan.outputs.index(position) + 1 if position in plan.outputs else 0
            fields = (
                string_literal(param.name),
                dlpack_dtype(param.dtype),
                rank,
                int(position in self._written),
                output,
            )
            self.line(f"    {{{', '.join(map(str, fields))}}},")
        self.line("};")
        features = string_literal(f" {' '.join(sorted(cpu.features))} ")
        counts = f"{len(plan.params)}, {len(plan.outputs)}"
        self.line(
            f"const tl_signature tl_exported = {{{string_literal(plan.name)}, {features}, {counts}, "
            "tl_parameters};"
        )
        self.line("")

    def with_pointers(self, symbol: str) -> None:
        params = self._plan.params
        buffers = [param for param in params if isinstance(param, Buffer)]
        extents = tuple(size for buffer in buffers for size in buffer.shape + (buffer.strides or ()))
        sizes = [var for var in free_vars(extents) if var not in params]
        parameters = self._parameters(as_tensors=False) + [self._scalar(var) for var in sizes]
        purpose = "Run it on plain memory. A float of 16 or 8 bits is held as its bits."
        if sizes:
            purpose += " The dynamic sizes come last."
        with self.block(self._declare(purpose, f"int {symbol}({', '.join(parameters) or 'void'})")):
            self._fill([self._tensor(each) if isinstance(each, Buffer) else each for each in params])
        self.line("")

    def with_tensors(self, symbol: str) -> None:
        parameters = ", ".join(self._parameters(as_tensors=True)) or "void"
        purpose = "Run it on DLPack tensors, whose dtypes, shapes and strides it checks."
        with self.block(self._declare(purpose, f"int {symbol}({parameters})")):
            params = self._plan.params
            self._fill([self.name(each.data) if isinstance(each, Buffer) else each for each in params])
        self.line("")

    def forward(self, purpose: str, prototype: str, statement: str) -> None:
        with self.block(self._declare(purpose, prototype)):
            self.line(statement)
        self.line("")

    def _declare(self, purpose: str, prototype: str) -> str:
        self.declarations.append(f"{comment(purpose)}\n{prototype};")
        return f"TL_PUBLIC {prototype}"

    def _parameters(self, *, as_tensors: bool) -> list[str]:
        self.names = Names(tuple(_TAKEN.split()))
        parameters = []
        for position, param in enumerate(self._plan.params):
            if isinstance(param, Var):
                parameters.append(self._scalar(param))
                continue
            const = "" if position in self._written else "const "
            kind = "const DLTensor" if as_tensors else const + self.type_name(param.dtype)
            parameters.append(f"{kind} *{self.declare(param.data)}")
        return parameters

    def _scalar(self, var: Var) -> str:
        return f"{self.type_name(var.dtype)} {self.declare(var)}"

    def _tensor(self, buffer: Buffer) -> str:
        shape = self._sizes(f"{buffer.name}_extent", buffer.shape)
        strides = self._sizes(f"{buffer.name}_stride", buffer.strides or ())
        name, data = self.names.take(f"{buffer.name}_tensor"), self.name(buffer.data)
        layout = f"{len(buffer.shape)}, {dlpack_dtype(buffer.dtype)}, {shape}, {strides}"
        self.line(f"DLTensor {name} = {{(void *){data}, {{TL_DEVICE_CPU}}, {layout}}};")
        return f"&{name}"

    def _sizes(self, name: str, sizes: Sequence[Expr]) -> str:
        binds = tuple(Bind(build.var(name, size.dtype), size) for size in sizes)
        self.statements(legalize_host(binds))
        return f"(int64_t[]){{{', '.join(self.name(bind.var) for bind in binds)}}}" if sizes else "0"

    def _fill(self, arguments: Sequence[str | Var]) -> None:
        pointers = [each if isinstance(each, str) else f"&{self.name(each)}" for each in arguments]
        listed = ", ".join(f"(void *){pointer}" for pointer in pointers)
        self.line(f"return tl_export_fill((void *[]){{{listed or 0}}});")
