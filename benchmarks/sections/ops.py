"""`tilery.ops`, with no tuning, against NumPy and PyTorch."""

import itertools
import math
from functools import partial

from benchmarks import machine
from benchmarks.bench import Missing
from benchmarks.workloads import EPSILON, label, race_attention, race_matmul, race_rows, random
from tilery import ops

# Each is (m, n, k).
SQUARES = [(size,) * 3 for size in (256, 512, 1024, 2048)]
TRANSFORMER_SHAPES = [(128, 2304, 768), (512, 3072, 768), (512, 768, 3072), (512, 576, 1536)]
RAGGED_SHAPES = [(257, 383, 511), (1000, 1000, 1000), (1531, 1217, 1409)]
FEW_ROWS = [*((rows, 4096, 4096) for rows in (1, 2, 4, 8, 16)), (1, 3072, 768), (16, 768, 3072)]


def matmul(bench):
    for shape in SQUARES + TRANSFORMER_SHAPES + RAGGED_SHAPES + FEW_ROWS:
        race_matmul(bench, {"": ops.matmul}, *shape)


def linear(bench, m=512, n=3072, k=768):
    torch = bench.require("torch")
    arrays = random(m, k), random(n, k) / math.sqrt(k), random(n)
    tensors = [*map(torch.from_numpy, arrays)]

    def eager(x, weight, bias):
        return torch.nn.functional.gelu(torch.nn.functional.linear(x, weight, bias))

    peers = {"PyTorch": partial(eager, *tensors)}
    compiled = partial(torch.compile(eager), *tensors)
    try:
        compiled()
        peers["torch.compile"] = compiled
    except RuntimeError as error:  # as when there is no C++ compiler
        bench.skip("torch.compile", f"it raised {type(error).__name__}")
    ours = {"": partial(ops.linear, *arrays, "gelu")}
    bench.race(f"linear, bias and GELU {label((m, n, k))}", ours, peers, flops=2 * m * n * k)


def attention(bench):
    for heads, tokens in [(12, 1024), (4, 4096)]:
        race_attention(bench, {"": partial(ops.attention, causal=True)}, heads, tokens, 64, causal=True)


def rows(bench):
    for operation, function in {
        "softmax": ops.softmax,
        "RMS norm": partial(ops.rms_norm, eps=EPSILON),
        "layer norm": partial(ops.layer_norm, eps=EPSILON),
    }.items():
        race_rows(bench, operation, {"": function}, 4096, 1024)


def quantized(bench, size=4096):
    """Each call takes the next of several copies of the weights, which together are twice the cache."""
    if (cache_bytes := machine.last_level_cache_bytes()) is None:
        raise Missing("weights that exceed the cache", "its size is unknown")
    x, weight = random(1, size), random(size, size)

    def copies(make):
        first = make()
        return [first, *(make() for _ in range(2 * cache_bytes // first.nbytes))]

    def in_turn(function, weights):
        upcoming = itertools.cycle(weights)
        return lambda: function(x, next(upcoming))

    peers = {"our float32 gemv": in_turn(ops.linear, copies(weight.copy))}
    ours, expected, tolerance, traffic = {}, {None: x @ weight.T}, {None: 1e-4}, {}
    for bits in (4, 8):
        packed = copies(partial(ops.quantize, weight, bits))
        product = x @ packed[0].dequantize().T
        for rounds_x in (False, True):
            name = f"int{bits}{', int8 activations' * rounds_x}"
            ours[name] = in_turn(partial(ops.quantized_linear, int8_activations=rounds_x), packed)
            expected[name], tolerance[name], traffic[name] = (
                product,
                2e-2 if rounds_x else 1e-4,
                packed[0].nbytes,
            )
    bench.race(
        f"gemv {size}x{size}", ours, peers, expected=expected, tolerance=tolerance, bytes=traffic, effort=2
    )


SECTIONS = matmul, linear, attention, rows, quantized
