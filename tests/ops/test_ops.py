import contextvars
import math

import ml_dtypes
import numpy as np
import pytest

import tilery
from tilery import ops
from tilery.ops.compiling import kernel_for
from tilery.ops.kernels import panels

TOLERANCES = {np.float32: 2e-5, np.float16: 4e-3, ml_dtypes.bfloat16: 3e-2}


def assert_close(actual, expected, dtype=np.float32):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    tolerance = TOLERANCES[dtype] * np.nanmax(np.abs(expected), initial=0)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance)


def random(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def softmax(x):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attention(q, k, v, causal):
    q, k, v = wide(q, *(np.repeat(each, q.shape[1] // k.shape[1], axis=1) for each in (k, v)))
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    queries, keys = scores.shape[-2:]
    return softmax(np.where(np.tri(queries, keys, keys - queries if causal else keys), scores, -np.inf)) @ v


def test_matmul_follows_numpy_for_vectors_batches_and_empty_arrays(target, rng):
    pairs = [((3, 9), (9, 19)), ((2, 9, 9), (9, 19)), ((9,), (9, 19)), ((0, 9), (9, 19))]
    pairs += [((2, 5, 21), (21,)), ((2, 1, 5, 7), (3, 7, 9)), ((7,), (2, 7, 3)), ((2, 3, 0), (2, 0, 4))]
    for shapes in pairs:
        a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in shapes)
        np.testing.assert_array_equal(ops.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("dtype, activation", [(np.float16, "gelu"), (ml_dtypes.bfloat16, "relu")])
def test_linear_fuses_its_bias_and_activation_and_keeps_nan(target, rng, dtype, activation):
    weight, bias = random(rng, 19, 9, dtype=dtype), random(rng, 19, dtype=dtype)
    for rows in (2, 19):
        x = random(rng, rows, 9, dtype=dtype)
        x[1, 3] = np.nan
        y = x.astype(np.float64) @ weight.astype(np.float64).T + bias.astype(np.float64)
        expected = (
            np.maximum(y, 0) if activation == "relu" else y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2
        )
        assert_close(ops.linear(x, weight, bias, activation), expected, dtype)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_packed_weight_gives_the_same_layer(target, rng, dtype):
    n, k = (150, 530) if target == "cpu" else (19, 9)
    weight, bias = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((n, k), n))
    packed = ops.pack(weight)
    assert packed.shape == (n, k)
    assert packed.nbytes >= weight.nbytes
    expected_weight = weight.astype(np.float32)
    weight[:] = 0  # `pack` made a copy.
    for rows in (0, 1, 3, 19, *[600] * (target == "cpu")):
        x = rng.integers(-4, 5, (rows, k)).astype(np.float32)
        expected = np.maximum(x @ expected_weight.T + bias.astype(np.float32), 0)
        np.testing.assert_array_equal(ops.linear(x, packed, bias, "relu"), expected, strict=True)


def test_a_packed_weight_is_read_in_place_and_only_on_its_target():
    packed = ops.pack(np.ones((70, 32), np.float32), target="cpu")
    arguments = tilery.language.float32, packed.dtype, None, *packed.shape, packed.values.shape, None
    source = kernel_for(panels.linear, "cpu", *arguments).kernel_source
    assert "micro_kernel" in source
    assert "tl_copy_weight" not in source
    assert "tl_pack" not in source
    with pytest.raises(tilery.ArgumentError, match="packed for the target cpu"):
        ops.linear(np.ones((1, 32), np.float32), packed, target="interpreter")


def test_gelu_is_accurate_from_end_to_end():
    x = np.concatenate([np.linspace(-20, 20, 4001), [1e-30, -1e-30, 3e38, -3e38]]).astype(np.float32)
    exact = x * np.vectorize(math.erfc)(-x.astype(np.float64) / 2**0.5) / 2
    y = ops.gated(np.stack([x, np.ones_like(x)], -1), "gelu", target="cpu")[:, 0]
    assert (np.abs(y - exact) <= 3e-7 * np.abs(x)).all()
    assert (np.abs(y[x < -8]) < 1e-12).all()


def test_rows_are_normalised_with_numpys_nan(target, rng):
    x, weight, bias = random(rng, 2, 3, 38) + 3, random(rng, 38), random(rng, 38)
    x[0, 1, 5] = np.nan
    (exact,) = wide(x)
    centred = exact - exact.mean(-1, keepdims=True)
    assert_close(
        ops.layer_norm(x, weight, bias),
        centred / np.sqrt(exact.var(-1, keepdims=True) + 1e-5) * weight + bias,
    )
    assert_close(
        ops.rms_norm(x, weight, 0.5), exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 0.5) * weight
    )
    assert_close(ops.gated(x), exact[..., :19] / (1 + np.exp(-exact[..., :19])) * exact[..., 19:])
    x[1, 0, 2], x[1, 1, 2], x[1, 2] = np.inf, -np.inf, -np.inf
    assert_close(ops.softmax(x), softmax(x.astype(np.float64)))


def test_layer_norm_keeps_a_spread_that_is_tiny_beside_the_mean(target, rng):
    x = random(rng, 3, 1031) * np.float32([[0], [0.01], [1]]) + np.float32(1234.567)
    (exact,) = wide(x)
    expected = (exact - exact.mean(-1, keepdims=True)) / np.sqrt(exact.var(-1, keepdims=True) + 1e-5)
    assert_close(ops.layer_norm(x, np.ones_like(x[0]), np.zeros_like(x[0])), expected)


@pytest.mark.parametrize("dtype, causal", [(np.float32, True), (np.float16, False)])
def test_attention_reads_slices_of_a_cache_with_one_kernel(target, rng, dtype, causal):
    k, v = random(rng, 1, 2, 280, 24, dtype=dtype), random(rng, 1, 2, 280, 16, dtype=dtype)
    k[:, :, 270:] = v[:, :, 270:] = np.nan
    kernel_for.cache_clear()
    for queries, keys in [(1, 270), (3, 3), (20, 140)]:
        q = random(rng, 1, queries, 4, 24, dtype=dtype).swapaxes(1, 2)
        q[0, 1, 0, 0] = np.nan
        cached = k[:, :, :keys], v[:, :, :keys]
        assert_close(ops.attention(q, *cached, causal), attention(q, *cached, causal), dtype)
    q, cached = random(rng, 1, 2, 5, 24, dtype=dtype), (k[:, :, :5], v[:, :, :5])
    assert_close(ops.attention(q, *cached, causal, scale=1e-50), attention(0 * q, *cached, causal), dtype)
    assert kernel_for.cache_info().misses == 1


def test_attention_masks_every_block_of_queries_where_it_should(rng):
    k, v = random(rng, 2, 2, 300, 24), random(rng, 2, 2, 300, 16)
    for queries, keys in [(5, 5), (64, 64), (128, 129), (129, 300), (300, 300)]:
        q, cached = 8 * random(rng, 2, 6, queries, 24), (k[:, :, :keys], v[:, :, :keys])
        assert_close(ops.attention(q, *cached, causal=True, target="cpu"), attention(q, *cached, True))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_turns_pairs_by_their_position(target, rng, interleaved):
    x = random(rng, 2, 5, 3, 12).swapaxes(1, 2)
    one, other = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :6], np.s_[..., 6:])
    turned = (x[one] + 1j * x[other]) * np.exp(1j * np.outer(np.arange(4, 9), 100.0 ** (-np.arange(6) / 6)))
    expected = np.empty(x.shape)
    expected[one], expected[other] = turned.real, turned.imag
    assert_close(ops.rope(x, *ops.rope_tables(9, 12, 100), 4, interleaved=interleaved), expected)


