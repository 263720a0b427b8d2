import math

import ml_dtypes
import numpy as np
import pytest

import tilery
import tilery.language as T
from support.abilities import may_flush
from support.arrays import FLOATS
from support.elementwise import all_pairs, apply_all, assert_all

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-30, 1e-40, 88.5, -87.0, -100.0, 200.0, -200.0]

GROWING = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "tanh")},
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}
TRIGONOMETRIC = {
    name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan")
}


def assert_within(ulps, actual, exact, name):
    dtype = actual.dtype
    info = ml_dtypes.finfo(dtype)
    expected = np.broadcast_to(exact.astype(dtype).astype(np.float64), actual.shape)
    expected = np.where(may_flush(expected, dtype) & (actual == 0), 0, expected)
    rtol, atol = ulps * float(info.eps), ulps * float(info.smallest_subnormal)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=rtol, atol=atol, err_msg=name)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("functions", [GROWING, TRIGONOMETRIC], ids=["growing", "trigonometric"])
def test_math_functions_are_within_a_few_ulps(rng, functions, dtype):
    a = np.concatenate([SPECIAL, rng.uniform(-1, 1, 30), rng.uniform(-12, 12, 31)]).astype(dtype)
    a = a[~may_flush(a, dtype)]
    ours = {name: lambda x, _, name=name: getattr(T, name)(x) for name in functions}
    for name, actual in apply_all(ours, a, a, dtype).items():
        exact = functions[name](a.astype(np.longdouble if name == "sigmoid" else np.float64))
        assert_within(4 if a.itemsize > 2 else 1, actual, exact.astype(np.float64), name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_math_functions_of_two_arguments(dtype):
    a, b = all_pairs(np.array([0.0, 1.0, -1.0, 2.0, -3.0, 0.3, 7.5, np.inf, np.nan]).astype(dtype))
    ours = {"pow": T.pow, "atan2": T.atan2, "fmod": T.fmod, "copysign": T.copysign}
    for name, actual in apply_all(ours, a, b, dtype).items():
        assert_within(4, actual, getattr(np, name)(a.astype(np.float64), b.astype(np.float64)), name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_and_classifying_are_exact(dtype):
    halves = np.arange(-7, 8) / 2
    a = np.concatenate([SPECIAL, halves, [0.49999997, -0.3, 2**23 + 1, 1e15, -1e30]]).astype(dtype)
    a = a[~may_flush(a, dtype)]
    exact = a.astype(np.float64)
    names = ("abs", "floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite")
    cases = {name: (lambda x, _, name=name: getattr(T, name)(x), getattr(np, name)(exact)) for name in names}
    cases["nearbyint"] = (lambda x, _: T.nearbyint(x), np.rint(exact))
    assert_all(cases, a, a, dtype)


def test_fast_math_is_close_and_keeps_infinities():
    @tilery.jit(pass_configs={tilery.PassConfigKey.TL_ENABLE_FAST_MATH: True})
    def approximate(X: T.Tensor(16, T.float32)):
        Y = T.empty((3, 16), T.float32)
        with T.Kernel(1):
            for i in T.Parallel(16):
                Y[0, i] = T.exp2(X[i])
                Y[1, i] = T.__exp(X[i])
                Y[2, i] = T.__log(T.abs(X[i]))
        return Y

    x = np.array([-np.inf, np.inf, *np.linspace(-5, 5, 14)], np.float32)
    np.testing.assert_allclose(approximate(x), [np.exp2(x), np.exp(x), np.log(abs(x))], rtol=1e-4)
