"""The interpreter's shortcuts compute what `ir.evaluate` does."""

import numpy as np
import pytest

from tilery.backends.interpreter import operators
from tilery.backends.interpreter.values import Ramp, Vector
from tilery.dtypes import DType, bool_
from tilery.ir import evaluate
from tilery.ir.intrinsics import INTRINSICS, Result

INTEGERS = ["int8", "uint8", "int32", "int64", "uint64"]


@pytest.mark.parametrize("name", [*INTEGERS, "float32", "float64", "bool"])
def test_operators_agree_with_evaluate(name):
    dtype = DType(name)
    special = [np.nan, np.inf, -0.0] if dtype.is_float else []
    values = np.array([0, 1, dtype.min_value, dtype.max_value, *special], dtype.numpy)
    values = np.concatenate([values, np.array([-1, 7]).astype(dtype.numpy)])
    args = [values[:, None], values[None, :]]
    for op, row in INTRINSICS.items():
        if row.arity == 2 and dtype.kind in row.kinds and evaluate.can_apply(op):
            result = bool_ if row.result is Result.BOOL else dtype
            with np.errstate(all="ignore"):
                value = operators.apply(op, [Vector(arg) for arg in args], dtype, result)
            np.testing.assert_array_equal(value.array, evaluate.apply(op, args, result), op, strict=True)


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("op", ["add", "sub", "mul"])
def test_ramps_wrap_like_arrays(name, op):
    dtype = DType(name)
    ramps = [Ramp(base, dtype) for base in (0, 3, 100, dtype.min_value, dtype.max_value)]
    ramps += [Ramp(0, dtype, (1, 20), (3, 4)), Ramp(100, dtype, (-30, 0), (3, 4))]
    for a in ramps:
        for b in ramps:
            with np.errstate(all="ignore"):
                value = operators.apply(op, (a, b), dtype, dtype)
            expected = evaluate.apply(op, [a.array, b.array], dtype)
            np.testing.assert_array_equal(*np.broadcast_arrays(value.array, expected), strict=True)