@pytest.mark.parametrize("bits, group_size", [(4, 32), (np.int64(4), 8), (8, 128)])
def test_quantising_moves_a_weight_by_half_a_step_at_most(rng, bits, group_size):
    weight = random(rng, 37, 150) * np.logspace(-20, 20, 37, dtype=np.float32)[:, None]
    weight[3] = 0
    packed = ops.quantize(weight, bits, group_size)
    for first in range(0, 150, group_size):
        group, rounded = (each[:, first : first + group_size] for each in (weight, packed.dequantize()))
        # The offset has the 8 bits of a bfloat16.
        width = np.ptp(group, axis=1) + np.abs(group.min(1)) / 128
        assert (np.abs(rounded - group).max(1) <= 1.01 * width / (2**bits - 1) / 2).all()
    np.testing.assert_array_equal(packed.dequantize([36, 2]), packed.dequantize()[[36, 2]])
    assert packed.dequantize([]).shape == (0, 150)


def test_four_bits_keep_an_even_grid_and_beat_plain_rounding(rng):
    grid = rng.permuted(np.tile(np.arange(-8, 8, dtype=np.float32) / 4, (40, 2)), axis=1)
    grid[0], grid[1] = 3, grid[1] + 2
    np.testing.assert_array_equal(ops.quantize(grid).dequantize(), grid)
    weight = random(rng, 500, 32)
    low, step = weight.min(1, keepdims=True), np.ptp(weight, axis=1, keepdims=True) / 15
    plain = np.rint((weight - low) / step) * step + low
    assert np.var(ops.quantize(weight).dequantize() - weight) < 0.87 * np.var(plain - weight)


@pytest.mark.parametrize(
    "bits, dtype, rounds_x", [(4, np.float32, False), (8, np.float16, False), (4, np.float32, True)]
)
def test_quantized_linear_multiplies_by_the_rounded_weights(target, rng, bits, dtype, rounds_x):
    packed, bias = ops.quantize(random(rng, 37, 72), bits, 32), random(rng, 37)
    for rows in (2, 34):
        x = random(rng, rows, 72, dtype=dtype)
        x[1, 5] = np.nan
        seen = x.astype(np.float32)
        for group in np.split(seen, [32, 64], axis=1) if rounds_x else ():
            step = np.abs(group).max(1, keepdims=True) / np.float32(127)
            group[:] = np.rint(group / step) * step
        expected = seen.astype(np.float64) @ packed.dequantize().T + bias
        assert_close(ops.quantized_linear(x, packed, bias, int8_activations=rounds_x), expected, dtype)


