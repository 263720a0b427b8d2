"""What a backward kernel is given, and which input each of its results belongs to."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilery.abi import Plan
from tilery.arrays import pytorch
from tilery.errors import ArgumentError
from tilery.ir import Buffer


class _Source(NamedTuple):
    """A parameter of the forward kernel, or its gradient."""

    position: int
    is_gradient: bool = False


@dataclass(frozen=True, slots=True)
class Backward:
    forward: Plan
    sources: list[_Source]  # one for each argument of the backward
    targets: list[int]  # for each of its results, the position of the input

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        plan = self.forward
        outputs = [output] if len(plan.outputs) == 1 else output
        values = dict(zip(plan.inputs + plan.outputs, (*inputs, *outputs), strict=True))
        needed = {
            source.position: values[source.position] for source in self.sources if not source.is_gradient
        }
        ctx.tensor_positions = [position for position, value in needed.items() if pytorch.is_tensor(value)]
        ctx.save_for_backward(*map(needed.pop, ctx.tensor_positions))
        ctx.scalars = needed

    def backward_with(self, run: Callable[..., Any]) -> Callable[..., Any]:
        plan = self.forward

        def backward(ctx: Any, *output_gradients: Any) -> tuple[Any, ...]:
            for position, is_needed in zip(plan.inputs, ctx.needs_input_grad, strict=False):
                if is_needed and position not in self.targets:
                    raise ArgumentError(
                        f"{plan.name}: {plan.params[position].name} requires grad, "
                        "but the backward kernel gives no gradient for it",
                        hint="detach it, or add an output to the backward kernel",
                    )
            gradients = dict(zip(plan.outputs, output_gradients, strict=True))
            saved = ctx.scalars | dict(zip(ctx.tensor_positions, ctx.saved_tensors, strict=True))
            result = run(
                *((gradients if each.is_gradient else saved)[each.position] for each in self.sources)
            )
            results = result if isinstance(result, tuple | list) else [result]
            if len(results) != len(self.targets):
                raise _wrong_results(plan, len(results))
            return tuple(map(dict(zip(self.targets, results, strict=True)).get, plan.inputs))

        return backward


def check_differentiable(plan: Plan) -> None:
    written = [plan.params[position].name for position in plan.inputs if position in plan.written]
    if written or not _floats(plan, plan.outputs):
        flaw = f"writes {written[0]} in place" if written else "returns no float tensor"
        raise ArgumentError(
            f"{plan.name} {flaw}, so PyTorch cannot differentiate it",
            hint="compile it with out_idx, so that it returns its results",
        )


def route_kernel(forward: Plan, backward: Plan) -> Backward:
    params = [backward.params[position] for position in backward.inputs]
    if any(position in backward.written for position in backward.inputs):
        raise ArgumentError(
            f"the backward kernel {backward.name} writes an argument in place, but must return its gradients",
            hint="compile it with out_idx",
        )
    sources = _sources(forward, [param.name for param in params])
    targets = _targets(forward, [backward.params[position].name for position in backward.outputs])
    pairs = [(param, source.position) for param, source in zip(params, sources, strict=True)]
    pairs += [(backward.params[own], other) for own, other in zip(backward.outputs, targets, strict=True)]
    for param, position in pairs:
        if _kind(param) != _kind(partner := forward.params[position]):
            raise ArgumentError(
                f"{param.name} of the backward kernel {backward.name} is {_kind(param)}, but goes with "
                f"{partner.name} of {forward.name}, which is {_kind(partner)}",
                hint=_usage(forward),
            )
    return Backward(forward, sources, targets)


def route_function(forward: Plan, backward: Callable[..., Any]) -> Backward:
    params = inspect.signature(backward).parameters.values()
    targets = _floats(forward, forward.inputs)
    if any(param.kind is param.VAR_POSITIONAL for param in params):
        return Backward(forward, _gradients(forward) + [_Source(at) for at in forward.inputs], targets)
    names = [
        each.name for each in params if each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty
    ]
    return Backward(forward, _sources(forward, names), targets)


def _sources(forward: Plan, names: list[str]) -> list[_Source]:
    """By name, if that leaves just enough arguments for the gradients. Else in order."""
    positions = {param.name: position for position, param in enumerate(forward.params)}
    gradients = _gradients(forward)
    others = [name for name in names if name not in positions]
    if len(others) == len(gradients):
        named = _named_for(forward, others, forward.outputs)
        rest = iter(gradients if named is None else [_Source(position, True) for position in named])
        return [_Source(positions[name]) if name in positions else next(rest) for name in names]
    offered = gradients + [_Source(position) for position in forward.inputs + forward.outputs]
    if not len(gradients) <= len(names) <= len(offered):
        raise ArgumentError(
            f"the backward of {forward.name} takes {len(names)} arguments, "
            f"but must take from {len(gradients)} to {len(offered)}",
            hint=_usage(forward),
        )
    return offered[: len(names)]


def _targets(forward: Plan, names: list[str]) -> list[int]:
    floats = _floats(forward, forward.inputs)
    if named := _named_for(forward, names, floats):
        return named
    if len(names) != len(floats):
        raise _wrong_results(forward, len(names))
    return floats


def _named_for(forward: Plan, names: list[str], candidates: Sequence[int]) -> list[int] | None:
    """The candidate of which each name says that it is the gradient, if all of them say so."""
    spellings = {
        pattern.format(forward.params[position].name): position
        for position in candidates
        for pattern in ("d{}", "d_{}", "grad_{}", "{}_grad")
    }
    found = [spellings[name] for name in names if name in spellings]
    return found if len(set(found)) == len(names) else None


def _gradients(forward: Plan) -> list[_Source]:
    return [_Source(position, True) for position in _floats(forward, forward.outputs)]


def _floats(plan: Plan, positions: Sequence[int]) -> list[int]:
    return [at for at in positions if isinstance(plan.params[at], Buffer) and plan.params[at].dtype.is_float]


def _kind(param: Any) -> str:
    return f"a {param.dtype} tensor of rank {len(param.shape)}" if isinstance(param, Buffer) else "a scalar"


def _wrong_results(forward: Plan, count: int) -> ArgumentError:
    return ArgumentError(
        f"the backward of {forward.name} returns {count} gradient{'s' * (count != 1)}, "
        f"but there are {len(_floats(forward, forward.inputs))} float inputs",
        hint=_usage(forward),
    )


def _usage(forward: Plan) -> str:
    def names(positions: Sequence[int], prefix: str = "") -> list[str]:
        return [prefix + forward.params[position].name for position in positions]

    takes = names(_floats(forward, forward.outputs), "d") + names(forward.inputs + forward.outputs)
    gives = names(_floats(forward, forward.inputs), "d")
    return f"have it take ({', '.join(takes)}), or those of them that it needs, and return {', '.join(gives)}"
