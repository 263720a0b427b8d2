"""The dtypes of expressions, and functions of constants outside any kernel."""

import math

import numpy as np
import pytest

import tilery
import tilery.language as T

NAMES = {
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 32, 64)},
    **{"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64", "b": "bool"},
}


@pytest.mark.parametrize(
    "text, dtype",
    {
        "f16 * 0.5": "float32",
        "f16 * 2": "float16",
        "np.float64(2) * f16": "float32",
        "np.int64(2) + i8": "int32",
        "u8 + 1": "int32",
        "i32 + 2**31": "int64",
        "u8 >> 4": "uint8",
        "15 & u8": "uint8",
        "u8 << i32": "int32",
        "b & 2": "int32",
        "b & True": "bool",
        "~b": "bool",
        "b + b": "int32",
        "i64 * f16": "float16",
        "f16 + bf16": "float16",
        "bf16 + f32": "float32",
        "f64 * 0.1": "float64",
        "i32 + u32": "uint32",
        "u32 + i64": "int64",
        "i32 / 2.0": "float32",
        "i32 ** 3": "int32",
        "u8 < f32": "bool",
        "T.max(f16, 0)": "float16",
        "T.min(i8, u8)": "uint8",
        "T.if_then_else(b, f16, 0)": "float16",
        "T.if_then_else(i32, 1, 0.5)": "float32",
        "T.exp(bf16)": "bfloat16",
        "T.sqrt(i32)": "float32",
        "T.floor(i8)": "int8",
        "T.pow(2, i32)": "float32",
        "T.reinterpret('float16', bf16)": "float16",
        "f32.astype(np.int8)": "int8",
    }.items(),
)
def test_operands_meet_in_one_dtype(text, dtype):
    found = []

    @T.prim_func
    def kernel():
        values = {name: T.alloc_local(1, each)[0] for name, each in NAMES.items()}
        found.append(eval(text, {"T": T, "np": np}, values).dtype)

    assert found == [dtype]


def test_a_literal_keeps_its_digits_only_where_it_meets_float64():
    @T.prim_func
    def kernel(A: T.Tensor(4, "float64")):
        A[0] = 0.1
        A[1] = A[1] * 0.1
        A[2] = T.float64(0.1)
        A[3] = T.float32(A[3]) * 0.1

    values = np.ones(4)
    tilery.compile(kernel, target="interpreter")(values)
    assert values.tolist() == [0.1, 0.1, 0.1, float(np.float32(0.1))]


def test_functions_of_python_ints_give_python_ints():
    results = [
        *(T.ceildiv(7, 2), T.ceildiv(7, -3), T.cdiv(-36, 5), T.align_up(np.int64(5), 4), T.floordiv(7, 0)),
        *(T.floormod(-7, 2), T.truncdiv(-7, 2), T.truncmod(-7, 2), T.clamp(9, 0, 4), T.shift_left(1, 40)),
    ]
    assert results == [4, -2, -7, 8, 0, 1, -3, -1, 4, 2**40]
    assert {type(result) for result in results} == {int}


def test_constants_fold_outside_a_kernel():
    assert float(T.exp(1.0)) == np.float32(math.e)
    assert float(T.float16(65510.0)) == 65504
    assert float(T.float16(70000.0)) == math.inf == -float(-T.infinity("float"))
    assert T.max(math.nan, 1.0) == T.max(1.0, math.nan) == 1.0
    assert int(T.uint8(200) << 4) == 128
    assert int(T.uint8(200) >> 256) == 0
    assert int(T.min_value("int8")) == -128
    assert T.int32(2.9) == 2


@pytest.mark.parametrize("divisor", [3, -3, 1, 0])
def test_ceildiv_agrees_for_constant_and_run_time_divisors(divisor):
    @T.prim_func
    def kernel(A: T.Tensor((2, 15), "int32"), d: T.int32):
        for i in range(-7, 8):
            A[0, i + 7], A[1, i + 7] = T.ceildiv(i, d), T.ceildiv(i, divisor)

    found = tilery.compile(kernel, out_idx=0, target="interpreter")(divisor)
    assert found.tolist() == [[math.ceil(i / divisor) if divisor else 0 for i in range(-7, 8)]] * 2
