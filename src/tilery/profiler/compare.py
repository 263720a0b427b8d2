"""Comparing two tensors of any library, with room for a share of mismatches."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilery.profiler.libraries import to_numpy


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 0.01,
    atol: float = 0.001,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> bool:
    """Raise `AssertionError` if too many elements of `tensor_a` are over `atol + rtol * |tensor_b|` off.

    Neither has to be PyTorch's. `check_device` and `check_layout` are hints.
    """
    a, b = np.asarray(to_numpy(tensor_a)), np.asarray(to_numpy(tensor_b))
    for attribute, checked in (("shape", True), ("dtype", check_dtype), ("strides", check_stride)):
        left, right = getattr(a, attribute), getattr(b, attribute)
        if checked and left != right:
            raise AssertionError(f"{base_name} has the {attribute} {left}, but {ref_name} has {right}")
    close = np.isclose(a.astype(np.float64), b.astype(np.float64), rtol, atol, equal_nan)
    if rtol == atol == 0 and a.dtype.kind in "iu":
        close &= a == b  # float64 cannot tell large integers apart
    mismatched, allowed = int(a.size - np.count_nonzero(close)), int(a.size * max_mismatched_ratio)
    summary = f"{mismatched} of {a.size} elements differ (rtol={rtol}, atol={atol}), and {allowed} may"
    if verbose:
        print(summary)
    if mismatched > allowed:
        place = tuple(map(int, np.unravel_index(np.argmin(close), a.shape)))
        raise AssertionError(f"{summary}; at {place}, {base_name} is {a[place]} and {ref_name} is {b[place]}")
    return True
