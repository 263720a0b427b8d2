"""NAME=VALUE words on the command line."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tilery import dtypes
from tilery.cli.reporting import UsageError

_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}
_DTYPES = {str(value): value for value in vars(dtypes).values() if isinstance(value, dtypes.DType)}


def split_assignments(words: Iterable[str], form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in words:
        name, _, text = word.partition("=")
        if not name.isidentifier() or not text:
            raise UsageError(f"cannot read {word!r}", hint=f"write it as {form}, with no spaces around the =")
        if name in found:
            raise UsageError(f"{name} is given twice, as {found[name]} and as {text}")
        found[name] = text
    return found


def as_words(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def parse_values(words: Iterable[str]) -> dict[str, Any]:
    return {name: _parse(text) for name, text in split_assignments(words, "NAME=VALUE").items()}


def parse_choices(words: Iterable[str]) -> dict[str, list[Any]]:
    """Commas outside brackets and quotes separate the values of one name."""
    return {
        name: [_parse(part) for part in _split_at_commas(name, text)]
        for name, text in split_assignments(words, "NAME=VALUE or NAME=VALUE,VALUE").items()
    }


def _split_at_commas(name: str, text: str) -> list[str]:
    parts, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    if not all(part.strip() for part in parts):
        raise UsageError(f"cannot read {name}={text}", hint=f"write it as {name}=64,128, with no spaces")
    return [part.strip() for part in parts]


def _parse(text: str) -> Any:
    """A Python literal, true, false, none or a dtype; anything else stays text and is never evaluated."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.removeprefix("T.") in _DTYPES:
        return _DTYPES[text.removeprefix("T.")]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
