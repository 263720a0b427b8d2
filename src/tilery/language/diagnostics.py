"""Finds the user's line, and turns whatever goes wrong in a kernel's body into a `CompileError` there."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import reprlib
import sys
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from tilery import errors
from tilery.errors import CompileError, Span, TileryError, TileryWarning

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")

_PACKAGE = os.path.dirname(errors.__file__) + os.sep

# What Python itself raises over a slip in a body. An AssertionError is the user's own.
SLIPS = (TypeError, ValueError, LookupError, AttributeError, NameError, ArithmeticError, RecursionError)


def _is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_PACKAGE)


def here() -> Span | None:
    """The innermost line of the user's that is now running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_users(frame):
        frame = frame.f_back
    return None if frame is None else Span(frame.f_code.co_filename, frame.f_lineno)


def mistake(message: str, hint: str, span: Span | None = None) -> CompileError:
    return CompileError(message, hint=hint, span=span or here())


def unsupported(what: str, hint: str) -> CompileError:
    return mistake(f"{what} is not supported", hint)


def warn(message: str, span: Span | None) -> None:
    file, line = span or ("<unknown>", 0)
    warnings.warn_explicit(message, TileryWarning, file, line)


class Traced:
    """Something that stands for a run-time object, and can say in words what it is."""

    __slots__ = ()

    def describe(self) -> str:
        raise NotImplementedError


def describe(value: object) -> str:
    """`value` as an error message names it."""
    if isinstance(value, Traced):
        return value.describe()
    if value is None:
        return "None"
    if hasattr(value, "__dlpack__"):
        return f"a Python-side {type(value).__name__}"
    return f"the {type(value).__name__} {reprlib.repr(value)}"


def builtin(function: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """Mark a `T.` function: its errors point at the caller's line, and a wrong call shows its signature."""

    @functools.wraps(function)
    def checked(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except TileryError as error:
            error.locate(here())
            raise
        except TypeError:
            _check_call(function, args, kwargs)
            raise

    return checked


def _check_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        name = f"T.{function.__name__.rstrip('_')}"
        raise mistake(f"{name}: {error}", f"call it as {name}{inspect.Signature(parameters)}") from None


def explain(error: Exception, fallback: Span | None) -> Exception:
    """What to raise for an exception that left a traced body. The user's own `raise` passes unchanged."""
    entries = list(traceback.walk_tb(error.__traceback__))
    spans = [Span(frame.f_code.co_filename, line) for frame, line in entries if _is_users(frame)]
    span = spans[-1] if spans else fallback
    if isinstance(error, TileryError):
        error.locate(span)
        return error
    if not isinstance(error, SLIPS) or _is_deliberate(error):
        return error
    explained = CompileError(f"{type(error).__name__}: {error}", hint=_hint(error), span=span)
    explained.__cause__ = error
    return explained


def _is_deliberate(error: Exception) -> bool:
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    instruction = last.tb_frame.f_code.co_code[last.tb_lasti]
    return _is_users(last.tb_frame) and instruction == dis.opmap["RAISE_VARARGS"]


def _hint(error: Exception) -> str:
    if isinstance(error, UnboundLocalError):
        return "assign the name before this line; to assign a caller's variable in a macro, pass it as T.Ref"
    if isinstance(error, NameError):
        return "check the spelling, or define the name before this line"
    if isinstance(error, RecursionError):
        return "a macro is expanded while tracing, so its recursion must end on a compile-time condition"
    return "this line runs as Python while the kernel is traced; correct it as you would any Python"
