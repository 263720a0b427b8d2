"""The shared memory that lowering adds to a tile program on a GPU."""

from __future__ import annotations

from tilery.dtypes import DType


def reduction_bytes(elements: int, dtype: DType) -> int:
    """At most this much, for a `T.reduce` of a fragment whose threads hold `elements` partial results."""
    return elements * dtype.bytes + 16
