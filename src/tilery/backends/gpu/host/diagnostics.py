"""The log of a device's compiler, as an error."""

from __future__ import annotations

import re

from tilery.errors import CompileError, Span, remember_lines

_GENERATED_FILE = "<kernel_source>"
# Clang puts the place before the word "error", and PoCL after it.
_PLACE = re.compile(r"[^\s:]*:(\d+):\d+(?=:| <)")


def rejection(compiler: str, log: str, source: str, edited_file: str | None) -> CompileError:
    file = edited_file or _GENERATED_FILE
    remember_lines(file, source)
    lines = log.strip().splitlines() or ["it gave no reason"]
    first = next((line for line in lines if "error" in line and _PLACE.search(line)), "")
    place = _PLACE.search(first)
    return CompileError(
        f"{compiler} cannot compile {file}:\n" + "\n".join(lines[:20]),
        hint="correct the edited source"
        if edited_file
        else "check compile_flags, or else report this as a bug",
        span=Span(file, int(place[1])) if place else None,
    )


def missing_entry(symbol: str, edited_file: str | None) -> CompileError:
    return CompileError(
        f"{edited_file or _GENERATED_FILE} has no kernel called {symbol}",
        hint="keep the name and the parameters of each kernel as they were generated",
    )
