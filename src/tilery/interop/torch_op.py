"""A kernel as a PyTorch custom operator. PyTorch is imported here only because the user has asked."""

from __future__ import annotations

import importlib
import itertools
import re
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Protocol, runtime_checkable

from tilery.abi import Artifact, Plan
from tilery.arrays import pytorch
from tilery.errors import ArgumentError, TargetError, TileryWarning
from tilery.interop.gradients import Backward, check_differentiable, route_function, route_kernel
from tilery.interop.shapes import fake_outputs
from tilery.ir import Buffer

_DEFAULT_NAMESPACE = "tilery"
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)


@runtime_checkable
class CompiledKernel(Protocol):
    artifact: Artifact

    def __call__(self, /, *args: Any) -> Any: ...


# By qualified name: what was registered, and its operator. An operator lasts as long as the process.
_registered: dict[str, tuple[Hashable, Any]] = {}


def as_torch_op(
    kernel: CompiledKernel, name: str, backward: CompiledKernel | Callable[..., Any] | None = None
) -> Any:
    """Register `kernel` as `torch.ops.NAMESPACE.NAME`, and give the `torch.library` operator.

    `name` is "namespace::name", or a name in the namespace "tilery". `backward` takes the gradient of each
    float output, and the inputs and outputs that it needs; it gives the gradient of each float input.
    """
    torch = _torch()
    plan, wanted = _plan_of(kernel), _qualified(name)
    route = None if backward is None else _route(plan, backward)
    identity = _identity(kernel), _identity(backward)
    for qualified in itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2))):
        if qualified not in _registered:
            break
        if _registered[qualified][0] == identity:
            return _registered[qualified][1]
    namespace, _, short = qualified.partition("::")
    if hasattr(getattr(torch.ops, namespace), short):
        raise ArgumentError(
            f"PyTorch has an operator called {qualified} already",
            hint='choose another name, or a namespace of your own, as in "my_library::name"',
        )
    if qualified != wanted:
        # Replacing it would change the earlier operator, and the graphs compiled from it, under their users.
        warnings.warn(
            f"{wanted} is another kernel's operator already, so this one is registered as {qualified}",
            TileryWarning,
            stacklevel=3,
        )
    op = _define(torch, kernel, qualified)
    if route is not None:
        run: Any = backward
        if isinstance(backward, CompiledKernel):
            run = as_torch_op(backward, f"{qualified}_backward")
        op.register_autograd(route.backward_with(run), setup_context=route.save)
    _registered[qualified] = identity, op
    return op


def _torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise TargetError(
            "as_torch_op needs PyTorch, which is not installed", hint="pip install torch"
        ) from None


def _plan_of(kernel: CompiledKernel) -> Plan:
    if not isinstance(kernel, CompiledKernel):
        raise ArgumentError(
            f"as_torch_op takes a compiled kernel, not an object of type {type(kernel).__name__}",
            hint="compile it first: a @tilery.jit function has .compile(...)",
        )
    if kernel.artifact.options.signature is not None:
        raise ArgumentError(
            "as_torch_op does not support kernels of index notation",
            hint="call the kernel from a function of your own under torch.library.custom_op",
        )
    return kernel.artifact.plan


def _qualified(name: object) -> str:
    parts = name.split("::") if isinstance(name, str) else []
    if not (1 <= len(parts) <= 2 and all(map(_IDENTIFIER.fullmatch, parts))):
        raise ArgumentError(
            f"{name!r} is not the name of an operator",
            hint='use letters, digits and underscores, as in "scale" or "my_library::scale"',
        )
    return "::".join([_DEFAULT_NAMESPACE, *parts][-2:])


def _route(plan: Plan, backward: object) -> Backward:
    check_differentiable(plan)
    if isinstance(backward, CompiledKernel):
        return route_kernel(plan, _plan_of(backward))
    if hasattr(backward, "get_tir") or not callable(backward):
        raise ArgumentError(
            f"backward must be a compiled kernel or a function, but is of type {type(backward).__name__}",
            hint="compile it first: a @tilery.jit function has .compile(...)",
        )
    return route_function(plan, backward)


def _identity(kernel: object) -> Hashable:
    if not isinstance(kernel, CompiledKernel):
        return id(kernel)  # The operator keeps it alive.
    artifact = kernel.artifact
    options = artifact.options
    return (
        artifact.kernel_source,
        artifact.host_source,
        artifact.func.script(),
        options.target,
        options.compile_flags,
    )


def _define(torch: Any, kernel: CompiledKernel, qualified: str) -> Any:
    plan = kernel.artifact.plan
    params = [plan.params[position] for position in plan.inputs]
    names = [param.name for param in params]
    if len(set(names)) < len(names) or not all(map(_IDENTIFIER.fullmatch, names)):
        names = [f"argument_{slot}" for slot in range(len(names))]
    mutated = [name for name, position in zip(names, plan.inputs, strict=True) if position in plan.written]
    # Autograd and the compiler hand over expanded and transposed tensors as a matter of course.
    packed = [
        isinstance(param, Buffer) and param.strides is None and name not in mutated
        for name, param in zip(names, params, strict=True)
    ]

    def run(*arguments: Any) -> Any:
        values = [
            value.contiguous() if packs else value for value, packs in zip(arguments, packed, strict=True)
        ]
        result = kernel(*values)
        outputs = [result] if len(plan.outputs) == 1 else result or []
        return _returned([each if pytorch.is_tensor(each) else pytorch.as_tensor(each) for each in outputs])

    op = torch.library.custom_op(qualified, run, mutates_args=mutated, schema=_schema(plan, names))
    op.register_fake(lambda *arguments: _returned(fake_outputs(torch, plan, arguments)))
    return op


def _returned(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _schema(plan: Plan, names: list[str]) -> str:
    declared = []
    for name, position in zip(names, plan.inputs, strict=True):
        param = plan.params[position]
        if isinstance(param, Buffer):
            kind = f"Tensor(a{position}!)" if position in plan.written else "Tensor"
        else:
            kind = "float" if param.dtype.is_float else "bool" if param.dtype.kind == "bool" else "SymInt"
        declared.append(f"{kind} {name}")
    returns = "Tensor" if len(plan.outputs) == 1 else f"({', '.join(['Tensor'] * len(plan.outputs))})"
    return f"({', '.join(declared)}) -> {returns}"
