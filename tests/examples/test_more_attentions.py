import numpy as np
import pytest

from examples import attention_backward, block_sparse_attention, latent_attention
from support.arrays import assert_close, normal


@pytest.mark.parametrize(
    "seq_len, dim, causal, blocks, dtype",
    [(45, 20, False, (32, 16), "float32"), (100, 32, True, (32, 64), "float16")],
)
def test_attention_backward_matches_numpy(target, rng, seq_len, dim, causal, blocks, dtype):
    q, k, v, d_out = normal(rng, (4, 1, 2, seq_len, dim), dtype)
    out, log_sum, _ = attention_backward.forward(q, k, v, causal)
    kernel = attention_backward.attention_backward(1, 2, seq_len, dim, causal, *blocks, dtype)
    gradients = kernel(q, k, v, out.astype(dtype), log_sum.astype(np.float32), d_out)
    for result, expected in zip(gradients, attention_backward.reference(q, k, v, d_out, causal), strict=True):
        assert_close(result, expected, roundings=16 if dtype == "float32" else 2)


def test_the_backward_reference_matches_pytorch(torch, rng):
    *inputs, d_out = normal(rng, (4, 1, 2, 9, 8), "float64")
    leaves = [torch.from_numpy(x).requires_grad_() for x in inputs]
    out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
    expected = torch.autograd.grad(out, leaves, torch.from_numpy(d_out))
    gradients = attention_backward.reference(*inputs, d_out, causal=True)
    np.testing.assert_allclose(gradients, [x.numpy() for x in expected], atol=1e-12)


@pytest.mark.parametrize("heads, dim, rope_dim, dtype", [(5, 40, 6, "float32"), (70, 64, 16, "bfloat16")])
def test_latent_attention_serves_caches_of_any_length(target, rng, heads, dim, rope_dim, dtype):
    kernel = latent_attention.latent_attention(2, heads, dim, rope_dim, 0.125, block_N=32, dtype=dtype)
    for cache_len in (1, 75):
        inputs = [normal(rng, (2, rows, n), dtype) for rows in (heads, cache_len) for n in (dim, rope_dim)]
        expected = latent_attention.reference(*inputs, scale=0.125)
        assert_close(kernel(*inputs), expected, roundings=16 if dtype == "float32" else 2)


@pytest.mark.parametrize("block, dim, causal, dtype", [(24, 20, False, "float32"), (64, 16, True, "float16")])
def test_block_sparse_attention_sees_only_its_blocks(target, rng, block, dim, causal, dtype):
    seq_len = 2 * block + 7
    q, k, v = normal(rng, (3, 2, seq_len, dim), dtype)
    kernel = block_sparse_attention.block_sparse_attention(2, seq_len, dim, block, causal, dtype)
    mask = np.array([[[0, 1, 0], [0, 0, 0], [1, 1, 1]], [[1, 0, 1], [1, 1, 0], [0, 0, 1]]], bool)
    out = kernel(q, k, v, *block_sparse_attention.compress(mask))
    expected = block_sparse_attention.reference(q, k, v, mask, block, causal)
    assert_close(out, expected, roundings=16 if dtype == "float32" else 2)
    assert not kernel(q, k, v, *block_sparse_attention.compress(mask & False)).any()
