"""The two styles of a `@tilery.jit` function, and how each turns a call into a program."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from tilery.arrays import dense, places
from tilery.arrays.dlpack import Unusable
from tilery.errors import ArgumentError, CompileError
from tilery.ir import PrimFunc
from tilery.jit.keys import key_of
from tilery.language import eager, source
from tilery.language.declarations import TensorType
from tilery.language.diagnostics import describe
from tilery.language.eager import Source
from tilery.language.program import TracedFunction
from tilery.language.scalars import as_int
from tilery.language.tracer import NotTracingError


class Request(NamedTuple):
    """A call, understood."""

    key: Hashable  # equal for calls that give the same program
    trace: Callable[[], PrimFunc]
    arguments: Mapping[str, Any] = {}  # the run-time ones
    sources: Sequence[Source] = ()  # of the constants that were read from those
    constants: Mapping[str, int] = {}


class NotAFactory(Exception):
    """A function that might have been a factory turned out to build a kernel itself."""


def _bind(style: Factory | Eager, args: Any, kwargs: Any, optional: Sequence[str] = ()) -> dict[str, Any]:
    """The arguments by name, with defaults. Those named in `optional` may be missing."""
    hint = f"its parameters are ({', '.join(style.signature.parameters)})"
    try:
        bound = style.signature.bind_partial(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"{style.name}: {error}", hint=hint) from None
    bound.apply_defaults()
    for name in style.signature.parameters:
        if name not in bound.arguments and name not in optional:
            raise ArgumentError(f"{style.name} is missing its argument {name}", hint=hint)
    return bound.arguments


class Factory:
    """Plain Python that returns a prim_func."""

    run_time_names: tuple[str, ...] = ()

    def __init__(self, function: Callable[..., Any], fallback: Eager | None = None) -> None:
        self.function = function
        self.fallback = fallback
        self.signature = inspect.signature(function)
        self.name: str = getattr(function, "__name__", "the factory")
        inner = inspect.unwrap(function)
        self._scope = source.annotation_scope(inner) if isinstance(inner, FunctionType) else {}
        self._code = inner.__code__ if isinstance(inner, FunctionType) else None

    def request(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, runs: bool) -> Request:
        return Request(key_of(_bind(self, args, kwargs)), lambda: self._trace(args, kwargs))

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PrimFunc:
        try:
            with source.inheriting(self._code, self._scope):
                program = self.function(*args, **kwargs)
        except NotTracingError:
            if self.fallback is None:
                raise
            raise NotAFactory from None
        if not isinstance(program, PrimFunc):
            raise CompileError(
                f"{self.name} must return a @T.prim_func, but returned {describe(program)}",
                hint="end it with `return main`, where main is decorated with @T.prim_func; "
                "or make it the kernel itself, with `with T.Kernel(...)` in its body",
                span=source.span_of(self._code) if self._code else None,
            )
        self.fallback = None
        return program


class Eager:
    """A function that is itself the kernel."""

    def __init__(self, traced: TracedFunction, out_idx: Any) -> None:
        self._traced = traced
        self.name = traced.function.__name__
        self.run_time_names = eager.run_time_parameters(traced)
        outputs = set()
        if out_idx is not None and not _calls(traced.tree, "empty"):
            with suppress(IndexError, TypeError):  # `compile` reports a bad out_idx.
                positions = out_idx if isinstance(out_idx, Sequence) else [out_idx]
                outputs = {self.run_time_names[position] for position in positions}
        self.signature = traced.signature.replace(
            parameters=[each for each in traced.signature.parameters.values() if each.name not in outputs]
        )
        self._sources: dict[Hashable, dict[str, Source]] = {}

    def request(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, runs: bool) -> Request:
        parameters = self.signature.parameters
        takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        extra = {name: value for name, value in kwargs.items() if name not in parameters}
        own = kwargs if takes_any_keyword else {name: kwargs[name] for name in kwargs if name in parameters}
        given = _bind(self, args, own, () if runs else self.run_time_names)
        arguments = {name: value for name, value in given.items() if name in self.run_time_names}
        static = {name: value for name, value in given.items() if name not in arguments}
        static_key = key_of(static)
        if static_key not in self._sources:
            self._sources[static_key] = eager.find_sources(self._traced, static)
        sources = self._sources[static_key]
        if takes_any_keyword:
            extra = {name: value for name, value in extra.items() if name in sources}
        constants = {name: self._given_constant(name, value, sources) for name, value in extra.items()}
        read = {name: place for name, place in sources.items() if name not in constants}
        constants |= {name: self._read_constant(name, place, arguments) for name, place in read.items()}
        return Request(
            (static_key, frozenset(constants.items())),
            lambda: eager.specialise(self._traced, static, constants),
            arguments,
            tuple(read.values()),
            constants,
        )

    def _given_constant(self, name: str, value: object, sources: Mapping[str, Source]) -> int:
        known = as_int(value)
        if known is not None:
            return known
        if name in sources:
            raise ArgumentError(
                f"the constant {name} of {self.name} must be an int, but is {describe(value)}"
            )
        raise eager.unknown_keyword(self._traced, name)

    def _read_constant(self, name: str, place: Source, arguments: Mapping[str, Any]) -> int:
        if place.parameter not in arguments:
            raise ArgumentError(
                f"{self.name} needs a value for the constant {name}",
                hint=f"pass {name}=..., or pass the tensor {place.parameter}, which supplies it",
            )
        value = arguments[place.parameter]
        try:
            rank = len(value.shape) if hasattr(value, "shape") else dense.view(value).ndim
            is_declared = isinstance(value, TensorType)
            if rank + (is_declared and value.dtype.lanes > 1) == place.rank:
                return int(measure(value, place.is_stride, place.axis) * (1 if is_declared else place.scale))
        except Unusable as error:
            raise ArgumentError(f"{self.name}: {place.parameter} {error}") from None
        raise ArgumentError(
            f"{self.name}: {place.parameter} must have rank {place.rank}, but has rank {rank}",
            hint=f"pass an array with {place.rank} {'axis' if place.rank == 1 else 'axes'}",
        )


def measure(value: Any, is_stride: bool, axis: int) -> int:
    """A size of any library's array, or a stride in elements."""
    if isinstance(value, TensorType):  # It may stand in for an array that is only compiled for.
        return value.measure(is_stride, axis)
    if not is_stride:
        return int((value.shape if hasattr(value, "shape") else dense.view(value).shape)[axis])
    if callable(getattr(value, "stride", None)):
        return int(value.stride()[axis])
    array = places.device_view(value) or dense.view(value)
    return array.strides[axis] // array.itemsize


