import math

import numpy as np
import pytest

from examples import float8_matmul, grouped_matmul, hadamard, mixture_of_experts, stream_k
from support.arrays import assert_close, assert_same, normal, small


# Six tiles of five steps: shares of 8 hold whole tiles and cut ones, and shares of 2 cut a tile in three.
@pytest.mark.parametrize("workers, k, dtype", [(4, 131, "float32"), (17, 152, "float16")])
def test_stream_k_joins_the_tiles_that_it_cuts(target, rng, workers, k, dtype):
    a, b = small(rng, (130, k), dtype), small(rng, (k, 72), dtype)
    assert_same(stream_k.stream_k(a, b, workers=workers, dtype=dtype), stream_k.reference(a, b).astype(dtype))


@pytest.mark.parametrize("n, k, dtype", [(67, 35, "float32"), (40, 104, "bfloat16")])
def test_grouped_matmul_serves_groups_of_any_size(target, rng, n, k, dtype):
    kernel = grouped_matmul.grouped_matmul(4, n, k, dtype=dtype)
    for sizes in ([65, 0, 1, 64], [0, 0, 3, 0]):
        offsets = np.cumsum([0, *sizes], dtype=np.int32)
        a, b = small(rng, (sum(sizes), k), dtype), small(rng, (4, k, n), dtype)
        assert_same(kernel(a, b, offsets), grouped_matmul.reference(a, b, offsets).astype(dtype))


@pytest.mark.parametrize("k, group, dtype", [(272, 128, "float8_e4m3fn"), (77, 32, "float8_e5m2")])
def test_float8_matmul_scales_each_block(target, rng, k, group, dtype):
    m, n, steps = 67, group + 5, math.ceil(k / group)
    x, w = small(rng, (m, k), dtype), small(rng, (n, k), dtype)
    x_scales, w_scales = (2 ** small(rng, (rows, steps), limit=2) for rows in (m, 2))
    kernel = float8_matmul.float8_matmul(m, n, k, group, block_N=32, dtype=dtype, out_dtype="float32")
    expected = float8_matmul.reference(x, x_scales, w, w_scales, group)
    assert_same(kernel(x, x_scales, w, w_scales), expected.astype(np.float32))


@pytest.mark.parametrize(
    "tokens, dim, hidden, experts, k, dtype", [(37, 35, 20, 5, 3, "float32"), (70, 40, 72, 3, 2, "float16")]
)
def test_mixture_of_experts_matches_numpy(target, rng, tokens, dim, hidden, experts, k, dtype):
    # The scores are exact, and often tie. Every token takes expert 0, and none takes expert 1.
    x, w_router = small(rng, (tokens, dim), dtype, limit=1), small(rng, (experts, dim), dtype, limit=1) / 8
    x[:, 0], w_router[:, 0] = 1, [3, -9, *[0] * (experts - 2)]
    w_gate, w_up = normal(rng, (2, experts, hidden, dim), dtype) / 4
    inputs = x, w_router, w_gate, w_up, normal(rng, (experts, dim, hidden), dtype)
    y = mixture_of_experts.mixture_of_experts(tokens, dim, hidden, experts, k, dtype=dtype)(*inputs)
    assert_close(y, mixture_of_experts.reference(*inputs, k), roundings=16 if dtype == "float32" else 2)


@pytest.mark.parametrize(
    "m, n, dtype", [(7, 2, "float32"), (19, 32, "bfloat16"), (3, 256, "float16"), (2, 1024, "float32")]
)
def test_hadamard_matches_the_matrix(target, rng, m, n, dtype):
    x = small(rng, (m, n), dtype)
    assert_same(hadamard.hadamard(m, n, dtype)(x), hadamard.reference(x).astype(dtype))
