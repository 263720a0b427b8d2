"""What a call accepts, and how it words what it does not."""

import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilery
import tilery.language as T
from support import programs
from tilery import ArgumentError, TileryWarning

pytestmark = pytest.mark.usefixtures("target")


def ones(*shape):
    return np.ones(shape, np.float32)


def read_only(array):
    array.flags.writeable = False
    return array


def misaligned(count):
    array = np.zeros(4 * count + 1, np.uint8)[1:].view(np.float32)
    array[...] = 1
    return array


def test_each_mistake_names_the_parameter_what_was_expected_and_what_came():
    kernel, x, y = tilery.compile(programs.axpy()), ones(8), ones(8)
    mistakes = [
        ((2.0, ones(9), 1, y), "X must have shape (8,), but has shape (9,)"),
        ((2.0, ones(1, 8), 1, y), "X must have rank 1 and shape (8,), but has rank 2 and shape (1, 8)"),
        ((2.0, np.ones(8), 1, y), "X must have dtype float32, but has dtype float64"),
        ((2.0, np.ones(8, object), 1, y), "X must have dtype float32, but has dtype object"),
        ((2.0, np.ones(8, np.int32), 1, y), "X must have dtype float32, but has dtype int32"),
        (
            (2.0, [1.0] * 8, 1, y),
            "X must be a NumPy array, a PyTorch tensor or a DLPack array, but is of type list",
        ),
        ((2.0, None, 1, y), "but is None"),
        (("2", x, 1, y), "alpha must be a real number (float32), but is '2' (of type str)"),
        ((2j, x, 1, y), "alpha must be a real number"),
        ((x, x, 1, y), "alpha must be a real number (float32), but is an array of shape (8,)"),
        ((1e39, x, 1, y), "(float32), but is 1e+39"),
        ((10**5000, x, 1, y), "(float32), but is an integer of 16610 bits"),
        ((2.0, x, 1.0, y), "shift must be an integer (int32), but is 1.0 (of type float)"),
        ((2.0, x, 2**31, y), "shift must be from -2147483648 to 2147483647 (int32), but is 2147483648"),
        (
            (2.0, x, 1, read_only(ones(8))),
            "Y is written by the kernel, so it must be writable, but is read-only",
        ),
        ((2.0, x, 1, ones(16)[::2]), "usable in place, but is not contiguous (shape (8,), strides (2,))"),
        ((2.0, x, 1, misaligned(8)), "usable in place, but is not aligned to its 4-byte elements"),
        (
            (2.0, x, 1, y.astype(y.dtype.newbyteorder())),
            "f4, which is not in this machine's byte order",
        ),
        ((2.0, x, 1), "takes 4 arguments (alpha, X, shift, Y), but got 3: Y missing"),
        ((2.0, x, 1, y, y), "takes 4 arguments (alpha, X, shift, Y), but got 5"),
    ]
    for args, message in mistakes:
        with pytest.raises(ArgumentError) as caught:
            kernel(*args)
        assert str(caught.value).startswith("axpy") and message in str(caught.value)
    assert (y == 1).all()


