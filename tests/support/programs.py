"""Small programs for the tests of compiling and calling, and a way to use them in a new process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import tilery.language as T


def scale(n=8, dtype="float32", block=64):
    """Y = 2 * X. `n` may be dynamic."""

    @T.prim_func
    def scale(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=64) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = X[b * block + i] * 2

    return scale


def axpy(n=8):
    """Y += alpha * X + shift."""

    @T.prim_func
    def axpy(alpha: T.float32, X: T.Tensor((n,), "float32"), shift: T.int32, Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 64), threads=64) as b:
            for i in T.Parallel(64):
                Y[b * 64 + i] += alpha * X[b * 64 + i] + shift

    return axpy


def strided_copy():
    m, n, x0, x1, y0, y1 = T.dynamic("m, n, x0, x1, y0, y1")

    @T.prim_func
    def strided_copy(X: T.StridedTensor((m, n), (x0, x1)), Y: T.StridedTensor((m, n), (y0, y1))):
        with T.Kernel(m, threads=32) as i:
            for j in T.Parallel(n):
                Y[i, j] = X[i, j]

    return strided_copy


def matmul(m, n, k, dtype="float32", block=32):
    @T.prim_func
    def matmul(A: T.Tensor((m, k), dtype), B: T.Tensor((k, n), dtype), C: T.Tensor((m, n), "float32")):
        with T.Kernel(T.ceildiv(n, block), T.ceildiv(m, block), threads=128) as (bx, by):
            a = T.alloc_shared((block, block), dtype)
            b = T.alloc_shared((block, block), dtype)
            total = T.alloc_fragment((block, block), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, block), num_stages=2):
                T.copy(A[by * block, step * block], a)
                T.copy(B[step * block, bx * block], b)
                T.gemm(a, b, total)
            T.copy(total, C[by * block, bx * block])

    return matmul


def softmax(m, n):
    @T.prim_func
    def softmax(X: T.Tensor((m, n), "float32"), Y: T.Tensor((m, n), "float32")):
        with T.Kernel(T.ceildiv(m, 4), threads=128) as b:
            rows = T.alloc_fragment((4, n), "float32")
            folded = T.alloc_fragment((4,), "float32")
            T.copy(X[b * 4, 0], rows)
            T.reduce_max(rows, folded, dim=1)
            for i, j in T.Parallel(4, n):
                rows[i, j] = T.exp(rows[i, j] - folded[i])
            T.reduce_sum(rows, folded, dim=1)
            for i, j in T.Parallel(4, n):
                Y[b * 4 + i, j] = rows[i, j] / folded[i]

    return softmax


def start_python(code, **environment):
    """A new process that runs `code`, with `np`, `tilery` and `programs` imported."""
    header = "import numpy as np\nimport tilery\nfrom support import programs\n"
    search_path = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    )
    changes = {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        [sys.executable, "-c", header + textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": search_path, **changes},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What the process printed, once it has succeeded."""
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()


def run_python(code, **environment):
    return finish(start_python(code, **environment))
