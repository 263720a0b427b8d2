"""How a command ends: its report, or a message and an exit status."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilery.errors import ArgumentError, TileryError

JSON_VERSION = 1
SUCCESS, FAILURE, WRONG_CALL = 0, 1, 2


class UsageError(TileryError):
    """The command line is wrong, or names a file that cannot be used."""


class Report(NamedTuple):
    text: str
    data: dict[str, Any]
    ok: bool = True


def conclude(command: Callable[[], Report], as_json: bool) -> int:
    """Run `command`, print its outcome, and give the exit status."""
    try:
        # Whatever the user's file prints must not mix with the report.
        with contextlib.redirect_stdout(sys.stderr), _c_output_aside(as_json), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            report = command()
    except MemoryError as error:
        return _fail(TileryError(f"out of memory: {error}", hint="try smaller sizes"), as_json)
    except TileryError as error:
        return _fail(error, as_json)
    print(_json(report.ok, report.data) if as_json else report.text.rstrip("\n"))
    return SUCCESS if report.ok else FAILURE


@contextlib.contextmanager
def _c_output_aside(is_wanted: bool) -> Iterator[None]:
    """Send what a kernel prints to standard error."""
    if not is_wanted:
        yield
        return
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _fail(error: TileryError, as_json: bool) -> int:
    print(f"error: {error}", file=sys.stderr)
    if as_json:
        file, line = error.span or (None, None)
        details = {"message": error.message, "hint": error.hint, "file": file, "line": line}
        print(_json(False, {"error": {"type": type(error).__name__, **details}}))
    return WRONG_CALL if isinstance(error, UsageError | ArgumentError) else FAILURE


def _json(ok: bool, data: dict[str, Any]) -> str:
    return json.dumps({"version": JSON_VERSION, "ok": ok, **data}, indent=2, allow_nan=False)
