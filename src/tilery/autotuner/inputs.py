"""The arrays that candidates are to be timed on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_inputs: ContextVar[list[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """Within the `with` block, tune on these arrays. They may come as one list."""
    is_one_list = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    token = _inputs.set(list(tensors[0] if is_one_list else tensors))
    try:
        yield
    finally:
        _inputs.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    """The arrays of the innermost `set_autotune_inputs` in this thread."""
    return _inputs.get()
