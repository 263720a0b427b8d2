"""Notes on slow paths, which passes leave for `kernel.remarks`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilery.errors import Span

_collected: ContextVar[list[str] | None] = ContextVar("remarks", default=None)


def remark(message: str, span: Span | None = None) -> None:
    """Add a note to the kernel that is being compiled. Repeats are dropped."""
    notes = _collected.get()
    text = f"{span}: {message}" if span else message
    if notes is not None and text not in notes:
        notes.append(text)


@contextmanager
def collect_remarks() -> Iterator[list[str]]:
    notes: list[str] = []
    token = _collected.set(notes)
    try:
        yield notes
    finally:
        _collected.reset(token)
