"""Plain loop nests. Each function gives a program, whose output comes last, and a NumPy reference."""

import numpy as np

import tilery.language as T


def matmul(m, n, k, dtype="float32", transpose_a=False, transpose_b=False):
    total = "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def matmul(
        A: T.Tensor((k, m) if transpose_a else (m, k), dtype),
        B: T.Tensor((n, k) if transpose_b else (k, n), dtype),
        bias: T.Tensor((n,), total),
        C: T.Tensor((m, n), total),
    ):
        for i, j in T.grid(m, n):
            acc = T.alloc_var(total, 0)
            for r in range(k):
                a, b = A[r, i] if transpose_a else A[i, r], B[j, r] if transpose_b else B[r, j]
                acc += T.cast(a, total) * T.cast(b, total)
            C[i, j] = T.max(acc + bias[j], 0)

    def reference(a, b, bias):
        a, b = (a.T if transpose_a else a).astype(total), (b.T if transpose_b else b).astype(total)
        return np.maximum(a @ b + bias, 0)

    return matmul, reference


def gemv(n, k, dtype="float32", transposed=False):
    @T.prim_func
    def gemv(
        A: T.Tensor((k, n) if transposed else (n, k), dtype), x: T.Tensor((k,), dtype), y: T.Tensor((n,))
    ):
        for i, r in T.grid(n, k):
            if r == 0:
                y[i] = 0
            y[i] += T.float32(A[r, i] if transposed else A[i, r]) * T.float32(x[r])

    return gemv, lambda a, x: (a.T if transposed else a).astype(np.float32) @ x.astype(np.float32)


def int4_gemv(n, k, group=32):
    """Two weights in each byte, and a scale for each group. They are unpacked in a nest of their own."""

    @T.prim_func
    def int4_gemv(
        Q: T.Tensor((n, k // 2), "int8"),
        scales: T.Tensor((n, k // group)),
        x: T.Tensor((k,)),
        y: T.Tensor((n,)),
    ):
        W = T.alloc_buffer((n, k), "float32")
        for i, r in T.grid(n, k):
            W[i, r] = (((T.int32(Q[i, r // 2]) >> r % 2 * 4) & 15) - 8) * scales[i, r // group]
        for i in range(n):
            y[i] = 0
        for i, r in T.grid(n, k):
            y[i] += x[r] * W[i, r]

    def reference(q, scales, x):
        weights = np.stack([q & 15, q >> 4 & 15], -1).reshape(n, k) - 8
        return (weights * np.repeat(scales, group, 1)) @ x

    return int4_gemv, reference


def softmax(m, n):
    @T.prim_func
    def softmax(X: T.Tensor((m, n)), Y: T.Tensor((m, n))):
        largest, total = T.alloc_buffer((m,)), T.alloc_buffer((m,))
        for i in range(m):
            largest[i] = -T.infinity(T.float32)
            total[i] = 0
        for i, j in T.grid(m, n):
            largest[i] = T.max(largest[i], X[i, j])
        for i, j in T.grid(m, n):
            Y[i, j] = T.exp(X[i, j] - largest[i])
        for i, j in T.grid(m, n):
            total[i] += Y[i, j]
        for i, j in T.grid(m, n):
            Y[i, j] /= total[i]

    return softmax, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)


def layer_norm(m, n):
    @T.prim_func
    def layer_norm(X: T.Tensor((m, n)), weight: T.Tensor((n,)), Y: T.Tensor((m, n))):
        total, squares = T.alloc_var(T.float32), T.alloc_var(T.float32)
        for i in range(m):
            total = 0
            squares = 0
            for j in range(n):
                total += X[i, j]
                squares += X[i, j] * X[i, j]
            mean = total / n
            scale = T.rsqrt(squares / n - mean * mean + 1e-5)
            for j in range(n):
                Y[i, j] = (X[i, j] - mean) * scale * weight[j]

    def reference(x, weight):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight

    return layer_norm, reference


def column_maxima(m, n):
    @T.prim_func
    def column_maxima(X: T.Tensor((m, n)), y: T.Tensor((n,))):
        for j in range(n):
            y[j] = X[0, j]
            for i in range(1, m):
                if X[i, j] > y[j]:
                    y[j] = X[i, j]

    return column_maxima, lambda x: x.max(0)


def transpose(m, n, dtype="float32"):
    @T.prim_func
    def transpose(A: T.Tensor((m, n), dtype), B: T.Tensor((n, m), dtype)):
        for i, j in T.grid(m, n):
            B[j, i] = A[i, j]

    return transpose, np.transpose


def scale_rows(m, n):
    @T.prim_func
    def scale_rows(A: T.Tensor((m, n)), s: T.Tensor((m,)), B: T.Tensor((m, n))):
        for j, i in T.grid(n, m):
            B[i, j] = A[i, j] * s[i] + j

    return scale_rows, lambda a, s: a * s[:, None] + np.arange(a.shape[1])


def running_sums(m, n):
    @T.prim_func
    def running_sums(A: T.Tensor((m, n)), B: T.Tensor((m, n))):
        for i, j in T.grid(m, n):
            B[i, j] = A[i, j] + B[i - 1, j]

    return running_sums, lambda a: a.cumsum(0)


def inputs_for(func, rng, **sizes):
    """Small whole numbers, which add exactly in any order. `sizes` gives the dynamic ones by name."""
    shapes = [
        [sizes[size.name] if hasattr(size, "name") else size.value for size in each.shape]
        for each in func.params
    ]
    return [
        rng.integers(-4, 5, shape).astype(each.dtype.numpy)
        for shape, each in zip(shapes, func.params[:-1], strict=False)
    ]


def check(kernel, func, reference, rng, **sizes):
    inputs = inputs_for(func, rng, **sizes)
    np.testing.assert_allclose(kernel(*inputs), reference(*inputs), rtol=2e-5, atol=1e-6)
