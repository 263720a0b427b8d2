"""The example kernels against NumPy and PyTorch. Each figure is the peer's time over ours.

Run: python benchmarks/dense.py [matmul] [variants] [gemv] [attention] [rows] [threads]
"""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from timing import race, report

import tilery
import tilery.language as T

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import attention as attention_example
import gemv as gemv_example
import matmul as matmul_example
import norm as norm_example
import softmax as softmax_example

GPU_TILE = (128, 128, 32)
LARGE_TILES = [(256, 256, 128), (256, 320, 64)]
MATMUL_SHAPES = [
    (1024,) * 3,
    (1536,) * 3,
    (2048,) * 3,
    (8192, 512, 512),
    (1000, 1000, 1000),
    (1531, 1217, 1409),
]
rng = np.random.default_rng(0)


def random(*shape):
    return rng.standard_normal(shape, np.float32)


def compare(work, ours, peers, flops=None, tolerance=1e-4):
    """Check each of `ours` against the first peer, then time them against the fastest."""
    expected = np.asarray(next(iter(peers.values()))())
    for function in ours.values():
        error = np.abs(np.asarray(function(), np.float32) - expected).max()
        assert error <= tolerance * np.abs(expected).max(), f"{work} is wrong by {error}"
    times = race(ours | peers)
    fastest = min(peers, key=times.get)
    for name in ours:
        report(f"{work} {name}", times[name], times[fastest], fastest, flops)


def products(a, b):
    tensors = torch.from_numpy(a), torch.from_numpy(b)
    return {"NumPy": lambda: a @ b, "PyTorch": lambda: torch.matmul(*tensors)}


def call(kernel, *arguments):
    return lambda: kernel(*arguments)


def label(sizes):
    return "x".join(map(str, sizes))


def matmul():
    for m, n, k in MATMUL_SHAPES:
        a, b = random(m, k), random(k, n)
        ours = {
            f"tile {label(tile)}": call(matmul_example.matmul(m, n, k, *tile), a, b)
            for tile in (GPU_TILE, *LARGE_TILES)
        }
        compare(f"matmul {label((m, n, k))}", ours, products(a, b), 2 * m * n * k)


def variants(size=1024):
    a, b = random(size, size), random(size, size)
    for tile in (GPU_TILE, LARGE_TILES[0]):
        static = {"float32": call(matmul_example.matmul(size, size, size, *tile), a, b)}
        ours = {"dynamic": call(matmul_example.matmul(*T.dynamic("m, n, k"), *tile), a, b)}
        for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16)):
            kernel = matmul_example.matmul(size, size, size, *tile, dtype.name)
            ours[dtype.name] = call(kernel, a.astype(dtype), b.astype(dtype))
        compare(f"matmul {size}^3 tile {label(tile)}", ours, static, 2 * size**3, tolerance=2e-2)


def gemv(size=4096):
    a, x = random(size, size), random(size)
    programs = gemv_example.gemv, gemv_example.gemv_split, gemv_example.gemv_tiled
    ours = {each.__name__: call(tilery.compile(each(size, size), [2]), a, x) for each in programs}
    compare(f"gemv {size}x{size}", ours, products(a, x), 2 * size**2)


def attention(heads=12, tokens=1024, dim=64):
    arrays = [random(1, heads, tokens, dim) for _ in "qkv"]
    tensors = list(map(torch.from_numpy, arrays))
    for causal in (False, True):
        ours = {
            f"tile {label(tile)}": call(
                attention_example.attention(1, heads, tokens, dim, causal, *tile), *arrays
            )
            for tile in ((64, 64), (128, 128))
        }

        def peer(causal=causal):
            return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)

        flops = 4 * heads * tokens**2 * dim / (1 + causal)
        compare(
            f"attention {label((heads, tokens, dim))}{' causal' * causal}", ours, {"PyTorch": peer}, flops
        )


def rows(m=4096, n=1024):
    arrays = random(m, n), random(n), random(n)
    x, weight, bias = map(torch.from_numpy, arrays)
    softmax = {"": call(softmax_example.softmax, arrays[0])}
    compare(f"softmax {m}x{n}", softmax, {"PyTorch": lambda: torch.softmax(x, -1)})
    layer_norm = {"": call(norm_example.layer_norm, *arrays)}
    compare(f"layer norm {m}x{n}", layer_norm, {"PyTorch": lambda: torch.layer_norm(x, (n,), weight, bias)})


def large_matmul_seconds(size=2048):
    kernel = matmul_example.matmul(size, size, size, *LARGE_TILES[0])
    return race({"": call(kernel, random(size, size), random(size, size))})[""]


def threads():
    """The pool's size is fixed when it starts, so each size has a process of its own."""
    command = [sys.executable, "-c", "import dense; print(dense.large_matmul_seconds())"]
    one, two = (
        float(
            subprocess.check_output(
                command, cwd=Path(__file__).parent, env=os.environ | {"TILERY_NUM_THREADS": count}
            )
        )
        for count in "12"
    )
    report("matmul 2048^3, two threads", two, one, "one")


if __name__ == "__main__":
    sections = {each.__name__: each for each in (matmul, variants, gemv, attention, rows, threads)}
    for name in sys.argv[1:] or sections:
        sections[name]()
