import math

import numpy as np
import pytest

import tilery
import tilery.language as T
from examples import axpy, convolution, gemv, int4_matmul, matmul, split_k
from support.abilities import shared_bytes
from support.arrays import assert_close, assert_same, normal, small


def product(a, b, dtype):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)


@pytest.mark.parametrize(
    "m, n, k, dtype",
    [
        (128, 256, 64, "float32"),
        (1, 1, 1, "float32"),
        (131, 259, 67, "float32"),
        (33, 130, 70, "float16"),
        (130, 33, 70, "bfloat16"),
        (33, 65, 17, "float64"),
        (33, 65, 170, "int8"),
    ],
)
def test_matmul_matches_numpy(target, rng, m, n, k, dtype):
    a, b = small(rng, (m, k), dtype), small(rng, (k, n), dtype)
    expected = product(a, b, "int32" if dtype == "int8" else dtype)
    assert_same(matmul.matmul(m, n, k, dtype=dtype)(a, b), expected)


def test_one_dynamic_matmul_serves_every_shape(target, rng):
    kernel = matmul.matmul(*T.dynamic("m, n, k"))
    for m, n, k in [(1, 1, 1), (128, 128, 32), (129, 257, 33), (5, 300, 0)]:
        a, b = small(rng, (m, k)), small(rng, (k, n))
        assert_same(kernel(a, b), a @ b)


@pytest.mark.parametrize(
    "activation, dtype, reference",
    [
        ("none", "bfloat16", lambda x: x),
        ("relu", "float16", lambda x: np.maximum(x, 0)),
        ("gelu", "float32", lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))),
        ("silu", "float32", lambda x: x / (1 + np.exp(-x))),
    ],
)
def test_linear_applies_its_epilogue(target, rng, activation, dtype, reference):
    x, w, bias = normal(rng, (37, 45), dtype), normal(rng, (131, 45), dtype), normal(rng, 131, dtype)
    y = matmul.linear(37, 131, 45, activation, dtype=dtype)(x, w, bias)
    assert_close(y, reference(product(x, w.T, np.float64) + bias.astype(np.float64)))


@pytest.mark.parametrize("k, splits, dtype", [(333, 4, "float32"), (40, 5, "float16"), (64, 1, "bfloat16")])
def test_split_k_matches_numpy(target, rng, k, splits, dtype):
    a, b = small(rng, (65, k), dtype), small(rng, (k, 70), dtype)
    assert_same(split_k.split_k(a, b, splits=splits, dtype=dtype), product(a, b, dtype))
    c = np.ones((65, 70), np.float32)
    split_k.split_k_atomic(a, b, c, splits=splits, dtype=dtype)
    assert_same(c, product(a, b, np.float32) + 1)


@pytest.mark.parametrize("program", [gemv.gemv, gemv.gemv_split, gemv.gemv_tiled])
@pytest.mark.parametrize("n, k, dtype", [(128, 256, "float32"), (131, 301, "float32"), (5, 77, "float16")])
def test_gemv_matches_numpy(target, rng, program, n, k, dtype):
    a, x = small(rng, (n, k), dtype), small(rng, k, dtype)
    assert_same(tilery.compile(program(n, k, dtype=dtype), out_idx=[2])(a, x), product(a, x, dtype))


@pytest.mark.parametrize("dtype, k, group", [("float16", 256, 128), ("bfloat16", 70, 32), ("float32", 98, 7)])
def test_int4_matmul_matches_numpy(target, rng, dtype, k, group):
    x = small(rng, (19, k), dtype)
    packed = rng.integers(0, 256, (67, k // 2), np.uint8)
    scales = (2.0 ** rng.integers(-2, 2, (67, math.ceil(k / group)))).astype(dtype)
    block_K = 64 if shared_bytes() > 32768 else 32
    y = int4_matmul.int4_matmul(19, 67, k, group, block_K=block_K, dtype=dtype)(x, packed, scales)
    assert_same(y, int4_matmul.reference(x, packed, scales, group).astype(dtype))


@pytest.mark.parametrize(
    "channels, size, stride, dilation, padding, dtype",
    [
        (32, 3, 1, 1, 1, "float32"),
        (3, 5, 2, 1, 2, "float16"),
        (10, 3, 2, 2, 0, "float32"),
        (40, 1, 1, 1, 0, "bfloat16"),
    ],
)
def test_convolution_matches_numpy(target, rng, channels, size, stride, dilation, padding, dtype):
    image, weights = small(rng, (2, 9, 11, channels), dtype), small(rng, (size, size, channels, 20), dtype)
    kernel = convolution.convolution(2, 9, 11, channels, 20, size, stride, dilation, padding, dtype=dtype)
    expected = convolution.reference(image, weights, stride, dilation, padding)
    assert_same(kernel(image, weights), expected.astype(dtype))


def test_axpy_updates_arrays_of_any_length(target, rng):
    kernel = tilery.compile(axpy.axpy)
    for n in (0, 1, 4096, 5001):
        x, y = small(rng, n), small(rng, n)
        expected = y + 3 * x
        kernel(3.0, x, y)
        assert_same(y, expected)
