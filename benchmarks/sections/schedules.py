"""Plain loops and index notation under the default schedules, against NumPy and PyTorch."""

from functools import partial

import numpy as np

import tilery
import tilery.language as T
from benchmarks.bench import BRIEF
from benchmarks.workloads import EPSILON, label, race_matmul, race_product, race_rows, random

SHAPES = [(512,) * 3, (1000,) * 3, (1024,) * 3, (1531, 1217, 1409), (2048,) * 3]
SIZE = 4096


def product(m, n, k, is_transposed=False):
    """A function for `a @ b`. If `is_transposed`, b is the transpose of a contiguous matrix."""

    @T.prim_func
    def product(A: T.Tensor((m, k)), B: T.Tensor((n, k) if is_transposed else (k, n)), C: T.Tensor((m, n))):
        for i, j in T.grid(m, n):
            C[i, j] = 0
            for r in range(k):
                C[i, j] += A[i, r] * (B[j, r] if is_transposed else B[r, j])

    kernel = tilery.compile(product, out_idx=[2])
    return (lambda a, b: kernel(a, b.T)) if is_transposed else kernel


def softmax(m, n):
    @T.prim_func
    def softmax(X: T.Tensor((m, n)), Y: T.Tensor((m, n))):
        for i in range(m):
            largest = T.alloc_var(T.float32, -T.infinity(T.float32))
            total = T.alloc_var(T.float32, 0)
            for j in range(n):
                largest = T.max(largest, X[i, j])
            for j in range(n):
                total += T.exp(X[i, j] - largest)
            for j in range(n):
                Y[i, j] = T.exp(X[i, j] - largest) / total

    return tilery.compile(softmax, out_idx=[1])


def rms_norm(m, n):
    @T.prim_func
    def rms_norm(X: T.Tensor((m, n)), weight: T.Tensor((n,)), Y: T.Tensor((m, n))):
        for i in range(m):
            squares = T.alloc_var(T.float32, 0)
            for j in range(n):
                squares += X[i, j] * X[i, j]
            for j in range(n):
                Y[i, j] = X[i, j] * T.rsqrt(squares / n + EPSILON) * weight[j]

    return tilery.compile(rms_norm, out_idx=[2])


def layer_norm(m, n):
    @T.prim_func
    def layer_norm(X: T.Tensor((m, n)), weight: T.Tensor((n,)), bias: T.Tensor((n,)), Y: T.Tensor((m, n))):
        for i in range(m):
            mean = T.alloc_var(T.float32, 0)
            squares = T.alloc_var(T.float32, 0)
            for j in range(n):
                mean += X[i, j]
            mean /= n
            for j in range(n):
                squares += (X[i, j] - mean) * (X[i, j] - mean)
            for j in range(n):
                Y[i, j] = (X[i, j] - mean) * T.rsqrt(squares / n + EPSILON) * weight[j] + bias[j]

    return tilery.compile(layer_norm, out_idx=[3])


def matmul(bench):
    for shape in SHAPES:
        race_matmul(bench, {"": product(*shape)}, *shape, effort=BRIEF)
    ours, a, b = {"": product(1024, 1024, 1024, True)}, random(1024, 1024), random(1024, 1024)
    race_product(bench, "matmul 1024x1024x1024, `A @ B.T`", ours, a, b.T, effort=BRIEF)


def einsum(bench):
    w, x, a = random(SIZE, SIZE), random(SIZE), random(1024, 1024)
    for subscripts, left, right in [
        ("ik,kj->ij", a, a),
        ("ik,k->i", w, x),
        ("k,kj->j", x, w),
        ("ik,kj->ij", w, random(SIZE, 4)),
    ]:
        work = f"einsum `{subscripts}` of {label(left.shape)} and {label(right.shape)}"
        race_product(bench, work, {"": partial(tilery.einsum, subscripts)}, left, right, effort=BRIEF)


def notation(bench, size=2048):
    a, x = random(size, size), random(size)
    for text, operands, peer, matrices in [
        ("B(i,j) = A(j,i)", {"A": a}, lambda: a.T.copy(), 2),
        ("B(i,j) = A(i,j) * x(j)", {"A": a, "x": x}, lambda: a * x, 2),
        ("y(i) = A(i,j)", {"A": a}, lambda: a.sum(1), 1),
        ("y(j) = A(i,j)", {"A": a}, lambda: a.sum(0), 1),
        ("s = A(i,j) * A(i,j)", {"A": a}, lambda: np.vdot(a, a), 1),
    ]:
        ours = {"": partial(tilery.evaluate, text, **operands)}
        bench.race(f"`{text}`, {size}x{size}", ours, {"NumPy": peer}, bytes=matrices * a.nbytes, effort=BRIEF)


def few_rows(bench):
    w = random(SIZE, SIZE)
    for is_transposed in (True, False):
        dynamic = product(T.dynamic("m"), SIZE, SIZE, is_transposed)
        for count in (1, 2, 4, 8, 16):
            ours = {"static": product(count, SIZE, SIZE, is_transposed), "dynamic": dynamic}
            work = f"`x @ W{'.T' * is_transposed}` {label((count, SIZE, SIZE))}"
            race_product(bench, work, ours, random(count, SIZE), w.T if is_transposed else w, effort=BRIEF)


def rows(bench):
    for operation, program in {"softmax": softmax, "RMS norm": rms_norm, "layer norm": layer_norm}.items():
        dynamic = program(*T.dynamic("m, n"))
        for shape in [(4096, 1024), (512, 8192)]:
            race_rows(bench, operation, {"static": program(*shape), "dynamic": dynamic}, *shape, effort=BRIEF)


SECTIONS = matmul, einsum, notation, few_rows, rows
