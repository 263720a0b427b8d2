"""Test data, and comparisons whose tolerance follows the dtype."""

import ml_dtypes
import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")


def normal(rng, shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


def small(rng, shape, dtype="float32", limit=4):
    """Whole numbers: they add exactly in any order, so no tolerance can hide a bug."""
    if dtype == "bool":
        return rng.integers(0, 2, shape).astype(bool)
    return rng.integers(0 if dtype in UNSIGNED else -limit, limit + 1, shape).astype(dtype)


def full_range(rng, shape, dtype):
    """Integers from all over the dtype's range."""
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def assert_same(actual, expected):
    """The same dtype, shape and values, with NaN equal to NaN."""
    assert actual.dtype == expected.dtype
    if actual.dtype == ml_dtypes.bfloat16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_close(actual, exact, roundings=4):
    """`actual` is within a few roundings, at the scale of the whole array, of the float64 `exact`."""
    assert actual.shape == exact.shape
    error = roundings * float(ml_dtypes.finfo(actual.dtype).eps)
    np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=0, atol=error * np.abs(exact).max())
