"""Work on each row of a matrix."""

import tilery.language as T
from tilery.ops.kernels.activations import ACTIVATIONS


def softmax(machine, dtype):
    m, n = T.dynamic("rows, width")

    @T.prim_func
    def softmax(x: T.Tensor((m, n), dtype), y: T.Tensor((m, n), dtype)):
        for i in range(m):
            largest = T.alloc_var(T.float32, -T.infinity(T.float32))
            total = T.alloc_var(T.float32, 0)
            for j in range(n):
                largest = T.max(largest, T.float32(x[i, j]))
            # T.max skips a NaN, but the sum spreads it over the row.
            for j in range(n):
                total += T.exp(T.float32(x[i, j]) - largest)
            share = 1 / total
            for j in range(n):
                y[i, j] = T.exp(T.float32(x[i, j]) - largest) * share

    return softmax


def _median(a, b, c):
    return T.max(T.min(a, b), T.min(T.max(a, b), c))


def layer_norm(machine, dtype, weight_dtype, bias_dtype, n):
    m = T.dynamic("rows")

    @T.prim_func
    def layer_norm(
        x: T.Tensor((m, n), dtype),
        weight: T.Tensor((n,), weight_dtype),
        bias: T.Tensor((n,), bias_dtype),
        eps: T.float32,
        y: T.Tensor((m, n), dtype),
    ):
        for i in range(m):
            total = T.alloc_var(T.float32, 0)
            squares = T.alloc_var(T.float32, 0)
            # Sums start from a typical element, so that a spread which is tiny beside the mean survives them.
            typical = _median(*(T.float32(x[i, at]) for at in (0, n // 2, n - 1)))
            for j in range(n):
                total += T.float32(x[i, j]) - typical
            mean = total / n
            for j in range(n):
                centred = T.float32(x[i, j]) - typical - mean
                squares += centred * centred
            scale = T.rsqrt(squares / n + eps)
            for j in range(n):
                centred = T.float32(x[i, j]) - typical - mean
                y[i, j] = centred * scale * T.float32(weight[j]) + T.float32(bias[j])

    return layer_norm


def rms_norm(machine, dtype, weight_dtype, n):
    m = T.dynamic("rows")

    @T.prim_func
    def rms_norm(
        x: T.Tensor((m, n), dtype),
        weight: T.Tensor((n,), weight_dtype),
        eps: T.float32,
        y: T.Tensor((m, n), dtype),
    ):
        for i in range(m):
            squares = T.alloc_var(T.float32, 0)
            for j in range(n):
                squares += T.float32(x[i, j]) * T.float32(x[i, j])
            scale = T.rsqrt(squares / n + eps)
            for j in range(n):
                y[i, j] = T.float32(x[i, j]) * scale * T.float32(weight[j])

    return rms_norm


def gated(machine, dtype, n, activation):
    m = T.dynamic("rows")

    @T.prim_func
    def gated(x: T.Tensor((m, 2 * n), dtype), y: T.Tensor((m, n), dtype)):
        for i, j in T.grid(m, n):
            y[i, j] = ACTIVATIONS[activation](T.float32(x[i, j])) * T.float32(x[i, n + j])

    return gated
