"""`tilery.ops` against NumPy and PyTorch. Each figure is the peer's time over ours.

Run: python benchmarks/ops.py [matmul] [few_rows] [linear] [attention] [rows] [quantized]

On a busy machine, give every library one thread and pass --cpu-time, which leaves out the waits for a core.
"""

import math
import sys
import time
from functools import partial

import numpy as np
import timing
import torch
from dense import compare, label, products, random
from torch.nn import functional

from tilery import ops

SQUARES = [(size,) * 3 for size in (256, 512, 1024, 2048)]
TRANSFORMER_SHAPES = [(512, 3072, 768), (512, 768, 3072)]
RAGGED_SHAPES = [(1000, 1000, 1000), (1531, 1217, 1409)]
SIZE = 4096


def time_matmuls(shapes):
    for m, n, k in shapes:
        a, b = random(m, k), random(k, n)
        compare(f"matmul {label((m, n, k))}", {"": partial(ops.matmul, a, b)}, products(a, b), 2 * m * n * k)


def matmul():
    time_matmuls(SQUARES + TRANSFORMER_SHAPES + RAGGED_SHAPES)


def few_rows():
    time_matmuls((rows, SIZE, SIZE) for rows in (1, 4, 16))


def linear(m=512, n=3072, k=768):
    arrays = random(m, k), random(n, k) / math.sqrt(k), random(n)
    tensors = [*map(torch.from_numpy, arrays)]

    def eager(x, weight, bias):
        return functional.gelu(functional.linear(x, weight, bias))

    peers = {"PyTorch": partial(eager, *tensors), "compiled": partial(torch.compile(eager), *tensors)}
    ours = {"": partial(ops.linear, *arrays, "gelu")}
    compare(f"linear, bias and GELU {label((m, n, k))}", ours, peers, 2 * m * n * k)


def attention():
    for heads, length in [(12, 1024), (4, 4096)]:
        arrays = random(3, 1, heads, length, 64)
        peer = partial(
            functional.scaled_dot_product_attention, *map(torch.from_numpy, arrays), is_causal=True
        )
        ours = {"": partial(ops.attention, *arrays, causal=True)}
        compare(f"causal attention {heads}x{length}x64", ours, {"PyTorch": peer}, 128 * heads * length**2)


def rows(m=4096, n=1024):
    arrays = random(m, n), random(n), random(n)
    x, weight, bias = map(torch.from_numpy, arrays)
    for name, ours, peer in [
        ("softmax", partial(ops.softmax, arrays[0]), partial(torch.softmax, x, -1)),
        ("RMS norm", partial(ops.rms_norm, *arrays[:2]), partial(torch.rms_norm, x, (n,), weight, 1e-6)),
        ("layer norm", partial(ops.layer_norm, *arrays), partial(torch.layer_norm, x, (n,), weight, bias)),
    ]:
        compare(f"{name} {m}x{n}", {"": ours}, {"PyTorch": peer})


def quantized(copies=8):
    """Each call goes through several copies of the weights, so that even the int4 ones exceed the cache."""
    x, weight = random(1, SIZE), random(SIZE, SIZE)

    def through(function, weights):
        return lambda: [function(x, each) for each in weights][-1]

    for bits in (4, 8):
        packed = [ops.quantize(weight, bits) for _ in range(copies)]
        rounded = packed[0].dequantize()
        peers = {"float32": through(ops.linear, [rounded.copy() for _ in packed])}
        np.testing.assert_allclose(peers["float32"](), x @ rounded.T, atol=1e-2)
        compare(f"int{bits} gemv {SIZE}x{SIZE}", {"": through(ops.quantized_linear, packed)}, peers)
        ours = {"int8 activations": through(partial(ops.quantized_linear, int8_activations=True), packed)}
        compare(f"int{bits} gemv {SIZE}x{SIZE},", ours, peers, tolerance=2e-2)


if __name__ == "__main__":
    sections = {each.__name__: each for each in (matmul, few_rows, linear, attention, rows, quantized)}
    if "--cpu-time" in sys.argv:
        sys.argv.remove("--cpu-time")
        timing.clock = time.thread_time
    for name in sys.argv[1:] or sections:
        sections[name]()