def _calls(tree: ast.FunctionDef, name: str) -> bool:
    """Whether the body itself calls something of that name."""
    return any(
        isinstance(node, ast.Call) and _last_name(node) == name for node in source.own_nodes(tree.body)
    )


def _last_name(node: ast.expr) -> str | None:
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", getattr(node, "id", None))


def style_of(function: Callable[..., Any], out_idx: Any) -> Factory | Eager:
    """Judge by the text. Where that does not tell, the first call will."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType) or inner.__name__ == "<lambda>":
        return Factory(function)
    definition = source.find_definition(inner)
    if definition is None:
        if "Kernel" in inner.__code__.co_names:
            source.definition_of(inner)  # It is eager, and this says why it cannot be traced.
        return Factory(function)
    nested = [node for node in ast.walk(definition.tree) if isinstance(node, ast.FunctionDef)][1:]
    if any(_last_name(decorator) == "prim_func" for node in nested for decorator in node.decorator_list):
        return Factory(function)
    traced = TracedFunction(function, "tilery.jit")
    style = Eager(traced, out_idx)
    has_tensors = any(
        name in traced.body_annotations or _is_tensor(traced, name) for name in style.run_time_names
    )
    return style if has_tensors or _calls(traced.tree, "Kernel") else Factory(function, fallback=style)


def _is_tensor(traced: TracedFunction, name: str) -> bool:
    postponed = traced.postponed_annotation(name)
    if postponed is not None:
        return isinstance(postponed, ast.Call | ast.Subscript)
    return not isinstance(traced.annotation(name, {}), str)
