"""Arguments: which are refused, and what alignment, strides and overlap do."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small

n = T.dynamic("n")


@T.prim_func
def add(X: T.Tensor((n,), T.float32), Y: T.Tensor((n,), T.float32), Z: T.Tensor((n,), T.float32)):
    with T.Kernel(T.ceildiv(n, 32)) as b:
        tile = T.alloc_shared(32, T.float32)
        T.copy(X[b * 32], tile)
        for i in T.Parallel(32):
            Z[b * 32 + i] = tile[i] + Y[b * 32 + i]


def floats(size):
    return np.arange(size, dtype=np.float32)


def test_a_wrong_argument_is_named_before_anything_runs():
    kernel = tilery.compile(add)
    out = np.zeros(4, np.float32)
    frozen = np.frombuffer(bytes(16), np.float32)
    mistakes = [
        ((floats(4)[None], floats(4), out), "X"),
        ((floats(4), np.zeros(4), out), "Y.*float32.*float64"),
        ((floats(4), floats(5), out), "Y"),
        ((floats(4), [0.0] * 4, out), "Y"),
        ((floats(4), floats(4).astype(">f4"), out), "Y"),
        ((floats(4), None, out), "Y"),
        ((floats(4), floats(4), frozen), "Z"),
        ((floats(4), floats(4), floats(8)[::2]), "Z"),
        ((floats(4), out), "3"),
        ((floats(4), floats(4), out, out), "3"),
    ]
    for arguments, message in mistakes:
        with pytest.raises(tilery.ArgumentError, match=f"(?s){message}"):
            kernel(*arguments)
    assert not out.any()


def test_a_scalar_that_does_not_fit_its_dtype_is_refused():
    @tilery.jit
    def store(A: T.Tensor(1, T.int32), step: T.int32):
        with T.Kernel(1):
            A[0] = step

    a = np.zeros(1, np.int32)
    for value in (2**31, 1.5, "1", None):
        with pytest.raises(tilery.ArgumentError, match="step"):
            store(a, value)
    store(a, np.int64(-(2**31)))
    assert a[0] == -(2**31)


def test_an_input_that_is_not_contiguous_is_copied_with_a_warning():
    with pytest.warns(UserWarning, match="contiguous"):
        result = tilery.compile(add, out_idx=[2])(floats(80)[::2], floats(40)[::-1])
    assert_same(result, floats(40) + 39)


def test_a_transposed_view_is_never_taken_for_a_contiguous_array():
    @tilery.jit
    def copy(A: T.Tensor((4, 4), T.float32), B: T.Tensor((4, 4), T.float32)):
        with T.Kernel(1):
            T.copy(A, B)

    a, b = floats(16).reshape(4, 4), np.zeros((4, 4), np.float32)
    copy(a, b)
    with pytest.raises(tilery.ArgumentError, match="B"):
        copy(a, b.T)
    with pytest.warns(UserWarning, match="contiguous"):
        copy(a.T, b)
    assert_same(b, a.T)


def test_arrays_need_only_the_alignment_of_their_elements():
    kernel = tilery.compile(add)
    x = floats(70)
    x.flags.writeable = False
    for offset in range(1, 5):
        memory = np.zeros(70, np.float32)
        kernel(x[offset : offset + 64], x[2:66], memory[offset : offset + 64])
        assert_same(memory, np.pad(x[offset : offset + 64] + x[2:66], (offset, 6 - offset)))


def test_one_array_passed_twice_is_one_memory():
    @tilery.jit
    def write_then_read(X: T.Tensor(1, T.int32), Y: T.Tensor(1, T.int32), Z: T.Tensor(2, T.int32)):
        with T.Kernel(1, threads=1):
            Z[1] = X[0]
            Y[0] = 5
            Z[0] = X[0]

    x, z = np.ones(1, np.int32), np.zeros(2, np.int32)
    write_then_read(x, x.copy(), z)
    assert z.tolist() == [1, 1]
    write_then_read(x, x, z)
    assert z.tolist() == [5, 1]


def test_a_written_array_may_equal_another_but_not_partly_overlap_it():
    kernel = tilery.compile(add)
    x = floats(40)
    kernel(x, x, x)
    assert_same(x, 2 * floats(40))
    with pytest.raises(tilery.ArgumentError, match="overlap"):
        kernel(x[:-1], floats(39), x[1:])
    assert_same(x, 2 * floats(40))


def test_interleaved_views_do_not_overlap():
    @tilery.jit
    def copy(A: T.StridedTensor((20,), (2,), T.float32), B: T.StridedTensor((20,), (2,), T.float32)):
        with T.Kernel(1):
            T.copy(A, B)

    x = floats(40)
    copy(x[::2], x[1::2])
    assert_same(x, floats(40) // 2 * 2)


def test_outputs_may_stand_anywhere_and_are_new_at_each_call():
    @T.prim_func
    def split(Low: T.Tensor(4, T.uint8), X: T.Tensor(4, T.int32), shift: T.int32, High: T.Tensor(4, T.int32)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Low[i] = X[i]
                High[i] = X[i] >> shift

    kernel = tilery.compile(split, out_idx=[0, -1])
    x = np.array([1, 256, 513, -1], np.int32)
    low, high = kernel(x, 8)
    kernel(x * 0, 8)
    assert_same(low, x.astype(np.uint8))
    assert_same(high, x >> 8)


def test_several_threads_may_call_one_kernel(rng):
    kernel = tilery.compile(add, out_idx=[2])
    inputs = [small(rng, 500 + size) for size in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(kernel, inputs, inputs), strict=True):
            assert_same(result, 2 * x)


def test_pytorch_tensors_go_in_and_come_out(torch):
    x = torch.arange(40.0)
    result = tilery.compile(add, out_idx=[2])(x, floats(40))
    assert isinstance(result, torch.Tensor)
    assert torch.equal(result, 2 * x)
