import numpy as np
import pytest

import tilery.language as T
from examples.attention import attention
from examples.gemv import gemv
from tilery.cli.check import compare, tolerance_for


def mismatches(actual, expected, tolerance=1e-4, dtype=np.float32):
    return compare("A", np.array(actual, dtype), np.array(expected, dtype), tolerance).mismatches


def test_the_tolerance_scales_with_the_values():
    assert mismatches([1e-20, 2e-20, 1e-25], [1e-20, 2e-20, 0]) == 0
    assert mismatches([1e-20, 2e-20], [1e-20, 2.01e-20]) == 1
    assert mismatches([1, 2, 3, -1e30], [1, 2, 3.01, -1e30]) == 1


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_infinities_must_be_in_the_same_places(special):
    assert mismatches([special, 1], [special, 1]) == 0
    assert mismatches([special, 1], [1, special]) == 2


def test_integers_must_be_equal_however_large():
    assert mismatches([2**62, 5], [2**62 + 1, 5], 0, np.int64) == 1


def test_the_coarsest_rounding_in_the_program_sets_the_tolerance():
    assert tolerance_for(gemv(8, 8), T.float32) == 1e-4
    assert tolerance_for(attention.get_tir(dtype="float16"), T.float32) == 2e-3
    assert tolerance_for(gemv(8, 8), T.int32) == 0
