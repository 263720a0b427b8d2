"""Eager functions: which parameters are run-time ones, and where each `T.const` comes from."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from tilery.errors import ArgumentError, Span
from tilery.ir import PrimFunc
from tilery.ir.traversal import free_vars
from tilery.language.buffers import Array
from tilery.language.declarations import TensorType, is_run_time_annotation
from tilery.language.diagnostics import SLIPS, mistake
from tilery.language.program import Trace, TracedFunction
from tilery.language.scalars import Scalar
from tilery.language.tracer import is_dynamic_size

# Values for the placeholders, tried until the statements ahead of the annotations go through.
_GUESSES = (1024, 128, 64, 32, 1)


class Source(NamedTuple):
    """The size or the stride of an argument that supplies a constant."""

    parameter: str
    is_stride: bool
    axis: int
    rank: int  # of the array
    scale: Fraction = Fraction(1)  # elements of the tensor for each of the array


def run_time_parameters(traced: TracedFunction) -> tuple[str, ...]:
    return tuple(name for name in traced.signature.parameters if _is_run_time(traced, name))


def _is_run_time(traced: TracedFunction, name: str) -> bool:
    in_body = traced.body_annotations.get(name)
    written = in_body or traced.postponed_annotation(name)
    if written is None:
        annotation = traced.annotation(name, {})
        return isinstance(annotation, str) or is_run_time_annotation(annotation)
    # Its arguments may name what the body has yet to compute, so judge it by what is called.
    head = written
    while isinstance(head, ast.Call | ast.Subscript):
        head = head.func if isinstance(head, ast.Call) else head.value
    if not (isinstance(head, ast.Name) and traced.is_local(head.id) and in_body):
        with suppress(*SLIPS):
            value = traced.evaluate(head, {})
            return isinstance(value, str) or is_run_time_annotation(value) or isinstance(written, ast.Call)
    return in_body is not None or isinstance(written, ast.Call)


class _Placeholder(int):
    """A constant whose value is not known yet. It computes like an int, and is told by its identity."""

    name: str

    def __new__(cls, value: int, name: str) -> _Placeholder:
        self = super().__new__(cls, value)
        self.name = name
        return self

    def __repr__(self) -> str:
        return self.name


class _Surveyed(BaseException):
    """Ends the first run. It is no Exception, so that a user's `except` lets it pass."""


class _FirstRun(Trace):
    def __init__(self, traced: TracedFunction, static: Mapping[str, Any], guess: int) -> None:
        super().__init__(traced, static)
        self.annotations: dict[str, TensorType] = {}
        self.tracer.constant, self.tracer.on_kernel = partial(_Placeholder, guess), self._stop
        self.tracer.checks_assertions = False

    def _stop(self) -> None:
        raise _Surveyed

    def declare(self, name: str, annotation: Any, span: Span | None) -> Array | Scalar:
        declared = super().declare(name, annotation, span)
        if isinstance(annotation, TensorType):
            self.annotations[name] = annotation
        if len(self.parameters) + len(self.static) == len(self.traced.signature.parameters):
            self._stop()
        return declared


def _run_first(traced: TracedFunction, static: Mapping[str, Any]) -> _FirstRun:
    failures = []
    for guess in _GUESSES:
        first = _FirstRun(traced, static, guess)
        try:
            with suppress(_Surveyed):
                first.run()
            return first
        except Exception as error:
            failures.append(error)
    raise failures[0]


def find_sources(traced: TracedFunction, static: Mapping[str, Any]) -> dict[str, Source]:
    """Run the body as far as its last annotation, with placeholders for the constants."""
    if not traced.body_annotations:
        return {}
    first = _run_first(traced, static)
    sources: dict[str, Source] = {}
    for parameter in filter(first.annotations.__contains__, traced.signature.parameters):
        for is_stride, sizes in zip((False, True), first.annotations[parameter].given, strict=True):
            for axis, size in enumerate(sizes):
                if isinstance(size, _Placeholder):
                    sources.setdefault(
                        size.name, _source(parameter, is_stride, axis, first.annotations[parameter])
                    )
    return sources


def _source(parameter: str, is_stride: bool, axis: int, tensor: TensorType) -> Source:
    dtype, rank = tensor.dtype, len(tensor.shape)
    is_halved = dtype.bits < 8 and (axis == rank - 1) != is_stride
    scale = Fraction(1 + is_halved, dtype.lanes if is_stride else 1)
    return Source(parameter, is_stride, axis, rank + (dtype.lanes > 1), scale)


def specialise(traced: TracedFunction, static: Mapping[str, Any], constants: Mapping[str, int]) -> PrimFunc:
    """Trace the whole body, with an int for each constant."""
    unused = set(constants)

    def constant(name: str) -> int:
        if name not in constants:
            raise mistake(
                f"the constant {name} is not, by itself, a size or a stride of any tensor parameter",
                f"use it alone in an annotation, as in `A: T.Tensor(({name}, 8), dtype)`, or pass {name}=...",
            )
        unused.discard(name)
        return constants[name]

    trace = Trace(traced, static)
    trace.tracer.constant = constant
    func = trace.run()
    unused -= {var.name for var in free_vars(func.params) if is_dynamic_size(var)}  # Any value suits those.
    if unused:
        raise unknown_keyword(traced, min(unused))
    return func


def unknown_keyword(traced: TracedFunction, name: str) -> ArgumentError:
    return ArgumentError(
        f"{traced.function.__name__} has no parameter or T.const named {name}",
        hint=f"its parameters are ({', '.join(traced.signature.parameters)})",
    )
