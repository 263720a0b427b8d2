import json
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tilery.cli.app import app

KERNELS = """\
import tilery
import tilery.language as T

n = T.dynamic("n")
print("loading")


@tilery.jit(out_idx=[-1])
def factory(size, factor=2.0, dtype="float32"):
    @T.prim_func
    def kernel(X: T.Tensor((size,), dtype), Y: T.Tensor((size,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(size):
                Y[i] = X[i] * factor

    return kernel


@tilery.jit
def eager(X, step: T.int32, rows=2):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), T.int32)
    Y = T.empty((M, N), T.int32)
    with T.Kernel(T.ceildiv(M, rows)) as b:
        for i, j in T.Parallel(rows, N):
            Y[b * rows + i, j] = X[b * rows + i, j] + step
    return Y


@T.prim_func
def bare(X: T.Tensor((n + 1,), T.float32), Sum: T.Tensor((1,), T.float32)):
    with T.Kernel(1):
        for i in T.Parallel(n):
            T.atomic_add(Sum[0], X[i])
            X[i] += 1


def plain(size=32):
    @T.prim_func
    def kernel(A: T.Tensor((size, size), T.float32), C: T.Tensor((size, size), T.float32)):
        with T.Kernel(1):
            a = T.alloc_shared((size, size), T.float32)
            c = T.alloc_fragment((size, size), T.float32)
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)

    return kernel


def main():
    raise SystemExit("main ran")


if __name__ == "__main__":
    main()
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in a directory that holds kernels.py, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("kernels.py").write_text(KERNELS)

    def invoke(line, status=0):
        """Gives the report, parsed if it is JSON, or else the error."""
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in line else result.stdout or result.stderr

    return invoke
