"""Products of float matrices."""

import tilery.language as T
from tilery.ops.kernels.activations import finisher


def linear(machine, dtype, weight_dtype, bias_dtype, n, k, is_transposed, activation):
    """`x @ weight.T`, or `x @ weight` if that `is_transposed`. Without a `bias_dtype` there is no bias."""
    m, finished = T.dynamic("rows"), finisher(activation, bool(bias_dtype))

    @T.macro
    def compute(x, weight, bias, y):
        for i, j in T.grid(m, n):
            total = T.alloc_var(T.float32, 0)
            for r in range(k):
                total += T.float32(x[i, r]) * T.float32(weight[r, j] if is_transposed else weight[j, r])
            y[i, j] = finished(total, bias, j)

    weight_type = T.Tensor((k, n) if is_transposed else (n, k), weight_dtype)
    return layer(compute, (m, n, k), dtype, weight_type, bias_dtype)


def layer(compute, sizes, dtype, weight_type, bias_dtype):
    """The program that is the macro `compute(x, weight, bias, y)`, with or without a bias."""
    m, n, k = sizes
    x_type, y_type = T.Tensor((m, k), dtype), T.Tensor((m, n), dtype)

    if bias_dtype:

        @T.prim_func
        def linear(x: x_type, weight: weight_type, bias: T.Tensor((n,), bias_dtype), y: y_type):
            compute(x, weight, bias, y)
    else:

        @T.prim_func
        def linear(x: x_type, weight: weight_type, y: y_type):
            compute(x, weight, None, y)

    return linear


def batched_matmul(machine, dtype):
    batch, m, n, k = T.dynamic("batch, m, n, k")

    @T.prim_func
    def matmul(
        a: T.Tensor((batch, m, k), dtype),
        b: T.Tensor((batch, k, n), dtype),
        y: T.Tensor((batch, m, n), dtype),
    ):
        for each, i, j in T.grid(batch, m, n):
            total = T.alloc_var(T.float32, 0)
            for r in range(k):
                total += T.float32(a[each, i, r]) * T.float32(b[each, r, j])
            y[each, i, j] = total

    return matmul


def matrix_times_vector(machine, dtype):
    m, k = T.dynamic("m, k")

    @T.prim_func
    def matmul(a: T.Tensor((m, k), dtype), b: T.Tensor((k,), dtype), y: T.Tensor((m,), dtype)):
        for i in range(m):
            total = T.alloc_var(T.float32, 0)
            for r in range(k):
                total += T.float32(a[i, r]) * T.float32(b[r])
            y[i] = total

    return matmul
