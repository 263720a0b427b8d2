"""Attention and rotary position embedding."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.errors import ArgumentError
from tilery.ops.compiling import kernel_for, resolve
from tilery.ops.kernels import sequences as programs
from tilery.ops.operands import (
    contiguous,
    describe,
    empty_like,
    positive_number,
    whole_number,
    with_contiguous_rows,
)
from tilery.targets import TargetLike

# A smaller scale could round to 0 in a kernel, where it would turn a hidden score of -inf into NaN.
_LEAST_SCALE = 2.0**-126


def attention(
    q: Any, k: Any, v: Any, causal: bool = False, *, scale: float | None = None, target: TargetLike = "auto"
) -> Any:
    """`softmax(q @ k.T * scale) @ v` on (batch, heads, sequence, dim). `scale` is `dim ** -0.5` by default.

    Neighbouring heads of `q` share a head of `k` and `v`, if those have fewer. If `causal`, the queries
    stand at the last positions of the keys, and each sees those up to its own.
    """
    (batch, heads, queries, dim), dtype = describe("attention", "q", q, 4)
    (k_shape, _), (v_shape, _) = describe("attention", "k", k, 4), describe("attention", "v", v, 4)
    _, kv_heads, keys, _ = k_shape
    problem = None
    if k_shape != (batch, kv_heads, keys, dim) or v_shape[:3] != k_shape[:3]:
        problem = "k must have the batch and the dim of q, and v the first three sizes of k"
    elif heads and (not kv_heads or heads % kv_heads):
        problem = "the heads of q must be a multiple of those of k"
    elif keys < (queries if causal else min(queries, 1)):
        problem = "causal attention needs a key for each query" if causal else "there must be a key"
    elif not dim:
        problem = "dim must be at least 1"
    if problem:
        raise ArgumentError(
            f"attention: {problem}, but q, k and v have the shapes {tuple(q.shape)}, {k_shape} and {v_shape}",
            hint="pass each as (batch, heads, sequence, dim)",
        )
    if getattr(causal, "ndim", 0):  # PyTorch's fourth argument is a mask.
        raise ArgumentError(
            "attention: causal must be True or False, but is an array", hint="there is no other kind of mask"
        )
    scale = dim**-0.5 if scale is None else max(positive_number("attention", "scale", scale), _LEAST_SCALE)
    if not batch * heads * queries * v_shape[3]:
        return empty_like(q, (batch, heads, queries, v_shape[3]), dtype)
    kernel = kernel_for(programs.attention, resolve(target, q), dtype, dim, v_shape[3], bool(causal))
    return kernel(*map(with_contiguous_rows, (q, k, v)), scale / math.log(2))


def rope_tables(
    length: int, dim: int, base: float = 10000.0
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The `cos` and `sin` of `rope`, for positions 0 to `length - 1`."""
    length, dim = whole_number("rope_tables", "length", length, 0), whole_number("rope_tables", "dim", dim, 2)
    if dim % 2:
        raise ArgumentError(f"rope_tables: dim must be even, but is {dim}")
    rates = positive_number("rope_tables", "base", base) ** (np.arange(0, dim, 2) / -dim)
    angles = np.outer(np.arange(length), rates)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def rope(
    x: Any, cos: Any, sin: Any, offset: int = 0, *, interleaved: bool = False, target: TargetLike = "auto"
) -> Any:
    """Turn pairs in (batch, heads, sequence, dim) by the angles of the positions from `offset` on.

    Element `j` pairs with `j + dim // 2`, or, if `interleaved`, `2 * j` pairs with `2 * j + 1`.
    """
    shape, dtype = describe("rope", "x", x, 4)
    (positions, half), table_dtype = describe("rope", "cos", cos, 2)
    end = whole_number("rope", "offset", offset, 0) + shape[2]
    if 2 * half != shape[3] or positions < end:
        raise ArgumentError(
            f"rope: cos must cover {end} positions and half of the dim {shape[3]}, "
            f"but has the shape {(positions, half)}",
            hint="make cos and sin with tilery.ops.rope_tables(length, dim)",
        )
    if 0 in shape:
        return empty_like(x, shape, dtype)
    kernel = kernel_for(programs.rope, resolve(target, x), dtype, table_dtype, shape[3], bool(interleaved))
    return kernel(with_contiguous_rows(x), contiguous(cos), contiguous(sin), offset)
