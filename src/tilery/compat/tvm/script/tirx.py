"""`tilery.tvm.script.tirx`: the same `T` as `tilery.language`. `T.device_entry()` picks the dialect."""

from typing import Any

from tilery import language

__all__ = language.__all__


def __getattr__(name: str) -> Any:
    return getattr(language, name)