@pytest.mark.parametrize("target", ["opencl"], indirect=True)
def test_a_weight_on_a_device_chooses_the_target_if_nothing_else_does(target, rng):
    packed, x = ops.quantize(random(rng, 5, 32), target=target), random(rng, 2, 32)
    y = contextvars.Context().run(ops.linear, x, packed)
    assert_close(y, x.astype(np.float64) @ packed.dequantize().T)


@pytest.mark.parametrize("isa", ["avx512vnni", "avx2", "sse2"])
@pytest.mark.parametrize("bits, group_size", [(4, 24), (8, 64)])
def test_quantized_linear_is_as_exact_as_float32_with_any_instructions(rng, isa, bits, group_size):
    target = tilery.Target(f"cpu -isa={isa}")
    if not target.cpu.runs_here:
        pytest.skip(f"this processor lacks {isa}")
    packed = ops.quantize(random(rng, 165, 100), bits, group_size)
    x = random(rng, 6, 100) * np.float32([[1], [1], [1e-30], [1e30], [0], [1]])
    x[1, ::7] *= 1e4
    x[5] = np.sign(x[5])
    weight = packed.dequantize().astype(np.float64)
    error = np.abs(ops.quantized_linear(x, packed, target=target) - x @ weight.T)
    assert (error <= 3e-7 * np.abs(x).sum(1, keepdims=True) * np.abs(weight).max()).all()


def test_quantized_linear_in_fixed_point_covers_the_range_of_float32(rng):
    if "avx2" not in tilery.Target("cpu").cpu.features:
        pytest.skip("this processor lacks AVX2")
    packed = ops.quantize(random(rng, 165, 100) / 50, 4, 24)
    x = random(rng, 6, 100) * np.float32([[3e37], [1e-35], [1], [1], [1], [1]])
    x[2] *= 10 ** rng.uniform(-15, 15, 100)
    x[3, 99], x[4, 99], x[5, 0] = 1e8, np.inf, np.nan
    y = ops.quantized_linear(x, packed, target="cpu")
    expected = x[:4].astype(np.float64) @ packed.dequantize().T
    assert (np.abs(y[:4] - expected) <= 5e-7 * np.abs(expected).max(1, keepdims=True)).all()
    assert not np.isfinite(y[4:]).any()


def test_device_arrays_stay_on_their_device(target, rng):
    x = random(rng, 2, 3, 38)
    y = ops.softmax(tilery.to_device(x))
    assert isinstance(y, tilery.DeviceArray)
    assert_close(y.numpy(), softmax(x.astype(np.float64)))


def test_tensors_give_tensors(torch):
    a, b = torch.randn(2, 3, 40).bfloat16(), torch.randn(35, 40).bfloat16()
    torch.testing.assert_close(ops.matmul(a, b.T), (a.float() @ b.float().T).bfloat16())


def test_sparse_tensors_are_refused_by_name(torch):
    dense = torch.ones(2, 8)
    for call in (ops.softmax, ops.pack, ops.quantize, lambda weight: ops.linear(dense, weight)):
        with pytest.raises(tilery.ArgumentError, match="must be a dense tensor"):
            call(dense.to_sparse())


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ops.softmax([1.0]), "x must be an array, but is of type list"),
        (lambda: ops.softmax(np.zeros(3)), "but is of float64"),
        (lambda: ops.matmul(zeros(2, 3), zeros(4, 5)), "inner sizes"),
        (lambda: ops.matmul(zeros(2, 2, 3), zeros(3, 3, 5)), "do not broadcast"),
        (lambda: ops.linear(zeros(2, 3), zeros(3, 5)), "x must have 5 elements"),
        (lambda: ops.linear(zeros(2, 3), zeros(5, 3), zeros(4)), r"bias must have the shape \(5,\)"),
        (lambda: ops.linear(zeros(2, 3), zeros(5, 3), activation="swish"), "'silu'"),
        (lambda: ops.attention(zeros(1, 3, 2, 4), *zeros(2, 1, 2, 2, 4)), "multiple"),
        (
            lambda: ops.attention(zeros(1, 1, 3, 4), *zeros(2, 1, 1, 2, 4), causal=True),
            "a key for each query",
        ),
        (lambda: ops.rope(zeros(1, 1, 3, 4), *ops.rope_tables(4, 4), 2), "cover 5 positions"),
        (lambda: ops.attention(*zeros(3, 1, 1, 1, 4), np.ones((1, 1), bool)), "True or False"),
        (lambda: ops.pack(ops.pack(zeros(2, 8))), "pack: weight must be a NumPy array"),
        (lambda: ops.quantize(ops.pack(zeros(2, 8))), "quantize: weight must be a NumPy array"),
        (lambda: ops.quantize(zeros(2, 8), bits=3), "4 or 8"),
        (lambda: ops.quantize(zeros(2, 8) + np.nan), "must be finite"),
        (lambda: ops.quantized_linear(zeros(2, 8), zeros(2, 8)), "QuantizedWeight"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tilery.ArgumentError, match=message):
        call()
