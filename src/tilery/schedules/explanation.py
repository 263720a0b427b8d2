"""`explain`: which rule a dense program takes, and the tile program that it becomes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilery.abi.signature import Operand, Signature
from tilery.dtypes import DType, int32
from tilery.errors import CompileError
from tilery.ir import Buffer, Launch, PrimFunc, Var, build
from tilery.ir.traversal import free_vars, walk
from tilery.ir.verifier import verify
from tilery.notation import parse
from tilery.notation.dense import loop_nest
from tilery.notation.lowering import value_type
from tilery.passes.widen_indices import widen_indices
from tilery.schedules.readable import with_plain_indices
from tilery.schedules.scheduler import schedule
from tilery.targets import Target, TargetLike

# A program of several kernels goes by the rule of its heaviest.
_BY_WEIGHT = ("matmul", "low_batch_gemv", "gemv", "fallback", "reduction", "transpose", "elementwise")


@dataclass(frozen=True)
class Schedule:
    """Printed, it is a Python file that defines `program`, with the choices in comments."""

    rule: str
    values: Mapping[str, Any]
    program: PrimFunc
    target: Target
    kernels: tuple[tuple[str, Mapping[str, Any]], ...]  # the rule and the values of each, in order
    notes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"The default schedule for {self.target}"]
        for rule, values in self.kernels:
            lines.append(f"{rule}: {', '.join(f'{name}={value}' for name, value in values.items())}")
        comments = "".join(f"# {line}\n" for text in (*lines, *self.notes) for line in text.splitlines())
        version, _, script = self.program.script().partition("\n")
        return f"{version}\n{comments}{script}"

    def __repr__(self) -> str:
        return f"<Schedule {self.rule} {dict(self.values)} on {self.target}>"


def explain(program: Any, target: TargetLike = "auto", *, dtype: Any = "float32") -> Schedule:
    """The default schedule of a `@T.prim_func` without `T.Kernel`, or of a line of dense index notation.

    `dtype` is that of the operands of index notation, whose result becomes the last parameter.
    """
    chosen = Target(target)
    if isinstance(program, str):
        func = _nest_of(program, DType(dtype))
    else:
        func = verify(_plain_function(program))
    wide = widen_indices(func)
    scheduled = schedule(wide, chosen)
    sizes = {
        new: build.var(old.name, int32) if isinstance(program, str) else old
        for old, new in zip(_sizes(func), _sizes(wide), strict=True)
        if old is not new or isinstance(program, str)
    }
    sizes = {new: old for new, old in sizes.items() if old.dtype == int32}
    main = min(scheduled.choices, key=lambda choice: _BY_WEIGHT.index(choice.rule))
    kernels = tuple((choice.rule, choice.values) for choice in scheduled.choices)
    tiled = verify(with_plain_indices(scheduled.func, sizes))
    return Schedule(main.rule, main.values, tiled, chosen, kernels, tuple(scheduled.notes))


def _sizes(func: PrimFunc) -> list[Var]:
    buffers = [param for param in func.params if isinstance(param, Buffer)]
    return list(free_vars(tuple(size for each in buffers for size in each.shape + (each.strides or ()))))


def _plain_function(program: Any) -> PrimFunc:
    func = program.entry() if hasattr(program, "entry") else program
    if not isinstance(func, PrimFunc):
        raise CompileError(
            f"explain takes a prim_func or index notation, not one of type {type(program).__name__}",
            hint="pass a function decorated with @T.prim_func; of a @tilery.jit function, pass .get_tir(...)",
        )
    if any(isinstance(node, Launch) for node in walk(func)):
        raise CompileError(
            f"{func.name} is a tile program already, so it takes no default schedule",
            hint="pass plain loops without T.Kernel",
            span=func.span,
        )
    return func


def _nest_of(text: str, dtype: DType) -> PrimFunc:
    assignment = parse(text)
    operands = tuple(
        Operand(name, rank, "dense", dtype.numpy.name, "int32") for name, rank in assignment.operands.items()
    )
    result = assignment.result
    described = Operand(result.name, len(result.indices), "dense", value_type(text, operands).name, "int32")
    func = loop_nest(Signature(text, operands, described, gives_tensor=False))
    return replace(func, params=tuple(param for param in func.params if isinstance(param, Buffer)))