def test_arguments_may_be_passed_by_name():
    kernel, y = tilery.compile(programs.axpy()), ones(8)
    kernel(2.0, Y=y, shift=1, X=ones(8))
    assert (y == 4).all()
    for kwargs, message in [
        ({"X": y, "shift": 1}, "Y missing"),
        ({"X": y, "shfit": 1, "Y": y}, "did you mean shift"),
        ({"alpha": 1, "X": y, "Y": y}, "got alpha twice"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel(2.0, **kwargs)
    with pytest.raises(ArgumentError, match="allocates and returns Y"):
        tilery.compile(programs.scale(), [1])(y, Y=y)


def test_a_scalar_may_come_in_any_wrapping():
    kernel = tilery.compile(programs.axpy())
    alphas = [2, np.float32(2), np.float64(2), np.int8(2), np.array(2.0), T.bfloat16.numpy.type(2)]
    for alpha, shift in itertools.product(alphas, [1, True, np.uint64(1), np.array(1), np.True_]):
        y = ones(8)
        kernel(alpha, ones(8), shift, y)
        assert (y == 4).all()
    kernel(-np.inf, ones(8), -(2**31), y)
    assert (y == -np.inf).all()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint32", "int64", "uint64"])
def test_an_integer_scalar_takes_exactly_the_range_of_its_dtype(dtype):
    scalar_type = T.dtype(dtype)

    @T.prim_func
    def echo(value: scalar_type, Out: T.Tensor((1,), dtype)):
        with T.Kernel(1, threads=1):
            Out[0] = value

    kernel, low, high = tilery.compile(echo, [1]), scalar_type.min_value, scalar_type.max_value
    assert [kernel(low)[0], kernel(high)[0]] == [low, high]
    for outside in (low - 1, high + 1):
        with pytest.raises(ArgumentError, match=f"value must be from {low} to {high}"):
            kernel(outside)


@pytest.mark.parametrize(
    "awkward",
    [
        ones(16)[::2],
        np.broadcast_to(np.float32(1), 8),
        misaligned(8),
        np.ones(8, [("value", np.float32), ("flag", np.uint8)])["value"],
    ],
)
def test_an_input_that_cannot_be_read_in_place_is_copied_with_one_warning(awkward):
    kernel = tilery.compile(programs.scale(), [1])
    with pytest.warns(TileryWarning, match=r"scale: X is not .* each call copies it") as caught:
        assert [kernel(awkward).tolist() for _ in range(3)] == [[2] * 8] * 3
    assert [warning.filename for warning in caught] == [__file__]


def test_read_only_inputs_subclasses_and_buffers_need_no_copy():
    class Tagged(np.ndarray):
        pass

    kernel = tilery.compile(programs.scale(), [1])
    with warnings.catch_warnings(action="error"):
        for x in (read_only(ones(8)), ones(8).view(Tagged), memoryview(ones(8)), ones(8, 1)[:, 0]):
            y = kernel(x)
            assert type(y) is np.ndarray and (y == 2).all()


def test_a_written_array_must_not_overlap_itself():
    kernel, memory = tilery.compile(programs.strided_copy()), np.zeros(20, np.float32)
    for strides in [(0, 4), (4, 4), (8, 4)]:
        with pytest.raises(ArgumentError, match=r"Y is written .* some overlap"):
            kernel(ones(3, 3), np.lib.stride_tricks.as_strided(memory, (3, 3), strides))
    kernel(np.broadcast_to(np.float32(1), (3, 2)), np.lib.stride_tricks.as_strided(memory, (3, 2), (8, 12)))
    assert memory.sum() == 6


def test_views_are_refused_exactly_when_a_written_element_is_shared():
    kernel = tilery.compile(programs.strided_copy())
    layouts = st.tuples(st.integers(20, 30), st.integers(-5, 5), st.integers(-5, 5))

    @given(layouts, layouts)
    def check(source, destination):
        memory = np.arange(60, dtype=np.float32)
        x, y = (
            np.ndarray((2, 3), np.float32, memory, 4 * at, (4 * a, 4 * b))
            for at, a, b in (source, destination)
        )
        read, written = x.flatten().tolist(), y.flatten().tolist()
        if len(set(written)) == 6 and (read == written or not set(read) & set(written)):
            kernel(x, y)
            assert y.flatten().tolist() == read
        else:
            with pytest.raises(ArgumentError, match="overlap"):
                kernel(x, y)

    check()


def test_each_pattern_of_aliases_gets_its_own_variant():
    @T.prim_func
    def chain(X: T.Tensor((1,), "int32"), Y: T.Tensor((1,), "int32"), Z: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            Y[0] = X[0] + 1
            Z[0] = Z[0] + X[0] * 10 + Y[0] * 100

    kernel = tilery.compile(chain)
    for pattern in 2 * ["abc", "aab", "aba", "abb", "aaa"]:
        arrays = {name: np.array([ord(name)], np.int32) for name in pattern}
        expected = {name: ord(name) for name in pattern}
        x, y, z = pattern
        expected[y] = expected[x] + 1
        expected[z] += expected[x] * 10 + expected[y] * 100
        kernel(arrays[x], arrays[y], arrays[z])
        assert {name: array[0] for name, array in arrays.items()} == expected
    with pytest.raises(ArgumentError, match="but got 1"):
        kernel(arrays["a"])


def test_an_overlap_is_still_refused_once_a_variant_exists():
    kernel, memory = tilery.compile(programs.scale()), ones(9)
    kernel(memory[:8], memory[:8])
    assert memory.tolist() == [2] * 8 + [1]
    with pytest.raises(ArgumentError, match="Y is written, so it must not overlap X"):
        kernel(memory[:8], memory[1:])
