"""`@tilery.jit`: the two styles, their arguments and the kernel cache."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilery
import tilery.language as T


@pytest.fixture(autouse=True)
def _interpreter():
    with tilery.Target("interpreter"):
        yield


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def fill_program(size, value=1):
    @T.prim_func
    def kernel(Y: T.Tensor(size)):
        with T.Kernel(1):
            T.fill(Y, value)

    return kernel


def scale(X, factor=2, shift: T.float32 = 0.0):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), T.float32)
    Y = T.empty(M, N, dtype=T.float32)
    with T.Kernel(1):
        for i, j in T.Parallel(M, N):
            Y[i, j] = X[i, j] * factor + shift
    return Y


@dataclasses.dataclass
class Options:
    value: object


def test_a_factory_traces_once_for_each_distinct_argument():
    traced = []

    @tilery.jit(out_idx=-1)
    def factory(option, size=2):
        traced.append(option)
        return fill_program(size)

    def options():
        plain = [1, 1.0, True, 0.0, -0.0, float("nan"), "1", None, np.float32(1), np.ones(2), np.ones(3)]
        return [
            *plain,
            [1],
            [1.0],
            (1,),
            {"a": [1]},
            {"a": [True]},
            {1},
            Options(1),
            Options(1.0),
            T.dynamic("n"),
        ]

    kernels = [factory(option) for option in options()]
    assert len(traced) == len(set(kernels)) == len(options())
    assert [factory(option) for option in options()] == kernels
    assert [factory(size=2, option=option) for option in options()] == kernels
    assert factory.compile(1, 2) is kernels[0]
    assert len(traced) == len(kernels)


def test_changing_a_list_in_place_gives_another_kernel():
    factory = tilery.jit(fill_program, out_idx=0)
    shape = [2]
    assert factory(shape)().shape == (2,)
    shape[0] = 3
    assert factory(shape)().shape == (3,)


def test_the_target_in_force_is_part_of_the_key(monkeypatch):
    factory = tilery.jit(fill_program)

    def kinds():
        monkeypatch.setenv("TILERY_TARGET", "interpreter")
        first = factory(2)
        with tilery.Target("cpu"):
            second = factory(2)
        monkeypatch.setenv("TILERY_TARGET", "cpu")
        assert factory(2) is second
        return first.target.kind, second.target.kind

    with ThreadPoolExecutor(1) as outside_any_target:
        assert outside_any_target.submit(kinds).result() == ("interpreter", "cpu")
    assert tilery.jit(fill_program, target="cpu")(2).target.kind == "cpu"


def test_threads_that_ask_for_one_kernel_share_it():
    traced = []

    @tilery.jit(target="interpreter")
    def factory(size):
        traced.append(size)
        return fill_program(size)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(factory, [3] * 16))) == 1
    assert traced == [3]


def test_anything_that_returns_a_prim_func_is_a_factory():
    def annotated(size: T.int32) -> T.Tensor:
        return fill_program(size)

    for function in (
        annotated,
        functools.cache(fill_program),
        functools.partial(fill_program),
        lambda n: annotated(n),
    ):
        assert tilery.jit(function, out_idx=[0])(2)().tolist() == [1, 1]
    assert tilery.jit(out_idx=0)(fill_program(2))()().tolist() == [1, 1]


def test_a_function_whose_macro_opens_the_kernel_is_eager():
    @T.macro
    def constant(value):
        Y = T.empty(2)
        with T.Kernel(1):
            T.fill(Y, value)
        return Y

    @tilery.jit
    def eager(value: T.float32, times):
        return constant(value * times)

    assert [eager(value, 2).tolist() for value in (1.0, 3.0)] == [[2, 2], [6, 6]]


def test_an_eager_function_takes_its_arguments_in_any_form():
    f, x = tilery.jit(scale), floats(2, 3)
    for _ in range(2):
        np.testing.assert_array_equal(f(x), x * 2)
        np.testing.assert_array_equal(f(x.T.copy()), x.T * 2)
        np.testing.assert_array_equal(f(x, 3, 1.0), x * 3 + 1)
        np.testing.assert_array_equal(f(shift=5.0, X=x), x * 2 + 5)
        np.testing.assert_array_equal(f(x, M=2, factor=4), x * 4)
    assert f.compile(x) is f.compile(M=2, N=3) is f.compile(x, shift=9.0) is f.compile(T.Tensor((2, 3)))
    assert [param.name for param in f.get_tir(M=1, N=1).params] == ["X", "shift", "Y"]
    assert f.get_kernel_source(x) == f.compile(x).kernel_source


def test_an_eager_function_takes_pytorch_and_dlpack_arrays(torch):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    f = tilery.jit(scale)
    for rows in (2, 3, 2):
        assert f(torch.ones(rows, 1)).tolist() == f(Foreign(np.ones((rows, 1), "f"))).tolist() == [[2]] * rows


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda f: f(), "missing its argument X"),
        (lambda f: f(floats(2, 3), 1, 2.0, 3), "too many positional arguments"),
        (lambda f: f(floats(2, 3), factr=2), "no parameter or T.const named factr"),
        (lambda f: f(floats(6)), "X must have rank 2, but has rank 1"),
        (lambda f: f(floats(2, 3, 1)), "X"),
        (lambda f: f([[1.0]]), "X must be a NumPy array"),
        (lambda f: f(np.ones((2, 3))), "X.*float32.*float64"),
        (lambda f: f(floats(2, 3), M=4), "X"),
        (lambda f: f(floats(2, 3), bytearray(1)), "usable as a cache key"),
        (lambda f: f.compile(M=2), "needs a value for the constant N"),
        (lambda f: f.compile(M=2, N=0.5), "N of scale must be an int"),
    ],
)
def test_a_wrong_call_is_an_argument_error_also_after_a_right_one(call, message):
    f = tilery.jit(scale)
    for _ in range(2):
        with pytest.raises(tilery.ArgumentError, match=f"(?s){message}"):
            call(f)
        f(floats(2, 3))


def test_constants_may_be_computed_with_ahead_of_the_annotations():
    @tilery.jit
    def f(Packed, X):
        M, step = T.const("M step")
        assert M < 100
        if M > 200:
            raise ValueError("too large")
        per_block = 64 // (128 // M)
        packed_shape = (M // 4,)
        Packed: T.Tensor(packed_shape, T.float32)
        X: T.StridedTensor((M,), (step,), T.float32)
        Y = T.empty(shape=(2,))
        with T.Kernel(1, threads=1):
            Y[0], Y[1] = X[1] + Packed[1], per_block if type(M) is int else -1
        return Y

    assert f(floats(2), floats(24)[::3]).tolist() == [4, 4]
    assert f(floats(2), floats(16)[::2]).tolist() == [3, 4]


def test_dynamic_sizes_need_no_new_kernel_and_outputs_come_in_return_order():
    @tilery.jit
    def f(X, count):
        n = T.dynamic("n")
        longer = n + 1
        count: T.int32
        X: T.Tensor[n, T.float32]
        A, B = T.empty(longer), T.empty((count, T.dynamic("n")), "int32")
        with T.Kernel(1):
            T.copy(X[0], A)
            T.fill(B, count)
            return B, A

    b, a = f(floats(2), 1)
    assert (b.tolist(), a.tolist()) == ([[1, 1]], [0, 1, 0])
    assert f.compile(floats(2), 1) is f.compile(floats(5), 3)


def test_a_tensor_may_be_annotated_under_a_compile_time_condition():
    @tilery.jit
    def f(Bias, Y, has_bias):
        Y: T.Tensor(2)
        if has_bias:
            Bias: T.Tensor(2)
        with T.Kernel(2, threads=1) as b:
            Y[b] += Bias[b] if has_bias else 10

    y = floats(2)
    assert f(None, y, False) is f(None, y, False) is f(floats(2), y, True) is None
    assert y.tolist() == [20, 22]


def test_out_idx_applies_to_an_eager_function_only_without_empty():
    @tilery.jit(out_idx=[0])
    def copy(Y: T.Tensor(2), X: T.Tensor(2)):
        with T.Kernel(1):
            T.copy(X, Y)

    assert copy(floats(2)).tolist() == [0, 1]
    with pytest.raises(tilery.CompileError, match=r"T\.empty, so it takes no out_idx"):
        tilery.jit(scale, out_idx=[-1])(floats(2, 3))


def test_a_method_is_keyed_on_its_instance():
    class Filler:
        def __init__(self, value):
            self.value = value

        @tilery.jit(out_idx=0)
        def kernel(self, size):
            return fill_program(size, self.value)

    assert [Filler(value).kernel(1)().tolist() for value in (3, 4)] == [[3], [4]]
    assert Filler(5).kernel.compile(1)().tolist() == Filler(5).kernel.par_compile([(1,)])[0]().tolist() == [5]


def test_par_compile_fills_the_cache_for_the_callers_target():
    factory = tilery.jit(fill_program)
    good, bad, positional = factory.par_compile([{"size": 2}, {"size": -1}, (3,)], ignore_error=True)
    assert (good, bad, positional) == (factory(2), None, factory(3))
    with pytest.raises(tilery.CompileError, match="negative size"):
        factory.par_compile([{"size": -1}])
