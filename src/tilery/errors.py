"""The errors and warnings that users see, and the source positions that they point at."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

__all__ = [
    "ArgumentError",
    "CompileError",
    "FormatError",
    "KernelError",
    "Span",
    "TargetError",
    "TileryError",
    "TileryWarning",
]

# What reading stored data raises where a field is missing, or of another type than was written.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


class Span(NamedTuple):
    """A line of the user's source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        """The line itself, or "" when its file cannot be read."""
        return linecache.getline(self.file, self.line).strip()


def quote(span: Span | None) -> str:
    """Where something happened, to follow it in a message."""
    if span is None:
        return ""
    return f" at {span}" + (f" (`{span.text}`)" if span.text else "")


def did_you_mean(name: str, choices: Collection[str]) -> str | None:
    import difflib

    close = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {close[0]}?" if close else None


def choices_hint(name: str, choices: Collection[str]) -> str:
    listed = f"the choices are {', '.join(choices)}" if choices else "there are none"
    return f"{guess} ({listed})" if (guess := did_you_mean(name, choices)) else listed


def remember_lines(file: str, text: str) -> None:
    """Have the spans of `file` quote `text`, whether or not a file of that name holds it."""
    linecache.cache[file] = (len(text), None, [f"{line}\n" for line in text.split("\n")], file)


def levels_to_user() -> int:
    """The `stacklevel` of the first frame outside Tilery, for a warning from this function's caller."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    return level


class TileryError(Exception):
    """What is wrong, where in the user's source (`span`), and what to do about it (`hint`)."""

    def __init__(self, message: str, *, hint: str | None = None, span: Span | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.span: Span | None = None
        self.source_text = ""
        self.locate(span)

    def locate(self, span: Span | None) -> None:
        """Point at `span`, unless the error already points somewhere."""
        if self.span is None and span is not None:
            self.span, self.source_text = span, span.text

    def __str__(self) -> str:
        lines = [f"{self.span}: {self.message}" if self.span else self.message]
        if self.source_text:
            lines.append(f"    {self.source_text}")
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        # Skips __init__, whose required keywords differ between subclasses.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class CompileError(TileryError):
    """A mistake in a kernel, found before it runs."""

    def __init__(self, message: str, *, hint: str, span: Span | None = None) -> None:
        super().__init__(message, hint=hint, span=span)


class ArgumentError(TileryError, TypeError, ValueError):
    """A wrong argument. Nothing has run when this is raised."""


class FormatError(TileryError, ValueError):
    """A bad file, a malformed sparse array, or a format that does not exist."""


class TargetError(TileryError):
    """An unknown target, a missing toolchain or a missing device."""


class KernelError(TileryError):
    """A fault in a running kernel: "out_of_bounds", "race", "uninitialized", "deadlock" or "assertion"."""

    def __init__(self, message: str, *, kind: str, hint: str | None = None, span: Span | None = None) -> None:
        super().__init__(message, hint=hint, span=span)
        self.kind = kind


class TileryWarning(UserWarning):
    """Something that works, but probably not as the user meant."""
