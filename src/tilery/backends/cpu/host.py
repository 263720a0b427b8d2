"""The host source of a CPU kernel: its launch plan as one C function, which needs no Python."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilery.abi import KernelDefinition
from tilery.abi.plan import AllocateOutput, CheckSize, Dispatch, Plan, ReadSize, Require
from tilery.backends.cfamily.printer import EQUALITY, PREFIX
from tilery.backends.cfamily.text import Names, comment, string_literal
from tilery.backends.cpu.device import symbol
from tilery.backends.cpu.fibers.text import Team, team_of
from tilery.backends.cpu.legalize import legalize_host
from tilery.backends.cpu.printer import CpuPrinter, dlpack_dtype
from tilery.backends.cpu.runtime.library import source
from tilery.backends.cpu.runtime.shim import ENTRY_SYMBOL
from tilery.backends.cpu.scratch import scratch_bytes
from tilery.backends.plan_text import tensor_text
from tilery.ir import Allocate, Assert, Buffer, Expr, Stmt, Var, build
from tilery.ir.storage import element_strides
from tilery.targets import CpuModel

_PREFIX = "tl_host_"


def emit_host(
    plan: Plan, definitions: Sequence[KernelDefinition], cpu: CpuModel, merged: Collection[int]
) -> str:
    """`merged` are the positions of parameters that repeat another, and so may overlap it."""
    printer = _HostPrinter(plan, definitions, cpu)
    for definition in definitions:
        printer.task(definition)
    printer.entry(merged)
    helpers = printer.helper_source().removeprefix("#include <stdint.h>\n\n")
    fibers = f"{source('fibers.h')}\n" * any(team_of(each.body) for each in definitions)
    return f"{source('entry.h')}\n{source('checks.h')}\n{fibers}{helpers}{printer.take()}"


class _HostPrinter(CpuPrinter):
    def __init__(self, plan: Plan, definitions: Sequence[KernelDefinition], cpu: CpuModel) -> None:
        super().__init__(cpu, _PREFIX, reserved=("DLTensor", "DLDataType", *map(symbol, definitions)))
        self._plan = plan
        self._definitions = definitions
        self._packed, self._block, self._services, self._status = map(
            self.names.take, ("arguments", "block", "services", "status")
        )
        self._tensors: dict[int, str] = {}
        self._scratch_slots = 0

    # Launches

    def task(self, definition: KernelDefinition) -> None:
        """Declare the launch's function, and wrap it as a task that unpacks its arguments."""
        name, names = symbol(definition), Names()
        buffers = [param for param in definition.body.params if isinstance(param, Buffer)]
        fields: list[tuple[str, str, int | None]] = []  # a pointer, or an array of that length
        for binding, buffer in zip(definition.buffers, buffers, strict=True):
            const = "const " if binding.visibility == "read" else ""
            fields.append((const + self.type_name(binding.dtype), names.take(binding.name), None))
            if binding.has_extended_meta:
                fields.append(
                    ("const int64_t", names.take(f"{binding.name}_meta"), 1 + 2 * len(buffer.shape))
                )
        for group in definition.scalars:
            fields.append(
                (f"const {self.type_name(group.dtype)}", names.take(f"{group.dtype}_scalars"), group.count)
            )

        self.line(f"void {name}({''.join(f'{kind} *, ' for kind, _, _ in fields)}const tl_block *);")
        self.line("")
        self.line(f"struct {_PREFIX}{name} {{")
        with self.indented():
            for kind, field, length in fields:
                self.line(f"{kind} *{field};" if length is None else f"{kind} {field}[{length}];")
        self.line("};")
        self.line("")
        with self.block(
            f"static void {_PREFIX}{name}_task(const void *{self._packed}, const tl_block *{self._block})"
        ):
            launch = self.names.take("launch")
            self.line(f"const struct {_PREFIX}{name} *{launch} = {self._packed};")
            self.line("#ifdef TL_EDITED")
            self.line(f"tl_enter_edit({self._block});")
            self.line("#endif")
            self.line(f"{name}({''.join(f'{launch}->{field}, ' for _, field, _ in fields)}{self._block});")
        self.line("")

    def _dispatch(self, step: Dispatch) -> None:
        definition = self._definitions[step.launch]
        name = symbol(definition)
        buffers = [argument for argument in step.arguments if isinstance(argument, Buffer)]
        scalars = [argument for argument in step.arguments if isinstance(argument, Var)]
        values = []
        for binding, buffer in zip(definition.buffers, buffers, strict=True):
            values.append(self.name(buffer.data))
            if binding.has_extended_meta:
                values.append(
                    self._braced((build.index(len(buffer.shape)), *buffer.shape, *element_strides(buffer)))
                )
        for group in definition.scalars:
            values.append(self._braced([var for var in scalars if var.dtype == group.dtype]))
        launch, grid = self.names.take(f"{name}_arguments"), self.names.take(f"{name}_grid")
        self.line(f"const struct {_PREFIX}{name} {launch} = {{{', '.join(values)}}};")
        self.line(
            f"const int64_t {grid}[3] = {self._braced((*step.grid, build.index(1), build.index(1))[:3])};"
        )
        scratch = self.expr(scratch_bytes(definition))
        for axis, size in enumerate(definition.options.cluster_dim or ()):
            if size > 1:
                problem = string_literal(
                    f"clusters of {size} blocks do not divide the grid along {'xyz'[axis]}"
                )
                failure = f"{self._services}->fail({self._services}, TL_STATUS_ASSERTION, 0, 0, {problem})"
                self._return_if(f"{grid}[{axis}] % {size}", failure)
        if team := team_of(definition.body):
            self._run_fibers(team, name, launch, grid, scratch)
        else:
            self._serve("parallel_for", f"{_PREFIX}{name}_task", f"&{launch}", grid, scratch)

    def _run_fibers(self, team: Team, name: str, launch: str, grid: str, scratch: str) -> None:
        places, variable = self.names.take(f"{name}_places"), self.names.take(f"{name}_team")
        self.line(f"static const tl_place {places}[] = {{")
        with self.indented():
            for place in team.places:
                self.line(f"{place},")
        self.line("};")
        sizes = f"{team.fibers}, {team.table_bytes}, {scratch}, {{{', '.join(map(str, team.cluster))}}}"
        fields = (
            f"{_PREFIX}{name}_task, &{launch}, {places}, {sizes}, {team.spans_grid:d}, {self._scratch_slots}"
        )
        self._scratch_slots += 1
        self.line(f"tl_team {variable} = {{{fields}}};")
        self._return_if(
            f"({self._status} = tl_run_fibers({self._services}, &{variable}, {grid}))", self._status
        )

    # The entry point

    def entry(self, merged: Collection[int]) -> None:
        plan = self._plan
        self.line(
            comment(f"{plan.name}({', '.join(plan.params[position].name for position in plan.inputs)})")
        )
        self.line('__attribute__((visibility("default")))')
        with self.block(
            f"int32_t {ENTRY_SYMBOL}(void *const *{self._packed}, tl_services *{self._services})"
        ):
            self.line(f"int32_t {self._status};")
            for slot, position in enumerate(plan.inputs):
                self._unpack(f"{self._packed}[{slot}]", position)
            self.statements(legalize_host(plan.checks))
            self._check_overlap([position for position in self._tensors if position not in merged])
            self.line("")
            self.statements(legalize_host(plan.body))
            self.line("return TL_STATUS_OK;")

    def _unpack(self, pointer: str, position: int) -> None:
        param = self._plan.params[position]
        kind = self.type_name(param.dtype)
        if isinstance(param, Var):
            self.line(f"const {kind} {self.declare(param)} = *(const {kind} *){pointer};")
            return
        name = self.declare(param.data)
        tensor = self._tensors[position] = self.names.take(f"{name}_tensor")
        self.line(f"const DLTensor *{tensor} = {pointer};")
        layout = f"(DLDataType){dlpack_dtype(param.dtype)}, {len(param.shape)}, {int(param.strides is None)}"
        self._refuse_if(f"!{self._services}->tensor_is({tensor}, {layout})", self._expectation(position))
        self.line(f"{kind} *{name} = tl_tensor_data({tensor});")

    def _check_overlap(self, positions: list[int]) -> None:
        modes = "".join("w" if position in self._plan.written else "r" for position in positions)
        if "w" in modes:
            tensors = self.names.take("tensors")
            self.line(
                f"const DLTensor *{tensors}[] = {{{', '.join(map(self._tensors.__getitem__, positions))}}};"
            )
            may_overlap = f'{self._services}->tensors_may_overlap({tensors}, "{modes}", {len(modes)})'
            self._refuse_if(
                f"!{self._services}->overlap_is_checked && {may_overlap}",
                "a tensor that is written must not overlap itself or another",
            )

    def statement(self, node: Stmt) -> None:
        match node:
            case ReadSize(var, position, measure, axis):
                tensor = self._tensors[position]
                size = (
                    f"{tensor}->shape[{axis}]"
                    if measure == "shape"
                    else f"tl_tensor_stride({tensor}, {axis})"
                )
                self.line(f"const {self.type_name(var.dtype)} {self.declare(var)} = {size};")
            case CheckSize(position, "shape", axis, expected):
                differs = (
                    f"{self._tensors[position]}->shape[{axis}] != {self.code(expected).within(EQUALITY + 1)}"
                )
                self._refuse_if(differs, self._expectation(position))
            case CheckSize(position, "strides", axis, expected):
                differs = f"!tl_tensor_has_stride({self._tensors[position]}, {axis}, {self.expr(expected)})"
                self._refuse_if(differs, self._expectation(position))
            case Require(condition, position, message):
                self._refuse_if(
                    f"!{self.code(condition).within(PREFIX)}", f"{self._expectation(position)}: {message}"
                )
            case Assert(condition, message):
                where = f"{string_literal(self.span.file)}, {self.span.line}" if self.span else "0, 0"
                reason = f"TL_STATUS_ASSERTION, {where}, {string_literal(message)}"
                self._return_if(
                    f"!{self.code(condition).within(PREFIX)}",
                    f"{self._services}->fail({self._services}, {reason})",
                )
            case AllocateOutput(buffer, position):
                self._allocate(buffer, "allocate", position)
            case Allocate(buffer):
                self._allocate(buffer, "scratch", self._scratch_slots)
                self._scratch_slots += 1
            case Dispatch():
                self._dispatch(node)
            case _:
                super().statement(node)

    def _allocate(self, buffer: Buffer, service: str, key: int) -> None:
        name = self.declare(buffer.data)
        tensor = self.names.take(f"{name}_tensor")
        shape, strides = (
            f"(int64_t[]){self._braced(sizes)}" if sizes else "0" for sizes in (buffer.shape, buffer.strides)
        )
        layout = f"{len(buffer.shape)}, {dlpack_dtype(buffer.dtype)}, {shape}, {strides}"
        self.line(f"DLTensor {tensor} = {{0, {{TL_DEVICE_CPU}}, {layout}}};")
        self._serve(service, str(key), f"&{tensor}")
        self.line(f"{self.type_name(buffer.dtype)} *{name} = {tensor}.data;")

    def _expectation(self, position: int) -> str:
        param = self._plan.params[position]
        assert isinstance(param, Buffer)
        return f"{param.name} must be {tensor_text(param)}"

    def _braced(self, values: Sequence[Expr]) -> str:
        return f"{{{', '.join(map(self.expr, values))}}}"

    def _serve(self, service: str, *arguments: str) -> None:
        call = f"{self._services}->{service}({self._services}, {', '.join(arguments)})"
        self._return_if(f"({self._status} = {call})", self._status)

    def _refuse_if(self, condition: str, message: str) -> None:
        self._return_if(condition, f"tl_refuse({self._services}, {string_literal(message)})")

    def _return_if(self, condition: str, status: str) -> None:
        self.line(f"if ({condition})")
        with self.indented():
            self.line(f"return {status};")
