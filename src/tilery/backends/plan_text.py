"""A launch plan and its expressions as text for people, in the syntax of Python."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilery import ir
from tilery.abi import KernelDefinition
from tilery.abi.plan import AllocateOutput, CheckSize, Dispatch, Plan, ReadSize, Require
from tilery.ir import Body, Buffer, Expr, Stmt, Var

# Each operator's symbol and binding strength.
_INFIX = {
    "or": ("or", 1),
    "and": ("and", 2),
    **{op: (symbol, 3) for op, symbol in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="))},
    "eq": ("==", 3),
    "ne": ("!=", 3),
    "add": ("+", 4),
    "sub": ("-", 4),
    "mul": ("*", 5),
    "div": ("/", 5),
    "floordiv": ("//", 5),
    "floormod": ("%", 5),
}


def expression_text(expr: Expr, within: int = 0) -> str:
    """Leaves out the casts that only widen an integer."""
    match expr:
        case Var(name):
            return name
        case ir.Const(value):
            return repr(value)
        case ir.Cast(value, dtype) if value.dtype.is_integer and dtype == "int64":
            return expression_text(value, within)
        case ir.Cast(value, dtype):
            return f"{dtype}({expression_text(value)})"
        case ir.Call(op, (left, right)) if op in _INFIX:
            symbol, strength = _INFIX[op]
            text = f"{expression_text(left, strength)} {symbol} {expression_text(right, strength + 1)}"
            return text if strength >= within else f"({text})"
        case ir.Call(op, args):
            return f"{op}({_listed(args)})"
        case ir.Select(condition, if_true, if_false):
            return f"select({_listed((condition, if_true, if_false))})"
    assert isinstance(expr, ir.BufferLoad), expr
    return f"{expr.buffer.name}[{_listed(expr.indices) or '()'}]"


def sizes_text(sizes: Sequence[Expr]) -> str:
    return f"({_listed(sizes)}{',' * (len(sizes) == 1)})"


def tensor_text(buffer: Buffer) -> str:
    tensor = f"tensor of dtype {buffer.dtype} and shape {sizes_text(buffer.shape)}"
    if buffer.strides is None:
        return f"a contiguous {tensor}"
    return f"a {tensor}, with strides {sizes_text(buffer.strides)}"


def print_plan(plan: Plan, definitions: Sequence[KernelDefinition]) -> str:
    inputs = [plan.params[position] for position in plan.inputs]
    lines = [
        f"check({param.name}, {param.dtype}, rank={len(param.shape)}, contiguous={param.strides is None})"
        if isinstance(param, Buffer)
        else f"check({param.name}, {param.dtype})"
        for param in inputs
    ]
    lines += _PlanPrinter(plan, definitions).body(plan.checks + plan.body)
    if plan.outputs:
        lines.append(f"return {', '.join(plan.params[position].name for position in plan.outputs)}")
    header = f"def {plan.name}({', '.join(param.name for param in inputs)}):\n"
    return header + "".join(f"    {line}\n" for line in lines)


def _listed(exprs: Sequence[Expr]) -> str:
    return ", ".join(map(expression_text, exprs))


class _PlanPrinter:
    def __init__(self, plan: Plan, definitions: Sequence[KernelDefinition]) -> None:
        self._names = [param.name for param in plan.params]
        self._definitions = definitions

    def body(self, body: Body) -> Iterator[str]:
        for step in body:
            match step:
                case ir.If(condition, then_body, else_body):
                    yield from self._nested(f"if {expression_text(condition)}", then_body)
                    yield from self._nested("else", else_body) if else_body else ()
                case ir.For(var, start, stop, inner):
                    yield from self._nested(f"for {var.name} in range({_listed((start, stop))})", inner)
                case ir.While(condition, inner):
                    yield from self._nested(f"while {expression_text(condition)}", inner)
                case _:
                    yield self._line(step)

    def _nested(self, header: str, body: Body) -> list[str]:
        return [f"{header}:", *(f"    {line}" for line in list(self.body(body)) or ["pass"])]

    def _line(self, step: Stmt) -> str:
        match step:
            case ReadSize(var, position, measure, axis):
                return f"{var.name} = {self._names[position]}.{measure}[{axis}]"
            case CheckSize(position, measure, axis, expected):
                return f"check({self._names[position]}.{measure}[{axis}] == {expression_text(expected, 4)})"
            case Require(condition):
                return f"check({expression_text(condition)})"
            case ir.Bind(var, value):
                return f"{var.name} = {expression_text(value)}"
            case ir.Assert(condition, message):
                return f"assert {expression_text(condition)}, {message!r}"
            case AllocateOutput(buffer) | ir.Allocate(buffer):
                strides = f", strides={sizes_text(buffer.strides)}" if buffer.strides else ""
                return f"{buffer.name} = allocate({sizes_text(buffer.shape)}, {buffer.dtype}{strides})"
            case ir.DeclBuffer(buffer):
                return f"{buffer.name} = view({buffer.data.name}, {sizes_text(buffer.shape)}, {buffer.dtype})"
            case Dispatch(launch, arguments, grid):
                definition = self._definitions[launch]
                passed = "".join(
                    f", {argument.name}" for argument in arguments if isinstance(argument, Buffer | Var)
                )
                shape = f"grid={sizes_text(grid)}, block={definition.block_dim}"
                return f"launch({definition.options.kernel_name}{passed}, {shape})"
        return type(step).__name__.lower()
