"""Plain loops under default schedules, against NumPy and PyTorch. Each figure is the peer's time over ours.

Run: python benchmarks/schedules.py [matmul] [gemv] [batches] [batches_nn] [notation] [rows] [others]

On a busy machine, give every library one thread and pass --cpu-time, which leaves out the waits for a core.
"""

import sys
import time

import numpy as np
import timing
import torch
from dense import call, compare, label, random

import tilery
import tilery.language as T

MATMUL_SHAPES = [(512,) * 3, (1024,) * 3, (2048,) * 3, (1000,) * 3, (1531, 1217, 1409)]
BATCHES = (2, 4, 8, 16)
SIZE = 4096


def product(m, n, k, transposed=False):
    """C = A @ B, or A @ B.T."""

    @T.prim_func
    def product(A: T.Tensor((m, k)), B: T.Tensor((n, k) if transposed else (k, n)), C: T.Tensor((m, n))):
        for i, j in T.grid(m, n):
            C[i, j] = 0
            for r in range(k):
                C[i, j] += A[i, r] * (B[j, r] if transposed else B[r, j])

    return tilery.compile(product, out_idx=[2])


def matmul():
    for m, n, k in MATMUL_SHAPES:
        a, b = random(m, k), random(k, n)
        ours = {"": call(product(m, n, k), a, b)}
        compare(f"matmul {label((m, n, k))}", ours, {"NumPy": lambda a=a, b=b: a @ b}, 2 * m * n * k)
    a, b = random(1024, 1024), random(1024, 1024)
    ours = {"": call(product(1024, 1024, 1024, True), a, b)}
    compare("matmul 1024^3, A @ B.T", ours, {"NumPy": lambda: a @ b.T}, 2 * 1024**3)


def times_matrix(counts, transposed):
    w = random(SIZE, SIZE)
    other = w.T if transposed else w
    dynamic = product(T.dynamic("m"), SIZE, SIZE, transposed)
    for count in counts:
        x = random(count, SIZE)
        ours = {"static": call(product(count, SIZE, SIZE, transposed), x, w), "dynamic": call(dynamic, x, w)}
        work = f"{count} x {SIZE} @ W{'.T' * transposed}"
        compare(work, ours, {"NumPy": lambda x=x: x @ other}, 2 * count * SIZE**2)


def gemv():
    times_matrix([1], True)
    times_matrix([1], False)


def batches():
    times_matrix(BATCHES, True)


def batches_nn():
    times_matrix(BATCHES, False)


def notation():
    w, x, few, a = random(SIZE, SIZE), random(SIZE), random(4, SIZE), random(1024, 1024)
    columns = random(SIZE, 4)
    for subscripts, operands, peer in [
        ("ik,kj->ij", (a, a), lambda: a @ a),
        ("ik,k->i", (w, x), lambda: w @ x),
        ("k,kj->j", (x, w), lambda: x @ w),
        ("ik,jk->ij", (few, w), lambda: few @ w.T),
        ("ik,kj->ij", (w, columns), lambda: w @ columns),
    ]:
        work = f"einsum {subscripts} {' '.join(label(each.shape) for each in operands)}"
        compare(work, {"": call(tilery.einsum, subscripts, *operands)}, {"NumPy": peer})


def softmax_of(m, n):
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


def norm_of(m, n, centres):
    @T.prim_func
    def norm(X: T.Tensor((m, n)), weight: T.Tensor((n,)), bias: T.Tensor((n,)), Y: T.Tensor((m, n))):
        for i in range(m):
            mean = T.alloc_var(T.float32, 0)
            squares = T.alloc_var(T.float32, 0)
            if centres:
                for j in range(n):
                    mean += X[i, j]
                mean /= n
            for j in range(n):
                squares += (X[i, j] - mean) * (X[i, j] - mean)
            for j in range(n):
                value = (X[i, j] - mean) * T.rsqrt(squares / n + 1e-5) * weight[j]
                Y[i, j] = value + bias[j] if centres else value

    return tilery.compile(norm, out_idx=[3])


def rows():
    for m, n in [(4096, 1024), (512, 8192)]:
        arrays = random(m, n), random(n), random(n)
        x, weight, bias = map(torch.from_numpy, arrays)
        shapes = {"static": (m, n), "dynamic": T.dynamic("m, n")}
        compare(
            f"softmax {m}x{n}",
            {name: call(softmax_of(*shape), arrays[0]) for name, shape in shapes.items()},
            {"PyTorch": lambda x=x: torch.softmax(x, -1)},
        )
        compare(
            f"layer norm {m}x{n}",
            {name: call(norm_of(*shape, True), *arrays) for name, shape in shapes.items()},
            {"PyTorch": call(torch.layer_norm, x, (n,), weight, bias)},
        )
        compare(
            f"RMS norm {m}x{n}",
            {"static": call(norm_of(m, n, False), *arrays)},
            {"PyTorch": call(torch.rms_norm, x, (n,), weight, 1e-5)},
        )


def others(size=2048):
    a, x = random(size, size), random(size)
    for text, operands, peer in [
        ("B(i,j) = A(j,i)", {"A": a}, lambda: a.T.copy()),
        ("B(i,j) = A(i,j) * x(j)", {"A": a, "x": x}, lambda: a * x),
        ("y(i) = A(i,j)", {"A": a}, lambda: a.sum(1)),
        ("y(j) = A(i,j)", {"A": a}, lambda: a.sum(0)),
        ("s = A(i,j) * A(i,j)", {"A": a}, lambda: np.vdot(a, a)),
    ]:
        ours = {"": lambda text=text, operands=operands: tilery.evaluate(text, **operands)}
        compare(f"{text}, {size}x{size}", ours, {"NumPy": peer})


if __name__ == "__main__":
    sections = {each.__name__: each for each in (matmul, gemv, batches, batches_nn, notation, rows, others)}
    if "--cpu-time" in sys.argv:
        sys.argv.remove("--cpu-time")
        timing.clock = time.thread_time
    for name in sys.argv[1:] or sections:
        sections[name]()
