"""Names that TileLang's examples import for paths that they seldom take. Calling one is refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from tilery.language.diagnostics import unsupported

LIST_THE_CONFIGS = "list the candidate configs yourself, and pass them to tilery.autotune"


def refused(name: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise unsupported(name, instead)

    return refuse
