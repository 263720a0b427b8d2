"""The operator that calls a user's own function is one of two prefixes, and then the function's name."""

from __future__ import annotations

import re

EXTERN, PURE_EXTERN = "extern ", "pure extern "
_OPERATOR = re.compile(rf"(?:{EXTERN}|{PURE_EXTERN})([A-Za-z_][\w:]*(?:<[\w:, <>-]*>)?)", re.ASCII)


def extern_name(op: str) -> str | None:
    found = _OPERATOR.fullmatch(op) if " " in op else None
    return found[1] if found else None
