"""A whole function as a script."""

from __future__ import annotations

from tilery.ir import nodes
from tilery.ir.nodes import Body, Buffer, PrimFunc, PrimType, Scope, Var
from tilery.ir.printer.statements import StatementPrinter, has_own_type, is_plain
from tilery.ir.printer.writer import INDENT, call_text, dtype_text, identifier, quoted, type_text
from tilery.ir.traversal import free_vars, walk

# Raise it when an older reader would refuse or misread what the front end's IR prints as.
SCRIPT_VERSION = 2
VERSION_COMMENT = "# Tilery script, version "


def print_function(func: PrimFunc) -> str:
    printer = StatementPrinter(func)
    printer.line(f"{VERSION_COMMENT}{SCRIPT_VERSION}")
    printer.line("import tilery.language as T")
    printer.line("")
    is_ordinary = _is_ordinary(func)
    outputs = [func.params[position] for position in func.outputs] if is_ordinary else []
    inputs = [param for param in func.params if param not in outputs]

    # Annotations are evaluated ahead of the function, so what they use needs a name there.
    shared = free_vars(tuple(size for param in inputs for size in _sizes(param)))
    shared.update({param: None for param in inputs if isinstance(param, Var) and not _is_number(param)})
    for var in shared:
        name = printer.define(var)
        if _is_number(var) and var.dtype.is_integer:
            dtype = () if var.dtype == "int32" else (dtype_text(var.dtype),)
            printer.line(f"{name} = {call_text('T.dynamic', quoted(name), *dtype)}")
        else:
            printer.line(f"{name} = {call_text('T.ir.var', quoted(name), type_text(var.type))}")
        if var not in inputs:
            printer.symbols.add(name)
    names = [printer.names.get(param) or printer.define(param) for param in inputs]
    annotations = [
        printer.names[param] if param in shared else _annotation(printer, param) for param in inputs
    ]
    if printer.lines[-1]:
        printer.line("")

    printer.line("")
    explicit = call_text("T.ir.function", quoted(func.name), outputs=func.outputs or None)
    printer.line("@T.prim_func" if is_ordinary else f"@{explicit}")
    parameters = "".join(f"\n{INDENT}{name}: {text}," for name, text in zip(names, annotations, strict=True))
    signature = f"def {identifier(func.name)}({parameters}\n)" if names else f"def {identifier(func.name)}()"
    with printer.block(signature):
        for output in func.params[len(inputs) :]:
            assert isinstance(output, Buffer)
            text = call_text("T.empty", printer.sizes(output.shape), dtype=dtype_text(output.dtype))
            printer.line(f"{printer.define(output)} = {text}")
        if func.pass_configs:
            printer.line(f"T.annotate_pass_configs({dict(func.pass_configs)!r})")
        if func.compile_flags:
            printer.line(f"T.annotate_compile_flags({list(func.compile_flags)!r})")
        printer.statements(func.body)
        if outputs:
            printer.line(f"return {', '.join(printer.names[output] for output in outputs)}")
    return "\n".join(printer.lines) + "\n"


def _sizes(param: Buffer | Var) -> tuple[nodes.Expr, ...]:
    return param.shape + (param.strides or ()) if isinstance(param, Buffer) else ()


def _is_number(var: Var) -> bool:
    return isinstance(var.type, PrimType) and var.dtype.lanes == 1


def _annotation(printer: StatementPrinter, param: Buffer | Var) -> str:
    if isinstance(param, Var):
        return dtype_text(param.dtype)
    layout = printer.layout(param)
    if not is_plain(param):
        return call_text(
            "T.ir.tensor", **layout, pointer=None if has_own_type(param) else type_text(param.data.type)
        )
    if param.strides is None:
        return call_text("T.Tensor", layout["shape"], layout["dtype"])
    return call_text("T.StridedTensor", layout["shape"], layout["strides"], layout["dtype"])


def _is_ordinary(func: PrimFunc) -> bool:
    """Whether T.prim_func, T.empty and `return` can give `func`."""
    input_count = len(func.params) - len(func.outputs)
    inputs, outputs = func.params[:input_count], func.params[input_count:]
    known = free_vars(inputs)
    return (
        identifier(func.name) == func.name
        and all(position >= input_count for position in func.outputs)
        and all(is_plain(param) for param in func.params if isinstance(param, Buffer))
        and all(isinstance(output, Buffer) and output.strides is None for output in outputs)
        and all(var in known for output in outputs for var in free_vars(_sizes(output)))
        and (_only_launches_write(func.body) or not any(isinstance(n, nodes.Launch) for n in walk(func.body)))
    )


def _only_launches_write(body: Body) -> bool:
    for statement in body:
        match statement:
            case nodes.If(_, then_body, else_body):
                is_allowed = _only_launches_write(then_body + else_body)
            case nodes.For(body=inner) | nodes.While(body=inner):
                is_allowed = _only_launches_write(inner)
            case nodes.Allocate(buffer):
                is_allowed = buffer.scope is Scope.GLOBAL
            case _:
                is_allowed = not isinstance(
                    statement, nodes.BufferStore | nodes.Atomic | nodes.Evaluate | nodes.Section
                )
        if not is_allowed:
            return False
    return True
