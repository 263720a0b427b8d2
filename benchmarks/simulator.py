"""How long the simulator takes over Triton's 256^3 float16 matmul, with every check. The aim is under 5 s."""

import runpy
import time
from pathlib import Path

import numpy as np

SIZE = 256


def main():
    kernels = runpy.run_path(str(Path(__file__).parent.parent / "tests/ptxsim/triton_kernels.py"))
    a, b = np.random.default_rng(0).integers(-4, 5, (2, SIZE, SIZE)).astype(np.float16)
    for tile in (128, 64):
        args = [a, b, np.zeros((SIZE, SIZE), np.float32)]
        constants = dict.fromkeys("MNK", SIZE) | {"TILE": tile, "DEPTH": 32, "FLIP_A": False, "FLIP_B": False}
        kernels["ptx_of"](kernels["matmul"], args, **constants)  # Triton's own time is left out.
        start = time.perf_counter()
        report = kernels["launch"](kernels["matmul"], (SIZE // tile,) * 2, args, **constants)
        seconds = time.perf_counter() - start
        np.testing.assert_array_equal(args[2], a.astype(np.float32) @ b.astype(np.float32))
        counts = f"{report.instructions.total()} warp instructions, {report.bank_conflicts} bank conflicts"
        print(f"tile {tile}x{tile}x32: {seconds:.2f} s for {counts}")
    c = np.zeros((SIZE, SIZE // 2), np.float16)
    for _ in range(2):  # The first launch has Triton's own time.
        start = time.perf_counter()
        sizes = {"M": SIZE, "N": SIZE // 2, "K": SIZE}
        kernels["launch"](kernels["matmul_in_roles"], SIZE // 128, [a, b[: SIZE // 2], c], arch=90, **sizes)
        seconds = time.perf_counter() - start
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b[: SIZE // 2].astype(np.float32).T)
    print(f"sm_90a, a producer and two consumers, half the columns: {seconds:.2f} s")


if __name__ == "__main__":
    main()
