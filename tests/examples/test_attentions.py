import numpy as np
import pytest

from examples import attention, flash_decoding, linear_attention, varlen_attention
from support.arrays import assert_close, assert_same, normal, small


@pytest.mark.parametrize(
    "seq_len, dim, causal, blocks, groups, dtype",
    [
        (128, 64, False, (64, 64), 1, "float32"),
        (150, 48, True, (64, 32), 2, "float32"),
        (70, 20, False, (32, 64), 4, "float32"),
        (1, 64, True, (64, 64), 1, "float32"),
        (100, 64, True, (32, 64), 2, "float16"),
        (100, 32, False, (64, 64), 1, "bfloat16"),
    ],
)
def test_attention_matches_numpy(target, rng, seq_len, dim, causal, blocks, groups, dtype):
    q = normal(rng, (2, 4, seq_len, dim), dtype)
    k, v = normal(rng, (2, 2, 4 // groups, seq_len, dim), dtype)
    blocks = [min(block, attention.default_block()) for block in blocks]
    out = attention.attention(2, 4, seq_len, dim, causal, *blocks, dtype, groups)(q, k, v)
    assert out.dtype == dtype
    assert_close(out, attention.reference(q, k, v, causal), roundings=16 if dtype == "float32" else 2)


def test_the_attention_reference_matches_pytorch(torch, rng):
    q, (k, v) = normal(rng, (2, 4, 9, 8), "float64"), normal(rng, (2, 2, 2, 9, 8), "float64")
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.from_numpy, (q, k, v)), is_causal=True, enable_gqa=True
    )
    np.testing.assert_allclose(attention.reference(q, k, v, causal=True), expected.numpy(), atol=1e-12)


@pytest.mark.parametrize("causal, dtype", [(True, "float32"), (False, "float32"), (True, "float16")])
def test_varlen_attention_keeps_sequences_apart(target, rng, causal, dtype):
    kernel = varlen_attention.varlen_attention(heads=2, dim=24, causal=causal, dtype=dtype)
    for lengths in ([64], [70, 0, 1, 130]):
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        q, k, v = normal(rng, (3, sum(lengths), 2, 24), dtype)
        expected = varlen_attention.reference(q, k, v, offsets, causal)
        assert_close(kernel(q, k, v, offsets), expected, roundings=16 if dtype == "float32" else 2)


@pytest.mark.parametrize("heads, splits, dtype", [(32, 4, "float32"), (2, 1, "float32"), (6, 3, "bfloat16")])
def test_flash_decoding_serves_caches_of_any_length(target, rng, heads, splits, dtype):
    kernel = flash_decoding.flash_decoding(2, heads, 2, dim=40, splits=splits, dtype=dtype)
    for cache_len in (1, 256, 333):
        q, (k, v) = normal(rng, (2, heads, 40), dtype), normal(rng, (2, 2, cache_len, 2, 40), dtype)
        expected = flash_decoding.reference(q, k, v)
        assert_close(kernel(q, k, v), expected, roundings=16 if dtype == "float32" else 2)


@pytest.mark.parametrize("seq_len, dim_v, dtype", [(128, 64, "float32"), (150, 70, "float16")])
def test_linear_attention_matches_numpy(target, rng, seq_len, dim_v, dtype):
    q, k = small(rng, (2, 2, seq_len, 3, 16), dtype, limit=2)
    v = small(rng, (2, seq_len, 3, dim_v), dtype, limit=2)
    out, state = linear_attention.linear_attention(2, seq_len, 3, 16, dim_v, dtype=dtype)(q, k, v)
    expected_out, expected_state = linear_attention.reference(q, k, v)
    assert_same(out, expected_out.astype(dtype))
    assert_same(state, expected_state.astype(np.float32))
