"""Operations over the last axis."""

from __future__ import annotations

from typing import Any

from tilery.errors import ArgumentError
from tilery.ops.compiling import kernel_for, resolve
from tilery.ops.kernels import rows as programs
from tilery.ops.operands import as_matrix, check_activation, contiguous, describe, reshaped, vector_dtype
from tilery.targets import TargetLike


def softmax(x: Any, *, target: TargetLike = "auto") -> Any:
    shape, dtype = describe("softmax", "x", x)
    return reshaped(kernel_for(programs.softmax, resolve(target, x), dtype)(as_matrix(x, shape)), shape)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5, *, target: TargetLike = "auto") -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`."""
    shape, dtype = describe("layer_norm", "x", x)
    weight_dtype = vector_dtype("layer_norm", "weight", weight, shape[-1])
    bias_dtype = vector_dtype("layer_norm", "bias", bias, shape[-1])
    kernel = kernel_for(programs.layer_norm, resolve(target, x), dtype, weight_dtype, bias_dtype, shape[-1])
    return reshaped(kernel(as_matrix(x, shape), contiguous(weight), contiguous(bias), eps), shape)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, target: TargetLike = "auto") -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight`."""
    shape, dtype = describe("rms_norm", "x", x)
    weight_dtype = vector_dtype("rms_norm", "weight", weight, shape[-1])
    kernel = kernel_for(programs.rms_norm, resolve(target, x), dtype, weight_dtype, shape[-1])
    return reshaped(kernel(as_matrix(x, shape), contiguous(weight), eps), shape)


def gated(x: Any, activation: str | None = "silu", *, target: TargetLike = "auto") -> Any:
    """The activation of the first half of the last axis, times the second half."""
    shape, dtype = describe("gated", "x", x)
    check_activation("gated", activation)
    if shape[-1] % 2:
        raise ArgumentError(
            f"gated: the last axis of x must have an even length, but x has the shape {shape}"
        )
    kernel = kernel_for(programs.gated, resolve(target, x), dtype, shape[-1] // 2, activation)
    return reshaped(kernel(as_matrix(x, shape)), (*shape[:-1], shape[-1] // 2))
