import ml_dtypes
import numpy as np
import pytest

import tilery
import tilery.language as T

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def assert_same_bits(actual, expected):
    """Any NaN will do for a NaN."""
    assert actual.dtype == expected.dtype
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    word = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(word)[~is_nan], expected.view(word)[~is_nan])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_code_widens_and_every_tie_rounds_and_saturates(dtype):
    codes = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype))
    values = codes.astype(np.float32)
    finite = np.sort(values[np.isfinite(values)])
    ties = ((finite[1:].astype(np.float64) + finite[:-1]) / 2).astype(np.float32)
    extremes = np.float32([np.inf, -np.inf, np.nan, 0.0, -0.0, 3e38, -3e38, 1e-44, -1e-30, 500, -7e4])
    cases = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), extremes])

    @tilery.jit
    def convert(Codes: T.Tensor(256, dtype), Cases: T.Tensor(len(cases))):
        Wide, Narrow = T.empty(256), T.empty(len(cases), dtype)
        with T.Kernel(1):
            T.copy(Codes, Wide)
            T.copy(Cases, Narrow)
        return Wide, Narrow

    wide, narrow = convert(codes, cases)
    assert_same_bits(wide, values)
    assert_same_bits(narrow, np.clip(cases, finite[0], finite[-1]).astype(codes.dtype))


@pytest.mark.parametrize("left, right", [(T.float8_e4m3, T.float8_e4m3), (T.float8_e5m2fnuz, T.float8_e5m2)])
def test_a_scaled_product_and_its_row_maxima(rng, left, right):
    @tilery.jit
    def scaled(A: T.Tensor((60, 80), left), B: T.Tensor((32, 80), right), S: T.Tensor(60, T.float8_e8m0fnu)):
        C, Top = T.empty((60, 32)), T.empty(60, left)
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), left), T.alloc_shared((32, 32), right)
            c = T.alloc_fragment((64, 32), T.float32)
            rounded, top = T.alloc_fragment((64, 32), left), T.alloc_fragment(64, left)
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(64, 32):
                c[i, j] *= S[i]
                rounded[i, j] = c[i, j]
                rounded[i, j] += rounded[i, j]
            T.reduce_max(rounded, top)
            T.copy(c, C[0, 0])
            T.copy(top, Top[0])
        return C, Top

    a, b = (rng.integers(-4, 5, (rows, 80)).astype(np.float32) for rows in (60, 32))
    s = (2.0 ** rng.integers(-8, 3, 60)).astype(np.float32)
    c, top = scaled(a.astype(left.numpy), b.astype(right.numpy), s.astype(ml_dtypes.float8_e8m0fnu))
    np.testing.assert_array_equal(c, a @ b.T * s[:, None])

    def saturated(x):
        return np.clip(x, left.min_value, left.max_value).astype(left.numpy)

    assert_same_bits(top, saturated(saturated(c.max(1)).astype(np.float32) * 2))


def test_pytorch_tensors_go_in_and_come_out(torch):
    @tilery.jit
    def scale(X: T.Tensor(8, T.float8_e4m3fnuz), S: T.Tensor(1, T.float8_e8m0fnu), shift: T.float8_e5m2):
        Y = T.empty(8, T.float8_e5m2fnuz)
        with T.Kernel(1, threads=8):
            for i in T.Parallel(8):
                Y[i] = X[i] * S[0] + shift
        return Y

    x = torch.arange(8.0).to(torch.float8_e4m3fnuz)
    for _ in range(2):
        y = scale(x, torch.tensor([0.5]).to(torch.float8_e8m0fnu), -1.5)
        assert y.dtype == torch.float8_e5m2fnuz
        assert y.float().tolist() == [i / 2 - 1.5 for i in range(8)]
