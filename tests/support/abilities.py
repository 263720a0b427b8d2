"""What the current target has, for tests that can make their point with less."""

import sys

import ml_dtypes
import numpy as np

import tilery
from support.refusals import ALLOWED


def has_dtype(dtype):
    return dtype not in ALLOWED.get(tilery.Target().kind, ())


def widest(dtype):
    """A dtype of 64 bits, or its like of 32."""
    return dtype if has_dtype(dtype) else dtype.replace("64", "32")


def shared_bytes():
    target = tilery.Target()
    return target.max_shared_memory_per_block if target.is_gpu else sys.maxsize


def may_flush(values, dtype):
    """Which of `values` are subnormals that the target may take for 0, as WebGPU's drivers may in float32."""
    size = np.abs(np.asarray(values, np.float64))
    flushes = tilery.Target().kind in ("vulkan", "webgpu") and np.dtype(dtype) in (
        np.float32,
        ml_dtypes.bfloat16,
    )
    return flushes & (size > 0) & (size < np.finfo(np.float32).smallest_normal)
