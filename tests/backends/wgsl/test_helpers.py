"""The functions that stand in for WGSL's own, over far more arguments than the shared suite tries."""

import math

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

TINY, EPSILON = 2.0**-126, 2.0**-23
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-30]
NUMPY_NAMES = "exp exp2 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan pow atan2 fmod"
EXACT = {
    **{name: getattr(np, name) for name in NUMPY_NAMES.split()},
    "exp10": lambda x: 10.0**x,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}
BINARY = ("pow", "atan2", "fmod")


def on_device(functions, out_dtype, *arrays):
    n, rows = len(arrays[0]), list(enumerate(functions))

    @T.prim_func
    def main(
        A: T.Tensor(n, arrays[0].dtype),
        B: T.Tensor(n, arrays[-1].dtype),
        C: T.Tensor((len(rows), n), out_dtype),
    ):
        with T.Kernel(T.ceildiv(n, 64), threads=64) as b:
            i = b * 64 + T.get_thread_binding()
            x, y = A[i], B[i]
            for row, function in rows:
                C[row, i] = function(*(x, y)[: len(arrays)])

    return tilery.compile(main, out_idx=[2])(arrays[0], arrays[-1].copy())


def spread(rng, n=8000):
    anywhere = rng.choice([-1, 1], n) * np.exp2(rng.uniform(-120, 127.9, n))
    near_turns = np.arange(n) * (np.pi / 2)
    near_one = 1 + rng.choice([-1, 1], n) * np.exp2(rng.uniform(-24, 0, n))
    uniform = [rng.uniform(-limit, limit, n) for limit in (1, 5, 130)]
    return np.concatenate([anywhere, near_turns, near_one, *uniform]).astype(np.float32)


def assert_accurate(name, actual, exact):
    expected = exact.astype(np.float32)
    np.testing.assert_allclose(
        actual, expected, rtol=4 * EPSILON, atol=0 if name == "fmod" else 1e-45, err_msg=name
    )
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]), name)


def check(names, *arguments):
    results = on_device([getattr(T, name) for name in names], "float32", *arguments)
    for name, actual in zip(names, results, strict=True):
        exact = EXACT[name](*(each.astype(np.float64) for each in arguments))
        is_normal = ~((exact != 0) & (abs(exact) < 2 * TINY))  # A driver may flush the others.
        assert_accurate(name, actual[is_normal], exact[is_normal])


def test_functions_of_one_argument(rng):
    check([name for name in EXACT if name not in BINARY], np.concatenate([np.float32(SPECIAL), spread(rng)]))


def test_functions_of_two_arguments(rng):
    a, special = spread(rng), np.float32(SPECIAL)
    # Exponents that take each base all over the range of float32.
    reaching = np.float32(rng.uniform(-126, 128, len(a)) / np.log2(abs(a)))
    bases = np.concatenate([np.repeat(special, len(special)), a, abs(a), a])
    exponents = np.concatenate(
        [np.tile(special, len(special)), rng.permutation(a), reaching, np.round(reaching)]
    )
    check(BINARY, bases, exponents)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_survives_and_every_tie_rounds_to_even(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(T.dtype(dtype).numpy)
    (wide,) = on_device([lambda x: x], "float32", halves)
    assert_same(wide, halves.astype(np.float32))
    ties = np.float32((wide[:-1].astype(np.float64) + wide[1:]) / 2)
    values = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [65520]])
    values = values.astype(np.float32)
    assert_same(on_device([lambda x: x], dtype, values)[0], values.astype(halves.dtype))


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_a_large_integer_rounds_once_on_its_way_to_bfloat16(dtype):
    tie = (1 << 30) + (1 << 22)
    sign = -1 if dtype == "int32" else 2
    (rounded,) = on_device([lambda x: x], "bfloat16", np.array([tie, tie + 1, sign * (tie + 1), 5], dtype))
    above = (1 << 30) + (1 << 23)
    assert rounded.astype(np.float64).tolist() == [1 << 30, above, sign * above, 5]
