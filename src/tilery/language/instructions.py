"""Emits the rows of the instruction table, with their operands converted and checked."""

from __future__ import annotations

from tilery import dtypes, ir
from tilery.ir import Expr, Scope, build
from tilery.ir.ptx import INSTRUCTIONS, Operand
from tilery.language.diagnostics import describe, here, mistake
from tilery.language.scalars import expression, integer, static_int
from tilery.language.tracer import Kind, Tracer, current


def in_kernel(what: str) -> tuple[Tracer, ir.Launch]:
    tracer = current(what)
    if tracer.launch is None:
        raise mistake(
            f"{what} is used outside T.Kernel",
            "move it inside `with T.Kernel(...)`, or after T.device_entry()",
        )
    return tracer, tracer.launch


def call(what: str, op: str, *args: object) -> ir.Call:
    """`what` is the user's name for it. An operand that is one of several words is given as that word."""
    row = INSTRUCTIONS[op]
    operands = tuple(_operand(what, *each) for each in zip(row.operands, args, strict=True))
    result = {"": dtypes.int32, "pred": dtypes.bool_, "b64": dtypes.uint64}[row.result]
    return ir.Call(op, operands, result, span=here())


def issue(what: str, op: str, *args: object) -> None:
    emit(what, call(what, op, *args))


def emit(what: str, effect: ir.Call) -> None:
    tracer, _ = in_kernel(what)
    if tracer.innermost(Kind.PARALLEL) and effect.op != "move_async":
        raise mistake(
            f"{what} acts once for each thread, so it cannot be inside T.Parallel",
            "move it out of the loop, or make the loop T.serial",
        )
    tracer.emit(ir.Evaluate(effect, span=here()))


def in_range(value: object, role: str, low: int, high: int, step: int = 1) -> Expr:
    """An int32, which is checked if it is known."""
    expr = integer(value, role)
    known = build.as_int(expr)
    if known is not None and (not low <= known <= high or known % step):
        kind = "a number" if step == 1 else f"a multiple of {step}"
        raise mistake(f"{role} cannot be {known}", f"pass {kind} from {low} to {high}")
    return build.cast(expr, dtypes.int32)


def count(value: object, role: str) -> int:
    """How many groups may stay pending."""
    in_range(value, role, 0, 63)
    return static_int(value, role)


def _operand(what: str, operand: Operand, value: object) -> Expr:
    role = f"the {operand.name} of {what}"
    if "|" in operand.kind:
        return build.const(operand.kind.split("|").index(str(value)), dtypes.int32)
    if operand.kind == "const":
        return build.const(static_int(value, role), dtypes.int32)
    if operand.kind == "b32":
        number = integer(value, role)
        return number if number.dtype.bits == 32 else build.cast(number, dtypes.int32)
    return shared_address(value, f"the operand `{operand.name}` of {what}")


def shared_address(value: object, role: str) -> Expr:
    address = expression(value, role)
    scope = address.ty.storage_scope if isinstance(address.ty, ir.PointerType) else Scope.SHARED
    is_element = isinstance(address, ir.BufferLoad) and address.buffer.scope is Scope.SHARED
    if address.dtype != dtypes.uint64 or scope != Scope.SHARED or is_element:
        raise mistake(
            f"{role} must point into shared memory, but is {describe(value)}",
            "pass S.ptr_to([i]) of a shared buffer, or what T.ptx.map_shared_rank gave",
        )
    return address
