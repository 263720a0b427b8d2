"""Random expressions give the interpreter's bits, whatever C would promote, convert or leave undefined."""

import operator
import os
import random

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import DTYPES, FLOATS, INTEGERS
from support.toolchains import require_module

require_module("cuda")

_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_BITWISE = (operator.and_, operator.or_, operator.xor)
_ARITHMETIC = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    T.truncdiv,
    T.truncmod,
)
_ON_INTEGERS = (*_BITWISE, *_ARITHMETIC, operator.lshift, operator.rshift, T.min, T.max)
_UNARY = (operator.neg, operator.invert, T.abs, T.popcount, T.clz)
# A product could be fused with a sum, and a maximum of zeros may have either sign.
_ON_FLOATS = (operator.add, operator.sub)
_EDGES = [
    0,
    1,
    -1,
    2,
    3,
    -7,
    31,
    32,
    64,
    127,
    -128,
    255,
    2**15,
    2**31 - 1,
    -(2**31),
    2**32,
    2**63 - 1,
    -(2**63),
]


def expression(draw, dtype, leaves, depth):
    def below(of=dtype):
        return expression(draw, of, leaves, depth - 1)

    if depth == 0:
        if dtype in INTEGERS and draw.random() < 0.3:
            return T.cast(T.int64(draw.choice(_EDGES)), dtype)
        return T.cast(draw.choice(leaves), dtype)
    kind = draw.random()
    if kind < 0.2:
        return T.cast(below(draw.choice(DTYPES)), dtype)
    if kind < 0.3:
        return T.if_then_else(below("bool"), below(), below())
    if dtype == "bool":
        compared = draw.choice(DTYPES)
        return draw.choice(_ORDERS if compared != "bool" else _BITWISE)(below(compared), below(compared))
    if dtype in FLOATS:
        unary = draw.choice([operator.neg, T.floor, T.round, T.abs])
        return unary(below()) if kind < 0.6 else draw.choice(_ON_FLOATS)(below(), below())
    result = draw.choice(_UNARY)(below()) if kind < 0.45 else draw.choice(_ON_INTEGERS)(below(), below())
    return T.cast(result, dtype)


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("TILERY_TEST_SEEDS", "0:3").split(":"))))
def test_random_expressions_agree_with_the_interpreter(seed, target="cuda-sim"):
    rows, threads = 24, 64

    @T.prim_func
    def program(A: T.Tensor((2, threads), "int64"), Out: T.Tensor((rows, threads), "int64")):
        with T.Kernel(1, threads=threads):
            tx = T.get_thread_binding()
            draw = random.Random(seed)
            for row in list(range(rows)):
                Out[row, tx] = expression(draw, draw.choice(INTEGERS), (A[0, tx], A[1, tx], tx), 3)

    a = np.random.default_rng(seed).choice(np.array(_EDGES), (2, threads))
    actual, expected = (tilery.compile(program, [1], target=each)(a) for each in (target, "interpreter"))
    np.testing.assert_array_equal(actual, expected)
