"""How long the PTX simulator takes over Triton's float16 matmuls, with every check."""

import runpy

import numpy as np

from benchmarks import ROOT
from benchmarks.workloads import label

SIZE = 256


def matmul(bench):
    bench.require("triton")
    kernels = runpy.run_path(str(ROOT / "tests/ptxsim/triton_kernels.py"))
    a, b = np.random.default_rng(0).integers(-4, 5, (2, SIZE, SIZE)).astype(np.float16)

    def race(work, kernel, grid, right, expected, **constants):
        def launch():  # Triton compiles in the first call, which is the check.
            c = np.zeros_like(expected)
            kernels["launch"](kernels[kernel], grid, [a, right, c], M=SIZE, N=c.shape[1], K=SIZE, **constants)
            return c

        work = f"matmul {label((*expected.shape, SIZE))} {work}"
        bench.race(work, {"": launch}, expected=expected, tolerance=0, effort=0)

    product = a.astype(np.float32) @ b.astype(np.float32)
    for tile in (128, 64):
        constants = {"TILE": tile, "DEPTH": 32, "FLIP_A": False, "FLIP_B": False}
        race(f"for sm_80, in tiles of {tile}", "matmul", (SIZE // tile,) * 2, b, product, **constants)
    half = np.ascontiguousarray(b.T[: SIZE // 2])
    expected = np.ascontiguousarray(product[:, : SIZE // 2], np.float16)
    race(
        "for sm_90a, with a producer and two consumers",
        "matmul_in_roles",
        SIZE // 128,
        half,
        expected,
        arch=90,
    )


SECTIONS = (matmul,)
