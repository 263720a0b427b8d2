import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tilery
from examples.softmax import online_softmax, reference
from support.editing import in_new_process
from support.toolchains import require
from tilery.abi import KernelSettings

PROGRAM = """\
import numpy as np

import tilery
import tilery.language as T


@T.prim_func
def layer(A: T.Tensor((40, 32)), B: T.Tensor((32, 32)), C: T.Tensor((40, 32))):
    with T.Kernel(3) as bx:
        row = bx * 16
        a = T.alloc_shared((16, 16), "float32")
        b = T.alloc_shared((16, 32), "float32")
        acc = T.alloc_fragment((16, 32), "float32")
        top = T.alloc_fragment((16,), "float32")
        T.clear(acc)
        for k in T.Pipelined(2, num_stages=2):
            T.copy(A[row, k * 16], a)
            T.copy(B[k * 16, 0], b)
            T.gemm(a, b, acc)
        T.reduce_max(acc, top, dim=1)
        for i, j in T.Parallel(16, 32):
            column = 31 - j
            shifted = acc[i, j] - top[i]
            if column > 3:
                acc[i, j] = T.exp(shifted)
        for i, j in T.Parallel(16, 32):
            acc[i, j] *= 2
        T.copy(acc, C[row, 0])


settings = tilery.abi.KernelSettings(debug_symbols=True)
kernel = tilery.compile(layer, [2], target="cpu", settings=settings)
kernel(np.ones((40, 32), np.float32), np.ones((32, 32), np.float32))
"""
KERNEL_LINES = range(9, 29)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_gdb_stops_on_every_line_of_a_kernel(tmp_path, compiler):
    for program in ("gdb", compiler):
        require(shutil.which(program) is not None, program)
    (tmp_path / "mine.py").write_text(PROGRAM)
    # Only the first waits for the kernel to load, since gdb looks for each such one in every library.
    first, *others = (f"tbreak mine.py:{line}" for line in KERNEL_LINES)
    commands = ["set breakpoint pending on", first, "run", *others, *["continue"] * len(KERNEL_LINES)]
    options = [word for command in commands for word in ("-ex", command)]
    done = subprocess.run(
        ["gdb", "-batch", "-nx", *options, "--args", sys.executable, "mine.py"],
        cwd=tmp_path,
        env={**os.environ, "TILERY_CC": compiler, "TILERY_NUM_THREADS": "1", "DEBUGINFOD_URLS": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    stops = re.findall(r"Temporary breakpoint [\d.]+, (\w+) \(.*mine\.py:(\d+)\n\d+\t(.*)", done.stdout)
    assert sorted(int(line) for _, line, _ in stops) == list(KERNEL_LINES), done.stdout + done.stderr
    for function, line, shown in stops:
        assert "layer" in function and shown == PROGRAM.split("\n")[int(line) - 1]


def test_a_profiler_finds_the_symbols_after_the_process_has_ended():
    require(sys.platform == "linux", "Linux")
    maps = in_new_process(
        """
        kernel = compiled(settings=tilery.abi.KernelSettings(debug_symbols=True))
        print(open("/proc/self/maps").read())
        """
    )
    with open(re.search(r"\S+tilery-double_it\S+", maps)[0], "rb") as library:
        assert b"tl_double_it_copy_X_to_first" in library.read()


def test_debug_symbols_change_no_result(rng):
    x = rng.standard_normal((7, 300), np.float32)
    kernel = tilery.compile(
        online_softmax.get_tir(x), target="cpu", settings=KernelSettings(debug_symbols=True)
    )
    np.testing.assert_allclose(kernel(x), reference(x), rtol=1e-5)
