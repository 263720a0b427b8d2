"""The simplifier, the bounds and the proofs, against brute force."""

import itertools
import os
import random

import numpy as np
import pytest

from tilery import dtypes
from tilery.arith import Analyzer, is_owned_by, simplify
from tilery.ir import Call, Const, Select, Var, build, evaluate

OPS = ["add", "add", "sub", "mul", "mul", "floordiv", "floormod", "truncdiv", "truncmod", "min", "max"]
OPS += ["shl", "shr", "bit_and", "bit_or", "bit_xor"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
call = build.call


def draw(rng, names, depth):
    dtype = names[0].dtype
    if not depth:
        return rng.choice(names)
    a = draw(rng, names, depth - 1)
    if rng.random() < 0.1:
        return Select(draw_condition(rng, names), a, draw(rng, names, rng.randrange(depth)))
    if rng.random() < 0.1:
        return call(rng.choice(["abs", "neg", "bit_not"]), a)
    constant = build.const(rng.choice([-3, -1, 0, 1, 2, 3, 4, 6, 7, 8, 16, 64]), dtype)
    return call(
        rng.choice(OPS), a, constant if rng.random() < 0.6 else draw(rng, names, rng.randrange(depth))
    )


def draw_condition(rng, names):
    return call(
        rng.choice(COMPARISONS), draw(rng, names, rng.randrange(3)), draw(rng, names, rng.randrange(2))
    )


def values_of(expr, grid):
    match expr:
        case Var():
            return grid[expr]
        case Const():
            return np.broadcast_to(build.as_array(expr), next(iter(grid.values())).shape)
        case Select():
            return np.where(*(values_of(part, grid) for part in expr.fields()))
        case Call(op, args):
            return evaluate.apply(op, [values_of(arg, grid) for arg in args], expr.dtype)


# int8 and uint8 wrap within these ranges, so they show any conclusion that assumes exact arithmetic.
@pytest.mark.parametrize("dtype", [dtypes.int64, dtypes.int8, dtypes.uint8])
def test_conclusions_hold_for_every_value(dtype):
    rng = random.Random(0)
    for _ in range(700):
        names = [build.var(name, dtype) for name in "ijk"]
        starts = [rng.choice([0, 0, 2, 0 if dtype.kind == "uint" else -5]) for _ in names]
        ranges = [range(start, start + rng.choice([1, 4, 8, 11])) for start in starts]
        grid = dict(zip(names, np.array(list(itertools.product(*ranges)), dtype.numpy).T, strict=True))
        known = Analyzer()
        for name, each in zip(names, ranges, strict=True):
            known = known.in_loop(name, build.const(each.start, dtype), build.const(each.stop, dtype))
        fact, holds = draw_condition(rng, names), rng.random() < 0.5
        possible = values_of(fact, grid) == holds
        if not possible.any():
            continue
        known, grid = known.assuming(fact, holds), {name: column[possible] for name, column in grid.items()}
        expr, question = draw(rng, names, 4), draw_condition(rng, names)
        values, (low, high) = values_of(expr, grid), known.bounds(expr)
        np.testing.assert_array_equal(values_of(known.simplify(expr), grid), values, repr(expr))
        assert low <= values.min() and values.max() <= high, expr
        for answer in (True, False):
            assert not known.proves(question, answer) or (values_of(question, grid) == answer).all(), question


@pytest.mark.parametrize("op", sorted({*OPS} - {"shl"}))
def test_bounded_operands_of_any_sign_give_a_bounded_result(op):
    a, b = build.var("a"), build.var("b")
    for ranges in itertools.product(itertools.combinations([-9, -3, -1, 0, 1, 2, 8], 2), repeat=2):
        known = Analyzer()
        known.set_range(a, ranges[0])
        known.set_range(b, ranges[1])
        points = np.array(list(itertools.product(*(range(low, high + 1) for low, high in ranges))))
        values = values_of(call(op, a, b), dict(zip((a, b), points.T, strict=True)))
        low, high = known.bounds(call(op, a, b))
        assert -100 < low <= values.min() and values.max() <= high < 100, ranges


def draw_address(rng, names, depth):
    """Digits of a thread's number, taken apart and put together again as layouts do."""
    if not depth:
        return rng.choice(names)
    a = draw_address(rng, names, depth - 1)
    op = rng.choice(["floordiv", "floordiv", "floormod", "floormod", "shr", "shl", "bit_and", "add", "add"])
    if op == "add":
        scaled = call("mul", a, build.const(rng.choice([1, 1, 2, 4, 6, 8, 32, -1, -4]), a.dtype))
        offset = build.const(rng.choice([1, 3, 8, -5]), a.dtype)
        return call("add", scaled, rng.choice([offset, draw_address(rng, names, rng.randrange(depth))]))
    operands = {"shr": [0, 1, 2, 3, 6, 7], "shl": [1, 2, 5, 7], "bit_and": [1, 3, 7, 31, 12]}
    return call(op, a, build.const(rng.choice(operands.get(op, [2, 3, 4, 6, 8, 12, 16, 32, 96])), a.dtype))


@pytest.mark.parametrize("dtype", [dtypes.int64, dtypes.int8, dtypes.uint8])
def test_nested_divisions_remainders_and_shifts_keep_their_values(dtype):
    rng = random.Random(0)
    names = [build.var(name, dtype) for name in "ij"]
    for _ in range(int(os.environ.get("TILERY_TEST_SEEDS", "0:500").partition(":")[2])):
        start = rng.choice([0, 0, 5, 0 if dtype.kind == "uint" else -40])
        ranges = range(start, start + rng.choice([32, 100])), range(rng.choice([2, 4, 9]))
        grid = dict(zip(names, np.array(list(itertools.product(*ranges)), dtype.numpy).T, strict=True))
        known = Analyzer()
        for name, each in zip(names, ranges, strict=True):
            known = known.in_loop(name, build.const(each.start, dtype), build.const(each.stop, dtype))
        expr = draw_address(rng, names, rng.randint(2, 6))
        values, (low, high) = values_of(expr, grid), known.bounds(expr)
        assert (values_of(known.simplify(expr), grid) == values).all(), (expr, ranges)
        assert low <= values.min() and values.max() <= high, (expr, ranges)


def test_slice_ends_cancel_through_names_and_products():
    k, n, stop = (build.var(name) for name in ("k", "n", "stop"))
    definitions = {stop: call("mul", call("add", k, 1), n)}
    assert simplify(call("sub", stop, call("mul", n, k)), definitions) is n


def test_a_small_offset_leaves_a_division():
    k, j = build.var("k"), build.var("j")
    known = (
        Analyzer().in_loop(k, build.index(0), build.index(100)).in_loop(j, build.index(0), build.index(32))
    )
    assert known.simplify(call("floordiv", call("add", call("mul", k, 32), j), 64)) == call("floordiv", k, 2)


def test_owned_elements_are_disjoint():
    rng = random.Random(0)
    i, j = build.var("i"), build.var("j")
    known = Analyzer().in_loop(i, build.index(0), build.index(4)).in_loop(j, build.index(0), build.index(3))
    proved = 0
    for _ in range(500):
        step = rng.choice([0, 1, -1, 2, 3, 4])
        forms = [(step, rng.choice([0, 1, -1, 4, 8, 12]), rng.choice([0, 0, 1, 4])) for _ in range(2)]
        indices = [(call("add", call("add", call("mul", i, a), call("mul", j, b)), c),) for a, b, c in forms]
        if is_owned_by(i, indices, {j}, known):
            proved += 1
            touched = [{a * x + b * y + c for a, b, c in forms for y in range(3)} for x in range(4)]
            assert sum(map(len, touched)) == len(set().union(*touched)), forms
    assert proved > 50


def test_a_counter_with_one_value_is_that_value():
    i = build.var("i")
    known = Analyzer().in_loop(i, build.index(0), build.index(1))
    assert known.simplify(call("add", i, 3)) == build.index(3)
