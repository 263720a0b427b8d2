"""`T.macro`: a function that is traced at each call, as part of its caller."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any

from tilery.ir import Var
from tilery.language.activation import Activation
from tilery.language.buffers import Variable
from tilery.language.declarations import Ref
from tilery.language.diagnostics import Traced, builtin, describe, mistake
from tilery.language.pointers import Pointer
from tilery.language.program import TracedFunction
from tilery.language.scalars import Scalar, Symbol, is_run_time
from tilery.language.tracer import Tracer, current


@builtin
def macro(func: Callable[..., Any] | None = None, *, hygienic: bool = True) -> Any:
    """Make a function whose body is traced at each call, as part of the calling kernel."""
    if func is None:
        return macro
    if inspect.ismethod(func):
        return functools.partial(macro(func.__func__), func.__self__)
    if getattr(func, "__name__", None) == "<lambda>":
        return func  # It has no statements to trace.
    traced = TracedFunction(func, "T.macro")
    references = [name for name in traced.signature.parameters if _is_reference(traced, name)]

    @functools.wraps(traced.function)
    def expand(*args: Any, **kwargs: Any) -> Any:
        what = f"the macro {traced.function.__name__}"
        tracer = current(what)
        tracer.check_unconditional(what)
        try:
            bound = traced.signature.bind(*args, **kwargs)
        except TypeError as error:
            parameters = ", ".join(traced.signature.parameters)
            raise mistake(f"{what}: {error}", f"its parameters are ({parameters})") from None
        bound.apply_defaults()
        tracer.unnamed_results.clear()
        arguments = {
            name: _by_reference(name, value) if name in references else _by_value(tracer, name, value)
            for name, value in bound.arguments.items()
        }
        suggested_name = tracer.suggested_name
        result = traced.run(Activation(tracer), arguments)
        tracer.suggested_name = suggested_name
        return result

    return expand


def _is_reference(traced: TracedFunction, parameter: str) -> bool:
    postponed = traced.postponed_annotation(parameter)
    if postponed is None:
        return traced.annotation(parameter, {}) is Ref
    # Other annotations of a macro are not checked, and need not even evaluate.
    return any(getattr(node, "attr", getattr(node, "id", None)) == "Ref" for node in ast.walk(postponed))


def _by_value(tracer: Tracer, name: str, value: Any) -> Any:
    if not isinstance(value, Scalar) or not is_run_time(value) or isinstance(value.expr, Var):
        return Scalar(value.expr) if isinstance(value, Symbol) else value
    if isinstance(value, Pointer):
        return value
    origin = value.origin if value.origin and value.origin.indices else None
    return Scalar(tracer.bind(name, value.expr), origin)


def _by_reference(name: str, value: Any) -> Any:
    if not isinstance(value, Scalar) and isinstance(value, Traced):
        return value
    if not isinstance(value, Scalar) or value.origin is None or isinstance(value.expr, Var):
        raise mistake(
            f"{name} is a T.Ref, so it needs something to assign to, but got {describe(value)}",
            "pass a T.alloc_var, or an element such as A[i]",
        )
    return Variable(value.origin)
