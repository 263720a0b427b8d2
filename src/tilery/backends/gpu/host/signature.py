"""The parameters of a GPU function. Its printer spells them out, and its launcher fills them in."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from tilery import dtypes
from tilery.abi import KernelDefinition
from tilery.dtypes import DType
from tilery.ir import AddressOf, Buffer, Call, PrimFunc, Var, build
from tilery.ir.traversal import walk

Kind = Literal["buffer", "extra", "tensor_map", "origin", "shape", "strides", "scalar"]

_REPORTS = "tl_reports"  # the "extra" buffer, which a pass adds after the launch's own


class Parameter(NamedTuple):
    kind: Kind
    name: str
    dtype: DType  # of the value; for memory, of its elements
    position: int  # among the launch's buffers; for a scalar, among its scalars
    axis: int = 0
    box: tuple[int, ...] = ()  # of a tensor map, outermost axis first
    swizzle: int = 0  # of a tensor map, in bytes


def tensor_maps(func: PrimFunc) -> list[tuple[Parameter, Call]]:
    """One for each distinct `tensor_map(address of a parameter's first element, swizzle, *box)` in `func`."""
    buffers = [param for param in func.params if isinstance(param, Buffer)]
    found = []
    for call in dict.fromkeys(
        node for node in walk(func) if isinstance(node, Call) and node.op == "tensor_map"
    ):
        address = call.args[0]
        assert isinstance(address, AddressOf)
        position = [buffer.data for buffer in buffers].index(address.buffer.data)
        swizzle, *box = build.static_ints(call.args[1:])
        name, dtype = f"{buffers[position].name}_map", buffers[position].dtype
        found.append((Parameter("tensor_map", name, dtype, position, 0, tuple(box), swizzle), call))
    return found


def parameters(definition: KernelDefinition, *, origins: bool = False) -> list[tuple[Parameter, Any]]:
    """Each parameter, with what it stands for in the body. All but memory are passed by value.

    Some APIs pass only whole buffers. With `origins`, an array whose strides may be negative comes with the
    number of elements that lie before its first.
    """
    buffers = [param for param in definition.body.params if isinstance(param, Buffer)]
    scalars = [param for param in definition.body.params if isinstance(param, Var)]
    found: list[tuple[Parameter, Any]] = []
    for position, buffer in enumerate(buffers):
        kind: Kind = "extra" if buffer.name == _REPORTS and buffer is buffers[-1] else "buffer"
        found.append((Parameter(kind, buffer.name, buffer.dtype, position), buffer))
    found += tensor_maps(definition.body) if definition.tensor_maps else ()
    found += [
        (Parameter("origin", f"{buffer.name}_origin", dtypes.int32, position), buffer)
        for position, buffer in enumerate(buffers)
        if origins and may_step_back(buffer)
    ]
    sizes: dict[Var, Parameter] = {}
    for position, buffer in enumerate(buffers):
        for kind in ("shape", "strides"):
            for axis, size in enumerate(getattr(buffer, kind) or ()):
                if isinstance(size, Var) and size not in scalars:
                    sizes.setdefault(size, Parameter(kind, size.name, size.dtype, position, axis))
    found += [(parameter, size) for size, parameter in sizes.items()]
    found += [
        (Parameter("scalar", var.name, var.dtype, position), var)
        for group in definition.scalars
        for position, var in enumerate(scalars)
        if var.dtype == group.dtype
    ]
    return found


def may_step_back(buffer: Buffer) -> bool:
    return any(stride is None or stride < 0 for stride in map(build.as_int, buffer.strides or ()))
