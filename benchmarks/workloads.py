"""Dense work that several sections race on, with its peers and its cost.

In each, `ours` maps names to functions of the work's arrays.
"""

import math
from functools import partial

import numpy as np

EPSILON = 1e-5
_rng = np.random.default_rng(0)


def random(*shape):
    return _rng.standard_normal(shape, np.float32)


def label(sizes):
    return "x".join(map(str, sizes))


def bound_to(functions, *arrays):
    return {name: partial(function, *arrays) for name, function in functions.items()}


def race_product(bench, work, ours, a, b, **options):
    """`a @ b`, of vectors or matrices."""
    peers = {"NumPy": partial(np.matmul, a, b)}
    if torch := bench.optional("torch"):
        peers["PyTorch"] = partial(torch.matmul, torch.from_numpy(a), torch.from_numpy(b))
    outputs = math.prod(a.shape[:-1] + b.shape[1:])
    cost = {"flops": 2 * outputs * len(b), "bytes": 4 * (a.size + b.size + outputs)}
    bench.race(work, bound_to(ours, a, b), peers, **cost, **options)


def race_matmul(bench, ours, m, n, k, **options):
    race_product(bench, f"matmul {label((m, n, k))}", ours, random(m, k), random(k, n), **options)


def race_attention(bench, ours, heads, tokens, dim, causal):
    torch = bench.require("torch")
    arrays = [random(1, heads, tokens, dim) for _ in "qkv"]
    peer = torch.nn.functional.scaled_dot_product_attention
    bench.race(
        f"{'causal ' * causal}attention {label((heads, tokens, dim))}",
        bound_to(ours, *arrays),
        {"PyTorch": partial(peer, *map(torch.from_numpy, arrays), is_causal=causal)},
        flops=4 * heads * tokens**2 * dim // (1 + causal),
        bytes=4 * arrays[0].nbytes,
    )


def race_rows(bench, operation, ours, m, n, **options):
    """A "softmax" of x, an "RMS norm" of x and a weight, or a "layer norm" of those and a bias."""
    torch = bench.require("torch")
    count, peer = {
        "softmax": (1, lambda x: torch.softmax(x, -1)),
        "RMS norm": (2, lambda x, weight: torch.rms_norm(x, (n,), weight, EPSILON)),
        "layer norm": (3, lambda x, weight, bias: torch.layer_norm(x, (n,), weight, bias, EPSILON)),
    }[operation]
    arrays = (random(m, n), random(n), random(n))[:count]
    peers = {"PyTorch": partial(peer, *map(torch.from_numpy, arrays))}
    bench.race(f"{operation} {m}x{n}", bound_to(ours, *arrays), peers, bytes=8 * m * n, **options)
