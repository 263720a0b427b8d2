import numpy as np
import pytest

from examples import norm, softmax, top_k
from support.arrays import assert_close, assert_same, normal, small

SHAPES = [
    (8, 256, "float32"),
    (1, 1, "float32"),
    (7, 301, "float32"),
    (5, 99, "float16"),
    (6, 70, "bfloat16"),
]


@pytest.mark.parametrize("kernel", [softmax.softmax, softmax.online_softmax], ids=["whole", "online"])
@pytest.mark.parametrize("m, n, dtype", SHAPES)
def test_softmax_matches_numpy(target, rng, kernel, m, n, dtype):
    x = normal(rng, (m, n), dtype)
    assert_close(kernel(x, dtype=dtype), softmax.reference(x))


@pytest.mark.parametrize("kernel", [softmax.softmax, softmax.online_softmax], ids=["whole", "online"])
def test_softmax_survives_huge_and_masked_scores(target, rng, kernel):
    x = normal(rng, (7, 301)) * 1000
    x[:, :280] = -np.inf
    assert_close(kernel(x), softmax.reference(x))


@pytest.mark.parametrize("m, n, dtype", SHAPES)
def test_norms_match_numpy(target, rng, m, n, dtype):
    x, (weight, bias) = normal(rng, (m, n), dtype), normal(rng, (2, n), dtype)
    assert_close(norm.layer_norm(x, weight, bias, dtype=dtype), norm.reference_layer_norm(x, weight, bias))
    assert_close(norm.rms_norm(x, weight, dtype=dtype), norm.reference_rms_norm(x, weight))


@pytest.mark.parametrize(
    "m, n, k, dtype", [(64, 128, 8, "float32"), (33, 7, 7, "float16"), (1, 1, 1, "bfloat16")]
)
def test_top_k_breaks_ties_from_the_left(target, rng, m, n, k, dtype):
    x = small(rng, (m, n), dtype)
    x[x == -4] = -np.inf
    for result, expected in zip(top_k.top_k(x, k=k, dtype=dtype), top_k.reference(x, k), strict=True):
        assert_same(result, expected)
