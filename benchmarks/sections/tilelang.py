"""What needs TileLang and nvcc, though no GPU: compile times, and the simulator on TileLang's PTX."""

import importlib
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import ROOT, processes
from benchmarks.bench import Missing, check
from benchmarks.results import COST

PROGRAMS = {
    "matmul": {"M": 4096, "N": 4096, "K": 4096, "block_M": 128, "block_N": 128, "block_K": 32},
    "attention": {"heads": 32, "seq_len": 4096, "dim": 64, "block_M": 64, "block_N": 64},
}
COMPILE_ARCH, COMPILE_ROUNDS = "sm_80", 2


def _nvcc():
    if found := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
        return found
    raise Missing("nvcc", "not on the path")


def through_nvcc(tilelang, func, arch, kind):
    """TileLang's kernel as "ptx" or a "cubin"."""
    with tilelang.tvm.target.Target({"kind": "cuda", "arch": arch}) as target:
        source = tilelang.lower(func, target=target).kernel_source
    home = Path(tilelang.__file__).parent
    options = ["-std=c++20", f"-arch={arch}", "-w", f"-I{home}/src", f"-I{home}/3rdparty/cutlass/include"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        subprocess.run([_nvcc(), f"-{kind}", *options, "kernel.cu"], cwd=folder, check=True)
        return Path(folder, f"kernel.{kind}").read_bytes()


def example_in(package, program, folder):
    copy = Path(folder, f"{program}.py")
    copy.write_text((ROOT / "examples" / copy.name).read_text().replace("tilery", package))
    return runpy.run_path(str(copy))[program]


def compile(bench):
    """From tracing to a cubin, in a new process with an empty cache: we use NVRTC, and TileLang nvcc."""
    bench.require("tilelang")
    bench.require("cuda")
    _nvcc()
    if not bench.options.is_timing:
        return
    steps = {
        "tilery": f"tilery.compile(func, target='cuda -arch={COMPILE_ARCH}').get_ptx()",
        "tilelang": f"through_nvcc(tilelang, func, {COMPILE_ARCH!r}, 'cubin')",
    }

    def seconds(package, program):
        with tempfile.TemporaryDirectory() as folder:
            return processes.seconds(
                f"func = factory.get_tir(**{PROGRAMS[program]}, dtype='float16'); {steps[package]}",
                f"import {package}; from {__name__} import example_in, through_nvcc\n"
                f"factory = example_in({package!r}, {program!r}, {folder!r})",
                TILERY_CACHE_DIR=folder,
                TILELANG_CACHE_DIR=folder,
            )

    for program in PROGRAMS:
        rounds = [[seconds(package, program) for package in steps] for _ in range(COMPILE_ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        bench.record(f"{program} for {COMPILE_ARCH}", ours / theirs, COST, peer="TileLang",
                     seconds=ours, peer_seconds=theirs)  # fmt: skip


def simulator(bench):
    """Nothing is timed: the simulator must give the right results and find no fault."""
    tilelang = bench.require("tilelang")
    ptxsim, kernels = map(importlib.import_module, ("tilery.ptxsim", "benchmarks.sections.tilelang_kernels"))

    def simulate(work, func, name, grid, threads, args, result, expected, cluster=None):
        ptx = through_nvcc(tilelang, func, "sm_90a", "ptx").decode()
        report = ptxsim.run(ptx, f"{name}_kernel", grid, threads, args, 64 * 1024, cluster)
        check(work, result, expected, tolerance=0)
        bench.record(work, report.instructions.total(), "warp instructions with no finding")

    rng = np.random.default_rng(0)
    a, b, c = (
        rng.integers(-4, 5, shape).astype(np.float16) for shape in [(200, 320), (320, 136), (200, 136)]
    )
    maps = [ptxsim.TensorMap(array, (rows, 64), 128) for array, rows in [(a, 128), (b, 64), (c, 128)]]
    simulate("matmul", kernels.matmul, "matmul", (2, 2), 384, maps, c, a.astype(float) @ b.astype(float))
    for work, in_bulk in [("a block-to-block copy", True), ("remote stores", False)]:
        x, y = rng.standard_normal((2, 2, 256), np.float32)
        simulate(work, kernels.exchange(in_bulk), "exchange", 2, 128, [x, y], y, x[::-1], cluster=2)
    x, y = a[:64, :64].copy(), np.zeros((2, 64, 64), np.float16)
    args = [ptxsim.TensorMap(x, (64, 64)), y]
    simulate("tensor multicast", kernels.multicast, "multicast", 2, 128, args, y, [x, x], cluster=2)


SECTIONS = compile, simulator
