"""Oclgrind, a simulator that shares nothing with Tilery, looks for races and stray accesses."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.toolchains import require, require_module

SCRIPT = """
import sys
import numpy as np
import tilery
import tilery.language as T
from support import programs
from tilery.drivers.devices import attached

@T.prim_func
def totals(A: T.Tensor((6, 40), T.float16), Rows: T.Tensor(6, T.float32), Sum: T.Tensor(3, T.float16)):
    with T.Kernel(2, threads=32) as b:
        tile = T.alloc_shared((3, 40), T.float16)
        rows = T.alloc_fragment(3, T.float32)
        T.copy(A[b * 3, 0], tile)
        T.cumsum(tile, dim=1)
        T.reduce_max(tile, rows, dim=1)
        T.copy(rows, Rows[b * 3])
        for i in T.Parallel(3):
            T.atomic_add(Sum[i], rows[i])

assert "Oclgrind" in attached("opencl").name
a = np.ones((19, 21), np.float32)
product = tilery.compile(programs.matmul(19, 19, 21, block=16), out_idx=[2], target="opencl")
assert (product(a, a.T.copy()) == 21).all()
sums = np.zeros(3, np.float16)
assert (tilery.compile(totals, out_idx=[1], target="opencl")(np.ones((6, 40), np.float16), sums) == 40).all()
assert (sums == 80).all()
print("now without barriers", file=sys.stderr, flush=True)
product.with_source(product.kernel_source.replace("barrier(", "(void)("))(a, a.T.copy())
"""


def test_kernels_have_no_race_until_their_barriers_are_deleted(tmp_path):
    require_module("pyopencl")
    require(shutil.which("oclgrind") is not None, "Oclgrind")
    (script := tmp_path / "kernels.py").write_text(SCRIPT)
    command = ["oclgrind", "--data-races", "--uniform-writes", "--max-errors", "3", sys.executable, script]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = done.stderr.split("now without barriers")
    assert not before.strip()
    assert "data race" in after
