"""Sparse tensors, their files, and index notation written in Python.

The elementwise functions of index notation are here too, as in `sparse.exp(A[i, j])`.
"""

from collections.abc import Callable
from typing import Any

from tilery.arrays.sparse import Tensor
from tilery.formats import Format
from tilery.notation import FUNCTIONS
from tilery.sparse.creation import asarray, from_coords, zeros
from tilery.sparse.expressions import Expression, IndexVar, elementwise, index_vars
from tilery.sparse.files import read, write

get_index_vars = index_vars  # TACO's name

__all__ = [
    "Format", "IndexVar", "Tensor", "asarray", "from_coords", "get_index_vars", "index_vars", "read", "write",
    "zeros",
]  # fmt: skip


def __getattr__(name: str) -> Callable[[Any], Expression]:
    if name not in FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return elementwise(name)


def __dir__() -> list[str]:
    return sorted([*__all__, *FUNCTIONS])
