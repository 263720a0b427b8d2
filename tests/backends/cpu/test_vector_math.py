"""The accuracy of our own elementary functions, and the exactness of our conversions to halves."""

import ml_dtypes
import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery import dtypes
from tilery.ir import evaluate

# The bounds that docs/performance.md states.
LARGEST_ERROR_ULP = {"exp": 1.5, "exp2": 1.5, "log": 1.5, "log2": 2, "tanh": 2, "erf": 2, "sigmoid": 3}
LARGEST_HALF_ERROR_ULP = 0.501
SPECIAL = [
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1.0,
    -1.0,
    88.7,
    88.8,
    -87.4,
    -103.9,
    -104.0,
    127.9,
    128.0,
    -149.5,
]


def elementwise(function, source, result, count):
    @T.prim_func
    def main(X: T.Tensor((count,), source), Y: T.Tensor((count,), result)):
        # The odd extent sends some elements through the scalar form.
        with T.Kernel(T.ceildiv(count, 1027)) as b:
            for i in T.Parallel(1027):
                Y[b * 1027 + i] = function(X[b * 1027 + i])

    return tilery.compile(main, out_idx=[1])


def every_kind_of_float32():
    patterns = np.arange(0, 2**32, 16411, dtype=np.uint64).astype(np.uint32).view(np.float32)
    return np.concatenate([patterns, np.linspace(-8, 8, 100_000, dtype=np.float32), np.float32(SPECIAL)])


@pytest.mark.parametrize("name", LARGEST_ERROR_ULP)
def test_error_is_within_the_stated_bound(target, name):
    x = every_kind_of_float32()
    found = elementwise(getattr(T, name), "float32", "float32", x.size)(x)
    with np.errstate(all="ignore"):
        exact = evaluate.apply(name, [x.astype(np.float64)], dtypes.float64)
        nearest = exact.astype(np.float32)
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(found[~finite], nearest[~finite])
    np.testing.assert_array_equal(np.signbit(found[finite]), np.signbit(nearest[finite]))
    error = np.abs(found[finite] - exact[finite]) / np.spacing(np.abs(nearest[finite]))
    assert error.max() <= LARGEST_ERROR_ULP[name], x[finite][error.argmax()]


def test_every_float16_gives_the_nearest_result_but_for_near_ties(target):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    functions = [getattr(T, name) for name in LARGEST_ERROR_ULP]

    @T.prim_func
    def main(X: T.Tensor(x.shape, "float16"), Y: T.Tensor((len(functions), x.size), "float16")):
        with T.Kernel(T.ceildiv(x.size, 1027)) as b:
            for row, function in enumerate(functions):
                for i in T.Parallel(1027):
                    Y[row, b * 1027 + i] = function(X[b * 1027 + i])

    for name, found in zip(LARGEST_ERROR_ULP, tilery.compile(main, out_idx=[1])(x), strict=True):
        with np.errstate(all="ignore"):
            exact = evaluate.apply(name, [x.astype(np.float64)], dtypes.float64)
            nearest = exact.astype(np.float16)
            finite = np.isfinite(nearest)
            error = np.abs(found[finite] - exact[finite]) / np.spacing(np.abs(nearest[finite]))
        np.testing.assert_array_equal(found[~finite], nearest[~finite], name)
        assert error.max() <= LARGEST_HALF_ERROR_ULP, name


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_widen_exactly_and_narrow_to_nearest_even(target, half):
    name = np.dtype(half).name
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
        x = np.concatenate([every_kind_of_float32(), ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        expected = x.astype(half).astype(np.float32)
    np.testing.assert_array_equal(elementwise(T.float32, name, "float32", halves.size)(halves), wide)
    np.testing.assert_array_equal(
        elementwise(T.dtype(name), "float32", name, x.size)(x).astype("f"), expected
    )
