"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilery.dtypes import DType
from tilery.errors import ArgumentError
from tilery.ops.compiling import kernel_for, resolve
from tilery.ops.kernels import panels, quantized
from tilery.ops.kernels import products as programs
from tilery.ops.operands import (
    Shape,
    as_matrix,
    broadcast,
    check_activation,
    contiguous,
    describe,
    is_column_major,
    reshaped,
    vector_dtype,
)
from tilery.ops.packed import PackedWeight
from tilery.ops.quantization import QuantizedWeight
from tilery.targets import Target, TargetLike


def matmul(a: Any, b: Any, *, target: TargetLike = "auto") -> Any:
    """`a @ b`, with NumPy's rules for vectors and batches."""
    (a_shape, dtype), (b_shape, b_dtype) = describe("matmul", "a", a), describe("matmul", "b", b)
    if dtype != b_dtype:
        raise ArgumentError(f"matmul: a and b must have one dtype, but have {dtype} and {b_dtype}")
    k = a_shape[-1]
    if k != b_shape[-2:][0]:
        raise ArgumentError(
            f"matmul: the inner sizes of a and b differ: their shapes are {a_shape} and {b_shape}"
        )
    spec = resolve(target, a)
    if len(b_shape) == 1:
        matrix = as_matrix(a, a_shape)
        kernel = kernel_for(programs.matrix_times_vector, spec, dtype)
        return reshaped(kernel(matrix, contiguous(b)), a_shape[:-1])
    n = b_shape[-1]
    if len(b_shape) == 2:
        is_row_major = not is_column_major(b)
        kernel = kernel_for(programs.linear, spec, dtype, dtype, None, n, k, is_row_major, None)
        return reshaped(
            kernel(as_matrix(a, a_shape), contiguous(b) if is_row_major else b.T), (*a_shape[:-1], n)
        )
    try:
        batch = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
    except ValueError:
        raise ArgumentError(
            f"matmul: the batches of a and b do not broadcast: their shapes are {a_shape} and {b_shape}"
        ) from None
    rows = a_shape[-2:-1]
    stacks = (
        reshaped(contiguous(broadcast(array, batch + matrix)), (math.prod(batch), *matrix))
        for array, matrix in ((a, (math.prod(rows), k)), (b, (k, n)))
    )
    return reshaped(kernel_for(programs.batched_matmul, spec, dtype)(*stacks), (*batch, *rows, n))


def linear(
    x: Any, weight: Any, bias: Any = None, activation: str | None = None, *, target: TargetLike = "auto"
) -> Any:
    """`activation(x @ weight.T + bias)` as one kernel.

    `weight` is (outputs, inputs), or what `pack` or `quantize` made of that.
    """
    if isinstance(weight, QuantizedWeight):
        return quantized_linear(x, weight, bias, activation, target=target)
    layout: bool | Shape
    if isinstance(weight, PackedWeight):
        _check_target(weight, target)
        (n, k), weight_dtype, spec, values = weight.shape, weight.dtype, weight.target, weight.values
        program, layout = (
            (panels.linear, values.shape) if len(values.shape) == 3 else (programs.linear, False)
        )
    else:
        (n, k), weight_dtype = describe("linear", "weight", weight, 2)
        program, spec, layout = programs.linear, resolve(target, x), is_column_major(weight)
        values = weight.T if layout else contiguous(weight)
    shape, dtype, bias_dtype = _check_layer("linear", x, n, k, bias, activation)
    kernel = kernel_for(program, spec, dtype, weight_dtype, bias_dtype, n, k, layout, activation)
    operands = as_matrix(x, shape), values
    y = kernel(*operands) if bias is None else kernel(*operands, contiguous(bias))
    return reshaped(y, (*shape[:-1], n))


def quantized_linear(
    x: Any,
    weight: QuantizedWeight,
    bias: Any = None,
    activation: str | None = None,
    *,
    int8_activations: bool = False,
    target: TargetLike = "auto",
) -> Any:
    """`linear` with the result of `quantize`. With `int8_activations`, x is quantised too, group by group."""
    if not isinstance(weight, QuantizedWeight):
        raise ArgumentError(
            f"quantized_linear: weight must be a QuantizedWeight, but is of type {type(weight).__name__}",
            hint="make one with tilery.ops.quantize(weight)",
        )
    n, k = weight.shape
    shape, dtype, bias_dtype = _check_layer("quantized_linear", x, n, k, bias, activation)
    spec = resolve(target, x if isinstance(weight.words, np.ndarray) else weight.words)
    kernel = kernel_for(
        quantized.quantized_linear, spec, dtype, bias_dtype, n, k,
        weight.bits, weight.group_size, bool(int8_activations), activation,
    )  # fmt: skip
    operands = as_matrix(x, shape), weight.words, weight.scales
    y = kernel(*operands) if bias is None else kernel(*operands, contiguous(bias))
    return reshaped(y, (*shape[:-1], n))


def _check_target(weight: PackedWeight, target: TargetLike) -> None:
    if target not in ("auto", weight.target) and Target(target) != Target(weight.target):
        raise ArgumentError(
            f"linear: weight was packed for the target {weight.target}, not for {Target(target)}",
            hint="give pack the same target=",
        )


def _check_layer(
    op: str, x: Any, n: int, k: int, bias: Any, activation: Any
) -> tuple[Shape, DType, DType | None]:
    shape, dtype = describe(op, "x", x)
    if shape[-1] != k:
        raise ArgumentError(
            f"{op}: x must have {k} elements in a row, like the weight {(n, k)}, but has the shape {shape}",
            hint="a weight is (outputs, inputs)",
        )
    if activation is not None:
        check_activation(op, activation)
    return shape, dtype, None if bias is None else vector_dtype(op, "bias", bias, n)
