import ml_dtypes
import numpy as np
import pytest

from support import arrays
from tilery.dtypes import DType


@pytest.mark.parametrize("name", [*arrays.DTYPES, "float8_e4m3fn", "float8_e5m2"])
def test_a_dtype_agrees_with_numpy_s(name):
    dtype, known = DType(name), np.dtype(name)
    assert (dtype.numpy, dtype.bytes) == (known, known.itemsize) and DType(known) is dtype
    if dtype.is_float:
        assert dtype.max_value == float(ml_dtypes.finfo(known).max)
        assert dtype.has_infinity == bool(np.isinf(known.type(np.inf)))
