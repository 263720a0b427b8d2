"""The outputs of a call that PyTorch only traces, whose sizes may be symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilery.abi import Plan
from tilery.abi.plan import ReadSize
from tilery.errors import ArgumentError
from tilery.ir import Bind, Buffer, Call, Cast, Const, Expr, Select, Var, evaluate

# What works on symbols as it does on the IR's int64. Any other operator makes its operands concrete.
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    "floordiv": lambda a, b: 0 if b == 0 else a // b,
    "floormod": lambda a, b: 0 if b == 0 else a % b,
}


def fake_outputs(torch: Any, plan: Plan, arguments: Sequence[Any]) -> list[Any]:
    """Extents are left for the real call to check, so that tracing adds no guards on them."""
    given = dict(zip(plan.inputs, arguments, strict=True))
    sizes = _Sizes(torch)
    devices = []
    for position, value in given.items():
        param = plan.params[position]
        if isinstance(param, Var):
            sizes.values[param] = value
        else:
            _check_type(plan, param, value)
            devices.append(value.device)
    for step in plan.checks:
        match step:
            case ReadSize(var, position, measure, axis):
                tensor = given[position]
                sizes.values[var] = tensor.shape[axis] if measure == "shape" else tensor.stride(axis)
            case Bind(var, value):
                sizes.values[var] = sizes.of(value)
    outputs = []
    for position in plan.outputs:
        output = plan.params[position]
        assert isinstance(output, Buffer)
        shape = list(map(sizes.of, output.shape))
        options = {"dtype": output.dtype.as_torch(), "device": devices[0] if devices else "cpu"}
        if output.strides is None:
            outputs.append(torch.empty(shape, **options))
        else:
            outputs.append(torch.empty_strided(shape, list(map(sizes.of, output.strides)), **options))
    return outputs


def _check_type(plan: Plan, param: Buffer, tensor: Any) -> None:
    if tensor.dtype != param.dtype.as_torch() or tensor.ndim != len(param.shape):
        raise ArgumentError(
            f"{plan.name}: {param.name} must have dtype {param.dtype} and rank {len(param.shape)}, "
            f"but has dtype {tensor.dtype} and rank {tensor.ndim}"
        )


class _Sizes:
    def __init__(self, torch: Any) -> None:
        self.values: dict[Var, Any] = {}
        self._symbolic = _SYMBOLIC | {"min": torch.sym_min, "max": torch.sym_max}

    def of(self, size: Expr) -> Any:
        match size:
            case Var():
                return self.values[size]
            case Const(value):
                return value
            case Select(condition, if_true, if_false):
                return self.of(if_true if self.of(condition) else if_false)
            case Cast(value) if value.dtype.is_integer and size.dtype.is_integer and size.dtype.bits >= 32:
                return self.of(value)
            case Cast(value):
                return evaluate.convert(self._concrete(value), size.dtype).item()
            case Call(op, args) if op in self._symbolic and args[0].dtype.is_integer:
                return self._symbolic[op](*map(self.of, args))
        assert isinstance(size, Call), size
        return evaluate.apply(size.op, list(map(self._concrete, size.args)), size.dtype).item()

    def _concrete(self, size: Expr) -> Any:
        kind = float if size.dtype.is_float else bool if size.dtype.kind == "bool" else int
        return np.asarray(kind(self.of(size)), size.dtype.numpy)
