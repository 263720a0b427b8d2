"""The part of a plan that reads the dynamic sizes from the arguments and checks every size."""

from __future__ import annotations

from typing import NamedTuple

from tilery.abi.plan import CheckSize, Measure, ReadSize, Require
from tilery.arith import simplify
from tilery.errors import CompileError
from tilery.ir import Bind, Body, Buffer, Call, Cast, Const, Expr, PrimFunc, Stmt, Var, build
from tilery.ir.traversal import free_vars


class _Place(NamedTuple):
    position: int
    measure: Measure
    axis: int


def plan_size_checks(func: PrimFunc, outputs: tuple[int, ...]) -> Body:
    """Bind every size variable of `func`, whose indices have been widened, and check all of its uses."""
    return _Solver(func, outputs).solve()


class _Solver:
    def __init__(self, func: PrimFunc, outputs: tuple[int, ...]) -> None:
        self._func = func
        tensors = {position: param for position, param in enumerate(func.params) if isinstance(param, Buffer)}
        self._inputs = {position: param for position, param in tensors.items() if position not in outputs}
        self._outputs = {position: tensors[position] for position in outputs}
        self._known = {param for param in func.params if isinstance(param, Var)}
        self._steps: list[Stmt] = []
        # Shapes come first, since a stride that is never used may be anything.
        measures: tuple[Measure, ...] = ("shape", "strides")
        self._unchecked = {
            _Place(position, measure, axis): size
            for measure in measures
            for position, buffer in self._inputs.items()
            for axis, size in enumerate(getattr(buffer, measure) or ())
        }

    def solve(self) -> Body:
        while self._bind_one_size():
            pass
        for buffer in self._outputs.values():
            self._choose_strides(buffer)
        for position, buffer in (self._inputs | self._outputs).items():
            self._refuse_unknown_sizes(buffer, position)
        self._steps += [CheckSize(*place, size) for place, size in self._unchecked.items()]
        for position, buffer in self._outputs.items():
            for size in buffer.shape + (buffer.strides or ()):
                if not isinstance(size, Const):
                    self._require_not_negative(size, position, "it would have a negative size or stride")
        return tuple(self._steps)

    def _bind_one_size(self) -> bool:
        def preference(item: tuple[_Place, Expr]) -> tuple[bool, bool]:
            return item[0].measure == "strides", not isinstance(item[1], Var)

        for place, size in sorted(self._unchecked.items(), key=preference):
            unknown = [var for var in free_vars(size) if var not in self._known]
            if len(unknown) == 1 and self._bind(unknown[0], place, size):
                self._known.add(unknown[0])
                return True
        return False

    def _bind(self, var: Var, place: _Place, size: Expr) -> bool:
        same = [other for other, expected in self._unchecked.items() if expected == size]
        if size is var and (place.measure == "shape" or same == [place]):
            self._steps.append(ReadSize(var, *place))
            del self._unchecked[place]
            return True
        if _invert(simplify(size), var, var) is None:
            return False
        value = _invert(
            simplify(size), var, self._first_used(same) if place.measure == "strides" else self._read(place)
        )
        assert value is not None
        self._steps.append(Bind(var, value))
        if place.measure == "shape":
            self._require_not_negative(var, place.position, f"its shape makes {var.name} negative")
        return True

    def _read(self, place: _Place) -> Var:
        var = build.var(f"{self._inputs[place.position].name}_{place.measure}_{place.axis}")
        self._steps.append(ReadSize(var, *place))
        return var

    def _first_used(self, places: list[_Place]) -> Expr:
        """The stride at the first of `places` where it matters."""
        value: Expr = self._read(places[-1])
        for place in reversed(places[:-1]):
            used = build.all_of(
                build.call("gt", self._read(_Place(place.position, "shape", axis)), int(axis == place.axis))
                for axis in range(len(self._inputs[place.position].shape))
            )
            value = build.select(used, self._read(place), value)
        return value

    def _choose_strides(self, output: Buffer) -> None:
        """Give an output's free strides the values that pack it in row-major order."""
        packed: Expr = build.index(1)
        for extent, stride in reversed(list(zip(output.shape, output.strides or (), strict=False))):
            if (
                isinstance(stride, Var)
                and stride not in self._known
                and stride not in free_vars(output.shape)
            ):
                self._steps.append(Bind(stride, simplify(packed)))
                self._known.add(stride)
            packed = build.call("max", packed, build.call("mul", stride, extent))

    def _refuse_unknown_sizes(self, buffer: Buffer, position: int) -> None:
        for var in free_vars(buffer.shape + (buffer.strides or ())):
            if var not in self._known:
                role = "output" if position in self._outputs else "parameter"
                raise CompileError(
                    f"the arguments do not determine the size {var.name} of the {role} {buffer.name}",
                    hint=f"use {var.name}, or an expression such as 2 * {var.name} + 1, as a size of "
                    "a tensor that the caller passes, or make it a scalar parameter",
                    span=buffer.span or self._func.span,
                )

    def _require_not_negative(self, size: Expr, position: int, message: str) -> None:
        condition = build.call("ge", size, 0)
        is_extent = any(
            isinstance(s, ReadSize) and s.var is size and s.measure == "shape" for s in self._steps
        )
        if not is_extent and not any(
            isinstance(s, Require) and s.condition == condition for s in self._steps
        ):
            self._steps.append(Require(condition, position, message))


def _invert(size: Expr, var: Var, value: Expr) -> Expr | None:
    """The `var` that makes `size` equal `value`, if any does. None when `size` cannot be undone."""
    match size:
        case Var():
            return build.cast(value, var.dtype) if size is var else None
        case Cast(inner):
            return _invert(inner, var, build.cast(value, inner.dtype))
        case Call(op, (left, right)) if var not in free_vars(right):
            undo = {"add": "sub", "sub": "add", "mul": "floordiv", "shl": "shr"}.get(op)
            return _invert(left, var, build.call(undo, value, right)) if undo else None
        case Call("add" | "mul" as op, (left, right)) if var not in free_vars(left):
            return _invert(Call(op, (right, left), size.dtype), var, value)
        case Call("sub", (left, right)) if var not in free_vars(left):
            return _invert(right, var, build.call("sub", left, value))
    return None
