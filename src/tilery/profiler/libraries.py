"""Moving tensors between NumPy, in which the profiler works, and the library that the user works in."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tilery.dtypes import DType


def for_user(argument: Any) -> Any:
    """A NumPy array as a PyTorch tensor over the same memory, if the user has imported PyTorch."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(argument, np.ndarray) or min(argument.strides, default=0) < 0:
        return argument
    # By way of integers, since PyTorch does not know NumPy's bfloat16.
    return torch.from_numpy(argument.view(f"i{argument.itemsize}")).view(DType(argument.dtype).as_torch())


def to_numpy(tensor: Any) -> Any:
    """Any library's tensor as a NumPy array. Scalars stay as they are."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        integer = getattr(torch, f"int{tensor.element_size() * 8}")
        return tensor.detach().cpu().resolve_neg().view(integer).numpy().view(DType(tensor.dtype).numpy)
    if hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray):
        return np.from_dlpack(tensor)
    return tensor
