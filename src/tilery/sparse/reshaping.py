"""Dropping axes of extent 1."""

from __future__ import annotations

import numpy as np

from tilery.arrays.sparse import Tensor, as_storage, trusted
from tilery.arrays.sparse.levels import Entries, pack, unpack
from tilery.formats import Format


def without_axes(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A dense tensor stays dense, and any other becomes CSF."""
    if tensor.format.is_dense:
        return as_storage(np.asarray(tensor).squeeze(axes))
    shape, coords, values = unpack(tensor.levels)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    entries = Entries(tuple(shape[axis] for axis in kept), [coords[axis] for axis in kept], values)
    return trusted(*pack(entries, Format.parse("csf", len(kept))))
