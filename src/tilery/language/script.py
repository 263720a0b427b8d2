"""Reads a function back from its script, by running the text through the ordinary front end."""

from __future__ import annotations

import hashlib
import io
import linecache
import re
import textwrap
import traceback
from collections.abc import Mapping
from typing import Any

import tilery.language
from tilery.errors import ArgumentError, CompileError, Span, TileryError
from tilery.ir import PrimFunc, verify
from tilery.ir.printer import SCRIPT_VERSION, VERSION_COMMENT

__all__ = ["from_source"]


def from_source(text: str, extra_vars: Mapping[str, Any] | None = None) -> PrimFunc:
    """The one `@T.prim_func` that `text` defines, whether `script()` printed it or a person wrote it.

    This runs `text` as Python, with `T` and `extra_vars` as its globals: read only what you trust.
    """
    if not isinstance(text, str):
        raise ArgumentError(
            f"from_source takes source text, but got a {type(text).__name__}",
            hint="pass f.script(), or the contents of a file",
        )
    lines = io.StringIO(text.removeprefix("\ufeff"), newline=None).readlines()
    if next((line for line in lines if line.strip()), "")[:1].isspace():
        lines = io.StringIO(textwrap.dedent("".join(lines))).readlines()
    text = "".join(lines)
    # The front end and error messages find the text there. Equal texts share an entry.
    file = f"<script {hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:12]}>"
    linecache.cache[file] = (len(text), None, lines, file)
    _check_version(lines, file)

    given = {"__name__": "tilery_script", "T": tilery.language, **(extra_vars or {})}
    namespace = dict(given)
    try:
        exec(compile(text, file, "exec", dont_inherit=True), namespace)
        return verify(_only_function({n: v for n, v in namespace.items() if v is not given.get(n)}))
    except TileryError:
        raise
    except (Exception, SystemExit) as error:
        raise _explain(error, file) from error


def _check_version(lines: list[str], file: str) -> None:
    for number, line in enumerate(lines, 1):
        if line.startswith(VERSION_COMMENT):
            version = line.removeprefix(VERSION_COMMENT).strip()
            if not re.fullmatch(r"[0-9]{1,9}", version) or not 1 <= int(version) <= SCRIPT_VERSION:
                raise CompileError(
                    f"this script has version {version}, but this Tilery reads up to {SCRIPT_VERSION}",
                    hint="upgrade Tilery, or print the script again from the kernel's source",
                    span=Span(file, number),
                )
        elif line.strip() and not line.startswith("#"):
            return


def _only_function(defined: dict[str, Any]) -> PrimFunc:
    functions = {id(value): value for value in defined.values() if isinstance(value, PrimFunc)}
    if len(functions) != 1:
        names = ", ".join(function.name for function in functions.values())
        raise CompileError(
            f"a script must define one function, but this one defines {names or 'none'}",
            hint="give it exactly one top-level `def` that is decorated with @T.prim_func",
        )
    return next(iter(functions.values()))


def _explain(error: BaseException, file: str) -> CompileError:
    message = str(error)
    lines = [
        line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file
    ]
    if isinstance(error, SyntaxError) and error.filename == file:
        message, lines = error.msg, [error.lineno or 1]
    return CompileError(
        f"{type(error).__name__}: {message}",
        hint="a script is Python source; correct it as you would any Python",
        span=Span(file, lines[-1]) if lines else None,
    )
