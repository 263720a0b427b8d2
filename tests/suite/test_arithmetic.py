import operator

import ml_dtypes
import numpy as np
import pytest

import tilery
import tilery.language as T
from support.abilities import has_dtype, may_flush, widest
from support.arrays import DTYPES, FLOATS, INTEGERS, NUMBERS, assert_same, full_range, normal
from support.elementwise import all_pairs, assert_all

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        extremes = [float(info.max), float(info.smallest_subnormal)]
        if may_flush(extremes[1], dtype):
            extremes[1] = float(info.smallest_normal)
        return np.array([0.0, -0.0, 1.0, -2.5, 0.1, np.inf, -np.inf, np.nan, *extremes]).astype(dtype)
    info = np.iinfo(dtype)
    return np.array([value % 2**64 for value in (0, 1, -1, 2, -2, 7, -7, info.min, info.max)], "u8").astype(
        dtype
    )


def exactly(function, a, b):
    """`function` on Python's unbounded integers, wrapped to 64 bits."""
    return np.array([function(int(x), int(y)) % 2**64 for x, y in zip(a, b, strict=True)], np.uint64)


def truncated(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) if y else 0


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps_and_never_traps(dtype):
    a, b = all_pairs(edge_values(dtype))
    rules = {
        "+": (operator.add, operator.add),
        "-": (operator.sub, operator.sub),
        "*": (operator.mul, operator.mul),
        "negate": (lambda x, _: -x, lambda x, _: -x),
        "abs": (lambda x, _: T.abs(x), lambda x, _: abs(x)),
        "//": (operator.floordiv, lambda x, y: x // y if y else 0),
        "%": (operator.mod, lambda x, y: x % y if y else 0),
        "floordiv": (T.floordiv, lambda x, y: x // y if y else 0),
        "floormod": (T.floormod, lambda x, y: x % y if y else 0),
        "truncdiv": (T.truncdiv, truncated),
        "truncmod": (T.truncmod, lambda x, y: x - truncated(x, y) * y if y else 0),
        "max": (T.max, max),
        "min": (T.min, min),
    }
    cases = {name: (ours, exactly(theirs, a, b)) for name, (ours, theirs) in rules.items()}
    cases["wraps before comparing"] = (lambda x, y: x + y > x, a + b > a)
    cases |= {compare.__name__: (compare, compare(a, b)) for compare in COMPARISONS}
    assert_all(cases, a, b, dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bit_operations(rng, dtype):
    bits = np.iinfo(dtype).bits
    a = np.concatenate([edge_values(dtype), full_range(rng, 60, dtype)])
    b = (np.arange(len(a)) % bits).astype(dtype)
    cases = {
        "&": (operator.and_, a & b),
        "|": (operator.or_, a | b),
        "^": (operator.xor, a ^ b),
        "~": (lambda x, _: ~x, ~a),
        "<<": (operator.lshift, a << b),
        ">>": (operator.rshift, a >> b),
        "literal": (lambda x, _: (x << 4) >> 4 & 127, (a << 4) >> 4 & 127),
        "far literal": (lambda x, _: (x << 33) | (x >> 35), (a << 33) | (a >> 35)),
        "shift_left": (T.shift_left, a << b),
        "shift_right": (T.shift_right, a >> b),
        "bitwise": (
            lambda x, y: T.bitwise_xor(T.bitwise_and(x, y), T.bitwise_not(T.bitwise_or(x, y))),
            (a & b) ^ ~(a | b),
        ),
        "popcount": (lambda x, _: T.popcount(x), exactly(lambda x, _: (x % 2**bits).bit_count(), a, b)),
        "clz": (lambda x, _: T.clz(x), exactly(lambda x, _: bits - (x % 2**bits).bit_length(), a, b)),
    }
    assert_all(cases, a, b, dtype)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_division_by_constants_rounds_as_python_does(dtype):
    a = np.arange(-40, 41, dtype=dtype)
    cases = {}
    for d in (1, -1, 2, -2, 5, -3, 8):
        cases[f"// {d}"] = (lambda x, _, d=d: x // d, a // d)
        cases[f"% {d}"] = (lambda x, _, d=d: x % d, a % d)
        cases[f"ceildiv {d}"] = (lambda x, _, d=d: T.ceildiv(x, d), -(-a // d))
        cases[f"truncdiv {d}"] = (lambda x, _, d=d: T.truncdiv(x, d), np.trunc(a / d))
    cases["ceildiv by data"] = (T.ceildiv, -(-a // (a[::-1] | 1)))
    cases["align_up"] = (lambda x, _: T.align_up(x, 8), -(-a // 8) * 8)
    cases["clamp"] = (lambda x, _: T.clamp(x, -3, 9), np.clip(a, -3, 9))
    assert_all(cases, a, a[::-1] | 1, dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_ceildiv_never_wraps(dtype):
    a, b = all_pairs(edge_values(dtype))
    cases = {"by data": (T.ceildiv, exactly(lambda x, y: y and -(-x // y), a, b))}
    for d in (2, 7, 64):
        cases[f"by {d}"] = (lambda x, _, d=d: T.ceildiv(x, d), exactly(lambda x, _, d=d: -(-x // d), a, b))
    assert_all(cases, a, b, dtype)


def test_ceildiv_of_a_parameter_a_counter_or_an_atomic_never_wraps():
    @tilery.jit
    def divide(Top: T.Tensor(1, T.int32), top: T.int32):
        Out = T.empty((4,), T.int32)
        with T.Kernel(1, threads=1):
            loaded = Top[0]
            Out[0] = T.ceildiv(loaded, 8)
            Out[1] = T.ceildiv(top, 8)
            for i in range(top - 1, top):
                Out[2] = T.ceildiv(i, 8)
            old = T.atomic_add(Top[0], 0, return_prev=True)
            Out[3] = T.ceildiv(old, 8)
        return Out

    assert divide(np.array([2**31 - 1], np.int32), 2**31 - 1).tolist() == [2**28] * 4


def test_division_of_loop_indices_rounds_as_python_does():
    @tilery.jit
    def divide():
        Out = T.empty((4, 21), T.int32)
        with T.Kernel(1):
            for i in T.Parallel(21):
                Out[0, i] = (i - 10) // 4
                Out[1, i] = (i - 10) % 4
                Out[2, i] = (i - 10) // -3
                Out[3, i] = T.truncmod(i - 10, 4)
        return Out

    x = np.arange(-10, 11, dtype=np.int32)
    assert_same(divide(), np.stack([x // 4, x % 4, x // -3, np.fmod(x, 4)]))


def test_constants_fold_to_what_run_time_gives():
    zero = np.zeros(1, np.int32)
    integers = {
        "//": (lambda *_: T.int32(-7) // 2, [-4]),
        "%": (lambda *_: T.int32(7) % -2, [-1]),
        "truncdiv": (lambda *_: T.truncdiv(-7, 2), [-3]),
        "ceildiv": (lambda *_: T.ceildiv(7, -3) * 100 + T.ceildiv(-36, 5), [-207]),
        "wrap": (lambda *_: T.int8(127) + T.int8(1), [-128]),
        "limits": (lambda *_: T.min_value(widest("int64")), [np.iinfo(widest("int64")).min]),
    }
    if has_dtype("int64"):
        integers["large"] = (lambda x, _: x + 2**40, [2**40])
    assert_all(integers, zero, zero, widest("int64"))
    floats = {
        "rounds down": (lambda *_: T.float16(65510.0), [65504]),
        "overflows": (lambda *_: T.cast(70000.0, T.float16), [np.inf]),
        "inf * 0": (lambda *_: T.infinity(T.float32) * 0.0, [np.nan]),
        "inf - inf": (lambda *_: T.infinity(T.float32) - T.infinity(T.float32), [np.nan]),
        "max skips NaN": (lambda *_: T.max(float("nan"), 1.0) + T.max(1.0, T.float32(float("nan"))), [2]),
        "minus zero": (lambda *_: T.float32(-0.0), [-0.0]),
        "float32 literal": (lambda x, _: T.float32(x) + 0.1, [np.float32(0.1)]),
        "float64 constant": (lambda *_: T.float64(0.1), [0.1]),
        "min_value": (lambda *_: T.min_value(T.float16), [-65504]),
        "max_value": (lambda *_: T.max_value(T.float32), [np.finfo(np.float32).max]),
    }
    assert_all(floats, zero, zero, widest("float64"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic_keeps_infinities_nan_subnormals_and_minus_zero(dtype):
    a, b = all_pairs(edge_values(dtype))
    is_kept = ~(may_flush(a * b, dtype) | may_flush(a / b, dtype))
    a, b = a[is_kept], b[is_kept]
    x, y = a.astype(np.float64), b.astype(np.float64)
    both_zero = (x == 0) & (y == 0)  # whose maximum may have either sign
    cases = {
        "+": (operator.add, a + b),
        "-": (operator.sub, a - b),
        "*": (operator.mul, a * b),
        "/": (operator.truediv, a / b),
        "negate": (lambda p, _: -p, -x),
        "x * 0": (lambda p, _: p * 0.0, x * 0.0),
        "x - x": (lambda p, _: p - p, x - x),
        "x + 0": (lambda p, _: p + 0.0, x + 0.0),
        "x / x": (lambda p, _: p / p, x / x),
        "x != x": (lambda p, _: p != p, x != x),
        "not <": (lambda p, q: T.Not(p < q), ~(x < y)),
        "max": (
            lambda p, q: T.if_then_else((p == 0) & (q == 0), 0, T.max(p, q)),
            np.where(both_zero, 0, np.fmax(x, y)),
        ),
        "min": (
            lambda p, q: T.Select((p == 0) & (q == 0), 0, T.min(p, q)),
            np.where(both_zero, 0, np.fmin(x, y)),
        ),
        **{compare.__name__: (compare, compare(x, y)) for compare in COMPARISONS},
    }
    assert_all(cases, a, b, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_arithmetic_rounds_after_each_operation(rng, dtype):
    a, b = normal(rng, (2, 67), dtype)
    cases = {
        "two halves": (lambda x, y: (x + y) / y, (a + b) / b),
        "an int keeps the half": (lambda x, _: x * 3, (a.astype(np.float32) * 3).astype(dtype)),
        "a float widens it": (lambda x, _: x * 0.3, a.astype(np.float32) * np.float32(0.3)),
    }
    assert_all(cases, a, b, "float32")


def test_mixed_integers_promote_to_the_wider_or_the_unsigned():
    a, b = np.array([0, 200, 255], np.uint8), np.array([-1, 100, -128], np.int8)
    wide = a.astype(np.int32)
    cases = {
        "a literal is int32": (lambda x, _: x + 100, wide + 100),
        "but not in a shift": (lambda x, _: x << 4, a << 4),
        "unsigned at equal width": (operator.add, a + b.view(np.uint8)),
        "in max too": (T.max, np.maximum(a, b.view(np.uint8))),
        "the wider": (lambda x, y: x.astype(T.int16) * y, wide * b),
        "a float": (lambda _, y: y * 0.5, np.trunc(b * 0.5)),
    }
    assert_all(cases, a, b, "int32")


def test_boolean_operators():
    a, b = all_pairs(np.array([False, True] * 3))
    cases = {
        "&": (operator.and_, a & b),
        "|": (operator.or_, a | b),
        "^": (operator.xor, a ^ b),
        "~": (lambda x, _: ~x, ~a),
        "==": (operator.eq, a == b),
        "functions": (lambda x, y: T.Or(T.And(x, T.Not(y)), T.And(y, T.Not(x))), a ^ b),
        "select": (lambda x, y: T.if_then_else(x, y, True), ~a | b),
    }
    assert_all(cases, a, b, "bool")


@pytest.mark.parametrize("source", DTYPES)
def test_casts_to_integers_truncate_floats_and_wrap_integers(rng, source):
    if source in FLOATS:
        a = np.concatenate([[0.0, -0.0, -0.9, 0.5, 1.5, 2.5], rng.uniform(0, 126, 31)]).astype(source)
        wide = a.astype(np.float64)
    else:
        a = wide = np.resize(edge_values(source), 37)
    cases = {
        dtype: (lambda x, _, to=dtype: T.cast(x, to), wide.astype(dtype))
        for dtype in filter(has_dtype, (*INTEGERS, "bool"))
    }
    assert_all(cases, a, a, widest("int64"))


@pytest.mark.parametrize("source", FLOATS)
def test_floats_beyond_an_integer_saturate(source):
    a = np.array([np.inf, -np.inf, np.nan, -2.75, 512, -512] * 3).astype(source)
    cases = {}
    for dtype in filter(has_dtype, ("int8", "uint8", "int32", "uint32", "int64")):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        expected = [high, low, 0, max(-2, low), min(512, high), max(-512, low)] * 3
        cases[dtype] = (lambda x, _, to=dtype: T.Cast(to, x), expected)
    assert_all(cases, a, a, widest("int64"))


@pytest.mark.parametrize("source", DTYPES)
def test_casts_to_floats_round_to_nearest_even(source):
    a = edge_values(source)
    if source in FLOATS:
        ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65519, 65520, 2**-25, 3 * 2**-25]
        a = np.concatenate([a, np.array(ties).astype(source)])
    a = np.resize(a, 37)
    wide = a.astype(np.float64)
    cases = {
        dtype: (lambda x, _, to=dtype: x.astype(to), wide.astype(dtype))
        for dtype in filter(has_dtype, FLOATS)
    }
    assert_all(cases, a, a, widest("float64"))


@pytest.mark.parametrize("dtype", [dtype for dtype in NUMBERS if dtype not in ("uint8", "uint16", "uint64")])
def test_reinterpret_keeps_the_bits(rng, dtype):
    bits = f"uint{np.dtype(dtype).itemsize * 8}"
    a = normal(rng, 37, dtype) if dtype in FLOATS else full_range(rng, 37, dtype)
    cases = {
        "value first": (lambda x, _: T.reinterpret(x, bits), a.view(bits)),
        "there and back": (lambda _, y: T.reinterpret(bits, T.reinterpret(dtype, y)), a.view(bits)),
    }
    assert_all(cases, a, a.view(bits), bits)
