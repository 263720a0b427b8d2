"""Runs a launch plan in Python, on any device. Its size checks word the errors of every target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tilery import ir
from tilery.abi.plan import AllocateOutput, CheckSize, Dispatch, Measure, Plan, ReadSize, Require
from tilery.backends.plan_text import sizes_text
from tilery.errors import ArgumentError, KernelError, Span
from tilery.ir import Body, Buffer, Expr, Stmt, Var, build, evaluate
from tilery.ir.traversal import free_vars

Sizes = tuple[int, ...]


class Array(Protocol):
    """What the executor needs to know of an argument. Strides are in bytes."""

    @property
    def shape(self) -> Sizes: ...
    @property
    def strides(self) -> Sizes: ...
    @property
    def itemsize(self) -> int: ...


class Device(Protocol):
    def allocate(self, buffer: Buffer, shape: Sizes, strides: Sizes | None, *, is_output: bool) -> Any:
        """An array of undefined contents. `strides` count elements."""

    def read(self, array: Any, buffer: Buffer, offset: int) -> NDArray[Any]:
        """The element of `buffer`'s dtype that lies `offset` elements from the start of `array`."""

    def launch(self, index: int, arguments: list[Any], grid: Sizes) -> None: ...


def check_sizes(plan: Plan, inputs: Sequence[Any]) -> None:
    """Raise an `ArgumentError` unless the shapes and strides of `inputs`, whose ranks are right, fit."""
    _Run(plan, inputs, None).body(plan.checks)


def execute(plan: Plan, inputs: Sequence[Any], device: Device) -> list[Any]:
    """Run the whole plan, and give its outputs."""
    run = _Run(plan, inputs, device)
    run.body(plan.checks + plan.body)
    return [run.arguments[position] for position in plan.outputs]


def assertion_error(message: str, span: Span | None) -> KernelError:
    return KernelError(f"assertion failed: {message}".removesuffix(": "), kind="assertion", span=span)


class _Run:
    def __init__(self, plan: Plan, inputs: Sequence[Any], device: Device | None) -> None:
        self.arguments = dict(zip(plan.inputs, inputs, strict=True))
        self._plan = plan
        self._device = device
        self._values: dict[Var, Any] = {}  # a scalar for each value, and an array for each buffer's data
        for position, argument in self.arguments.items():
            param = plan.params[position]
            self._values[param.data if isinstance(param, Buffer) else param] = argument

    def body(self, body: Body) -> Stmt | None:
        """Gives the `Break` or `Continue` that ended it early."""
        for step in body:
            if (jump := self._step(step)) is not None:
                return jump
        return None

    def _step(self, step: Stmt) -> Stmt | None:
        match step:
            case ReadSize(var, position, measure, axis):
                self._values[var] = np.int64(_measure(self.arguments[position], measure)[axis])
            case CheckSize(position, measure, axis, expected):
                array = self.arguments[position]
                matters = measure == "shape" or (array.shape[axis] > 1 and 0 not in array.shape)
                if matters and _measure(array, measure)[axis] != self._int(expected):
                    raise self._mismatch(position, measure)
            case Require(condition, position, message):
                if not self._value(condition):
                    raise self._mismatch(position, "shape", message)
            case ir.Bind(var, value):
                self._values[var] = self._value(value)
            case ir.Assert(condition, message):
                if not self._value(condition):
                    raise assertion_error(message, step.span)
            case AllocateOutput(buffer, position):
                self.arguments[position] = self._allocate(buffer, is_output=True)
            case ir.Allocate(buffer):
                self._allocate(buffer, is_output=False)
            case Dispatch(launch, arguments, grid):
                assert self._device is not None
                values = [self._value(each.data if isinstance(each, Buffer) else each) for each in arguments]
                if min(extents := self._ints(grid)) > 0:
                    self._device.launch(launch, values, extents)
            case ir.If(condition, then_body, else_body):
                return self.body(then_body if self._value(condition) else else_body)
            case ir.For(var, start, stop, body):
                for index in range(self._int(start), self._int(stop)):
                    self._values[var] = var.dtype.numpy.type(index)
                    if isinstance(self.body(body), ir.Break):
                        break
            case ir.While(condition, body):
                while self._value(condition) and not isinstance(self.body(body), ir.Break):
                    pass
            case ir.Break() | ir.Continue():
                return step
            case _:
                assert isinstance(step, ir.DeclBuffer), step
        return None

    def _allocate(self, buffer: Buffer, *, is_output: bool) -> Any:
        assert self._device is not None
        strides = None if buffer.strides is None else self._ints(buffer.strides)
        array = self._device.allocate(buffer, self._ints(buffer.shape), strides, is_output=is_output)
        self._values[buffer.data] = array
        return array

    def _int(self, expr: Expr) -> int:
        return int(expr.value if isinstance(expr, ir.Const) else self._value(expr))

    def _ints(self, exprs: Sequence[Expr]) -> Sizes:
        return tuple(map(self._int, exprs))

    def _value(self, expr: Expr) -> Any:
        match expr:
            case Var():
                return self._values[expr]
            case ir.Const():
                return build.as_array(expr)
            case ir.Call(op, args):
                return evaluate.apply(op, [self._value(arg) for arg in args], expr.dtype)
            case ir.Cast(value):
                return evaluate.convert(self._value(value), expr.dtype)
            case ir.Select(condition, if_true, if_false):
                return self._value(if_true if self._value(condition) else if_false)
        assert isinstance(expr, ir.BufferLoad), expr
        return self._load(expr.buffer, self._ints(expr.indices))

    def _load(self, buffer: Buffer, indices: Sizes) -> NDArray[Any]:
        assert self._device is not None
        offset = 0
        for axis, (index, extent) in enumerate(zip(indices, self._ints(buffer.shape), strict=True)):
            if not 0 <= index < extent:
                return np.zeros((), buffer.dtype.numpy)
            offset = (
                offset + index * self._int(buffer.strides[axis])
                if buffer.strides
                else offset * extent + index
            )
        return self._device.read(self._values[buffer.data], buffer, offset)

    def _mismatch(self, position: int, measure: Measure, reason: str | None = None) -> ArgumentError:
        buffer = self._plan.params[position]
        sizes: tuple[Expr, ...] = getattr(buffer, measure)
        expected = f"{measure} {sizes_text(sizes)}"
        origins = {step.var: step.position for step in self._plan.checks if isinstance(step, ReadSize)}
        known = [var for var in free_vars(sizes) if var in self._values]
        if known:
            expected += f" with {', '.join(self._describe(var, origins, position) for var in known)}"
        if position not in self.arguments:
            return ArgumentError(f"{self._plan.name}: the output {buffer.name} has {expected}, so {reason}")
        came = _measure(self.arguments[position], measure)
        message = f"{self._plan.name}: {buffer.name} must have {expected}, but has {measure} {came}"
        return ArgumentError(
            f"{message}: {reason}" if reason else message,
            hint="strides count elements; declare one with T.dynamic to accept any"
            if measure == "strides"
            else None,
        )

    def _describe(self, var: Var, origins: Mapping[Var, int], blamed: int) -> str:
        text = f"{var.name} = {self._int(var)}"
        origin = origins.get(var, blamed)
        return text if origin == blamed else f"{text} (from {self._plan.params[origin].name})"


def _measure(array: Array, measure: Measure) -> Sizes:
    return array.shape if measure == "shape" else tuple(stride // array.itemsize for stride in array.strides)
