"""The usual call on a GPU: PyTorch tensors that are laid out as those of an earlier call were.

That call was checked, and its allocations and launches were recorded. Only the addresses can differ now,
and the scalars that the host merely passes on.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilery.abi.plan import Dispatch
from tilery.arrays import dense, pytorch
from tilery.arrays.dlpack import Unusable
from tilery.arrays.scalars import to_scalar
from tilery.backends.gpu.host import views
from tilery.backends.gpu.host.driver import Call, TensorMapArgument, activity
from tilery.backends.gpu.host.executable import GpuExecutable, Trace
from tilery.backends.gpu.host.views import DeviceView, Place
from tilery.dtypes import DType, float32, int32
from tilery.ir import Node, Var
from tilery.ir.traversal import free_vars, rewrite, walk

_MAX_RECORDINGS = 256
_NUMBERS = (int, float, bool)


class _Recording(NamedTuple):
    """A slot counts the call's tensors, and then its allocations."""

    place: Place
    module: Any
    device: Any  # PyTorch's
    disjoint: list[tuple[int, int, int, int]]  # two slots that must not overlap, each with its bytes
    allocations: list[tuple[Any, Any, Any]]  # shape, strides and dtype
    launches: list[tuple[Call, list[tuple[int, int]]]]  # with the slot of each argument that is an address
    outputs: list[int]


class Replayer:
    def __init__(self, executable: GpuExecutable) -> None:
        self._executable = executable
        self._recordings: dict[Hashable, _Recording] = {}
        self._tensor_types: tuple[type, ...] = ()
        self._passed_on, self._scalar_places = _scalars_passed_on(executable)
        self._misalignment = executable.program.alignment - 1

    def __call__(self, *args: Any) -> Any:
        """The call's result, or NotImplemented before anything has run."""
        if not self._recordings:
            return NotImplemented
        try:
            key, addresses = self._describe(args)
            place, module, device, disjoint, allocations, launches, outputs = self._recordings[key]
            scalars = {at: _scalar(args[at], dtype) for at, dtype in self._passed_on.items()}
        except (KeyError, RuntimeError, Unusable):
            return NotImplemented
        for address in addresses:
            if not address or address & self._misalignment:
                return NotImplemented
        for a, a_bytes, b, b_bytes in disjoint:
            if -a_bytes < addresses[a] - addresses[b] < b_bytes:
                return NotImplemented
        first, empty = len(addresses), sys.modules["torch"].empty_strided
        made = [empty(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in allocations]
        addresses += [tensor.data_ptr() for tensor in made]
        with (driver := self._executable.find_driver(place)):
            activity.driver = driver
            for (entry, grid, recorded), pointers in launches:
                arguments = recorded.copy()
                for position, slot in pointers:
                    given, address = recorded[position], addresses[slot]
                    is_map = type(given) is TensorMapArgument
                    arguments[position] = given.at(address) if is_map else address
                for position, at in self._scalar_places[entry.symbol]:
                    arguments[position] = scalars[at]
                module.launch(driver, Call(entry, grid, arguments))
        return (
            made[outputs[0] - first]
            if len(outputs) == 1
            else [made[slot - first] for slot in outputs] or None
        )

    def _describe(self, args: Sequence[Any]) -> tuple[Hashable, list[int]]:
        """Raises `KeyError` for an argument that only the careful path takes."""
        key: list[Hashable] = []
        addresses = []
        for at, arg in enumerate(args):
            kind = type(arg)
            if at in self._passed_on and kind in _NUMBERS:
                key.append(None)
            elif kind in self._tensor_types:
                key.append((arg.shape, arg.stride(), arg.dtype, arg.device, arg.is_neg()))
                key.append(arg.requires_grad and pytorch.loses_gradient(arg))
                addresses.append(arg.data_ptr())
            elif kind is int:
                key.append(arg)
            elif kind is float or kind is bool:
                key.append(repr(arg))
            else:
                raise KeyError(kind)
        return tuple(key), addresses

    def run_and_record(self, args: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Run on checked `inputs`, and keep the steps if a later call can repeat them."""
        outputs = self._executable.run(inputs, dense.new_array, trace := Trace())
        self._record(args, inputs, trace)
        return outputs

    def _record(self, args: Sequence[Any], inputs: Sequence[Any], trace: Trace) -> None:
        given = [(arg, view) for arg, view in zip(args, inputs, strict=True) if pytorch.is_tensor(arg)]
        is_direct = all(
            isinstance(view, DeviceView) and view.owner is arg and view.size for arg, view in given
        )
        if not (given and is_direct and trace.is_repeatable):
            return
        torch = sys.modules["torch"]
        self._tensor_types = torch.Tensor, torch.nn.Parameter
        try:
            key, _ = self._describe(args)
        except KeyError:
            return
        tensors = [view for _, view in given]
        slots = {id(view): slot for slot, view in enumerate([*tensors, *trace.allocations])}
        plan = self._executable.plan
        written = [
            slots[id(view)] for at, view in zip(plan.inputs, inputs, strict=True) if at in plan.written
        ]
        sizes = [views.span_of(view)[1] for view in tensors]
        if len(self._recordings) >= _MAX_RECORDINGS:
            self._recordings.clear()
        self._recordings[key] = _Recording(
            tensors[0].place,
            self._executable.module(self._executable.find_driver(tensors[0].place)),
            tensors[0].owner.device,
            [(a, sizes[a], b, sizes[b]) for a in written for b in range(len(tensors)) if a != b],
            [(view.shape, view.owner.stride(), view.owner.dtype) for view in trace.allocations],
            [
                # A tensor that the kernel never touches has no slot, and any address will do for it.
                (
                    _without_arrays(call),
                    [(position, slots.get(id(view), 0)) for position, view in passed.items()],
                )
                for call, passed in trace.launches
            ],
            [slots[id(view)] for view in trace.outputs],
        )


def _scalars_passed_on(
    executable: GpuExecutable,
) -> tuple[dict[int, DType], dict[str, list[tuple[int, int]]]]:
    """The dtypes of the inputs that only launches use; and for each entry, which parameter takes which."""

    def without_scalars(node: Node) -> Node:
        if not isinstance(node, Dispatch):
            return node
        return replace(node, arguments=tuple(each for each in node.arguments if not isinstance(each, Var)))

    plan, entries = executable.plan, executable.program.entries
    used = free_vars((*plan.checks, *rewrite(plan.body, without_scalars)))
    inputs = (plan.params[position] for position in plan.inputs)
    slots = {param: at for at, param in enumerate(inputs) if isinstance(param, Var) and param not in used}
    places = {
        entries[step.launch].symbol: [
            (at, slots[each])
            for at, each in enumerate(step.arguments)
            if isinstance(each, Var) and each in slots
        ]
        for step in walk(plan.body)
        if isinstance(step, Dispatch)
    }
    return {at: param.dtype for param, at in slots.items()}, places


def _scalar(value: Any, dtype: DType) -> Any:
    """Raises `Unusable`."""
    if type(value) is float and dtype is float32 and abs(value) <= 3e38:
        return np.float32(value)
    if type(value) is int and dtype is int32 and abs(value) < 2**31:
        return np.int32(value)
    return to_scalar(value, dtype)[()]


def _without_arrays(call: Call) -> Call:
    """A recording must not keep the caller's memory alive."""
    arguments = [each.at(0) if type(each) is TensorMapArgument else each for each in call.arguments]
    return Call(call.entry, call.grid, arguments)
