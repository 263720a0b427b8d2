"""Random programs that a target once got wrong or refused, shrunk."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same
from support.hunting import compare
from support.random_programs import Program


def on(*targets):
    return pytest.mark.parametrize("target", targets, indirect=True)


@on("vulkan")
def test_small_indices_of_either_sign_need_no_int64(target):
    @tilery.jit
    def count(Y: T.Tensor((16, 16), T.int32)):
        with T.Kernel(1, threads=16):
            t = T.get_thread_binding()
            for k in T.serial(t, 0, -1):
                Y[t, T.abs(k - 8) // 2] += 1
            for k in T.serial(t, 0, -2):
                Y[t, (~k ^ 1) // -3 + T.truncdiv(-k, 2) % 4] += 16

    found, expected = np.zeros((2, 16, 16), np.int32)
    count(found)
    for t in range(16):
        for k in range(t, 0, -1):
            expected[t, abs(k - 8) // 2] += 1
        for k in range(t, 0, -2):
            expected[t, (~k ^ 1) // -3 + int(-k / 2) % 4] += 16
    assert_same(found, expected)


@pytest.mark.parametrize("shape", [(2, 1, 3), (3, 1, 3), (3, 3, 1), (1, 2, 3), (2, 1, 1)], ids=str)
def test_a_transpose_swaps_the_last_two_axes_even_if_one_has_extent_1(target, shape):
    batch, rows, columns = shape

    @tilery.jit
    def swap(X: T.Tensor(shape, T.int32), Y: T.Tensor((2, batch, columns, rows), T.int32)):
        with T.Kernel(1, threads=4):
            tile = T.alloc_shared((batch, columns, rows), T.int32)
            T.transpose(X, tile)
            T.copy(tile, Y[0, :, :, :])
            T.transpose(X[:, :, :], Y[1, :, :, :])

    x = np.arange(batch * rows * columns, dtype=np.int32).reshape(shape)
    found = np.zeros((2, batch, columns, rows), np.int32)
    swap(x, found)
    assert_same(found, np.stack([x.swapaxes(1, 2)] * 2))


@on("cuda-sim")
def test_a_divided_index_of_a_fragment_outlasts_the_choice_of_vectors(target):
    @tilery.jit
    def add(X: T.Tensor((12, 4), T.float32), Y: T.Tensor((4, 12), T.float32)):
        with T.Kernel(1, threads=1):
            total, other = T.alloc_fragment((4, 12), T.float32), T.alloc_fragment((12, 4), T.float32)
            T.copy(Y, total)
            T.copy(X, other)
            for i, j in T.Parallel(4, 12):
                total[i, j] += other[j // 2, i]
            T.copy(total, Y)

    x, y = np.arange(48, dtype=np.float32).reshape(12, 4), np.ones((4, 12), np.float32)
    add(x, y)
    assert_same(y, 1 + x[np.arange(12) // 2].T)


@on("opencl")
def test_barriers_in_a_branch_which_pocl_gets_wrong_unless_another_follows(target):
    assert compare(Program(0), target)
