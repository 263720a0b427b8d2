"""Moving tensors between NumPy, in which the profiler works, and the library that the user works in."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tilery.arrays import dense, pytorch


def for_user(argument: Any) -> Any:
    """A NumPy array as a PyTorch tensor over the same memory, if the user has imported PyTorch."""
    if (
        sys.modules.get("torch")
        and isinstance(argument, np.ndarray)
        and min(argument.strides, default=0) >= 0
    ):
        return pytorch.as_tensor(argument)
    return argument


def to_numpy(value: Any) -> Any:
    """Any library's tensor as a NumPy array. Anything else stays as it is."""
    return dense.view(value) if hasattr(value, "__dlpack__") else value
