"""`None` for a tensor that the kernel never touches, such as a bias that its factory switched off."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.abi import Plan
from tilery.arrays.dlpack import Unusable
from tilery.ir import Buffer, Const, Expr


def stand_in(plan: Plan, position: int, given: Mapping[int, Any]) -> NDArray[Any]:
    """Memory of the right shape, whose pages stay untouched. The other tensors give its dynamic sizes."""
    sizes: dict[Expr, int] = {}
    for other, value in given.items():
        if isinstance(declared := plan.params[other], Buffer):
            sizes.update(zip(declared.shape, getattr(value, "shape", ()), strict=False))
    param = plan.params[position]
    assert isinstance(param, Buffer)
    if not all(isinstance(size, Const) or size in sizes for size in param.shape):
        raise Unusable("cannot be None, since no other tensor has its dynamic sizes")
    shape = [int(size.value) if isinstance(size, Const) else sizes[size] for size in param.shape]
    return np.empty(shape, param.dtype.numpy)
