"""The messages of a kernel's own checks, which a device prints and the simulator hands back."""

from __future__ import annotations

ASSERTION_PREFIX = "assertion failed: "
INDEX_PREFIX = "an index is out of range for "


def index_message(name: str, size: str) -> str:
    return f"{INDEX_PREFIX}{name}, along an axis of size {size}"
