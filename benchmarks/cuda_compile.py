"""A cold compile of the same program to a cubin, in Tilery and in TileLang. No GPU is needed.

Each compile is the first of a new process with an empty cache. The clock starts after the package's import,
and covers tracing, lowering and the CUDA compiler: NVRTC for Tilery, and for TileLang its default, nvcc.

Run, with tilelang importable and nvcc on the path: python benchmarks/cuda_compile.py [ARCH]
"""

import importlib
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
PROGRAMS = {
    "matmul": {"M": 4096, "N": 4096, "K": 4096, "block_M": 128, "block_N": 128, "block_K": 32},
    "attention": {"heads": 32, "seq_len": 4096, "dim": 64, "block_M": 64, "block_N": 64},
}
ROUNDS = 2


def compile_once(package_name, program, arch, folder):
    """Seconds in all, and of those the seconds that TileLang takes before nvcc."""
    package = importlib.import_module(package_name)
    copy = Path(folder, f"{program}.py")
    copy.write_text((EXAMPLES / copy.name).read_text().replace("tilery", package_name))
    factory = runpy.run_path(str(copy))[program]
    start = time.perf_counter()
    func = factory.get_tir(**PROGRAMS[program], dtype="float16")
    if package_name == "tilery":
        package.compile(func, target=f"cuda -arch={arch}").get_ptx()
        return (time.perf_counter() - start,)
    with package.tvm.target.Target({"kind": "cuda", "arch": arch}) as target:
        Path(folder, "kernel.cu").write_text(package.lower(func, target=target).kernel_source)
    lowered, home = time.perf_counter(), Path(package.__file__).parent
    includes = [f"-I{home / 'src'}", f"-I{home / '3rdparty/cutlass/include'}"]
    subprocess.run(
        ["nvcc", "-std=c++20", "-cubin", f"-arch={arch}", *includes, "kernel.cu"], cwd=folder, check=True
    )
    return time.perf_counter() - start, lowered - start


def in_new_process(package_name, program, arch):
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("TILERY_CACHE_DIR", "TILELANG_CACHE_DIR"), folder)
        command = [sys.executable, __file__, "--once", package_name, program, arch, folder]
        output = subprocess.run(
            command, env=os.environ | caches, check=True, stdout=subprocess.PIPE, text=True
        )
    return [float(word) for word in output.stdout.splitlines()[-1].split()]


def main(arch="sm_80", *programs):
    for program in programs or PROGRAMS:
        rounds = [
            [in_new_process(name, program, arch) for name in ("tilery", "tilelang")] for _ in range(ROUNDS)
        ]
        (ours,), (theirs, lowering) = map(min, zip(*rounds, strict=True))
        print(
            f"{program} for {arch}: {ours / theirs:.2f} of TileLang's time "
            f"({ours:.2f} s against {theirs:.2f} s, of which {lowering:.2f} s is before nvcc)"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--once"]:
        print(*compile_once(*sys.argv[2:]))
    else:
        main(*sys.argv[1:])
