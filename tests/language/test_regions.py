"""How slices and points become the regions of a tile operation."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery import ir
from tilery.ir.build import as_int
from tilery.ir.traversal import walk


def extents(body):
    """The extents of the last copy that the macro `body` makes, with None for a run-time one."""

    @T.prim_func
    def kernel(A: T.Tensor((100, 100)), P: T.Tensor(8, "int32"), Q: T.Tensor(8, "int64")):
        with T.Kernel(8) as k:
            body(A, P, Q, k, T.alloc_shared((16, 32), "float32"))

    ir.verify(kernel)
    copy = [node for node in walk(kernel.body) if isinstance(node, ir.Copy)][-1]
    assert [copy.src.extents[a] for a in copy.src.axes] == [copy.dst.extents[a] for a in copy.dst.axes]
    return tuple(as_int(extent) for extent in copy.dst.extents)


def test_an_extent_is_found_through_names_loads_and_casts():
    @T.macro
    def through_names(A, P, Q, k, S):
        low, high = k * 16, (k + 1) * 16
        T.copy(A[low:high, 0], A[low:high, 1])

    @T.macro
    def through_loads(A, P, Q, k, S):
        low = P[k] // 2
        T.clear(S)
        high = P[k + 1 - 1] // 2 + 16
        T.copy(A[low:high, 0], A[low:high, 1])

    @T.macro
    def through_casts(A, P, Q, k, S):
        rows = slice(Q[0] + k * 16, Q[0] + (k + 1) * 16)
        T.copy(A[rows, 0], A[rows, 1])

    assert extents(through_names) == extents(through_loads) == extents(through_casts) == (16, 1)


def test_loads_that_a_store_may_separate_are_not_equal():
    @T.macro
    def store_between(A, P, Q, k, S):
        low = P[0]
        P[k] = 1
        T.copy(A[low : P[0] + 16, 0], A[0, 1])

    @T.macro
    def store_in_an_earlier_iteration(A, P, Q, k, S):
        low = P[0]
        for _ in range(2):
            T.copy(A[0, 1], A[low : P[0] + 16, 0])
            P[0] += 1

    assert extents(store_between) == (None, 1)
    assert extents(store_in_an_earlier_iteration) == (None, 1)


@pytest.mark.parametrize(
    "copy, expected",
    [
        (lambda A, P, k, S: T.copy(A[k, k], S), (16, 32)),
        (lambda A, P, k, S: T.copy(A[k : k + 1, k : k + 1], S[0, 0]), (1, 1)),
        (lambda A, P, k, S: T.copy(A[0:8, 0:32], S), (16, 32)),
        (lambda A, P, k, S: T.copy(A[0 : P[0], 0:32], S), (16, 32)),
        (lambda A, P, k, S: T.copy(S, A[0:8, 0:64]), (8, 32)),
        (lambda A, P, k, S: T.copy(S, A[0 : P[0], 0:32]), (None, 32)),
        (lambda A, P, k, S: T.copy(A[0:16, 0:16], S[8, 20]), (8, 12)),
        (lambda A, P, k, S: T.copy(A[0:2, 0:32], S[k * 2, 0]), (2, 32)),
        (lambda A, P, k, S: T.copy(A[0:4, 0:32], S[k * 2, 0]), (None, 32)),
        (lambda A, P, k, S: T.copy(A[0:16, 0:32], S[8:24, :]), (16, 32)),
        (lambda A, P, k, S: T.copy(A[1:-1, -4:], A[0, 0]), (98, 4)),
        (lambda A, P, k, S: T.copy(A[-1:3, ...], A[0, 0]), (4, 100)),
    ],
)
def test_paired_extents_follow_the_tile_and_stay_inside_it(copy, expected):
    assert extents(lambda A, P, Q, k, S: copy(A, P, k, S)) == expected


def run(kernel, *arrays):
    tilery.compile(kernel, target="interpreter")(*arrays)
    return arrays[-1].tolist()


def test_tile_operations_inside_a_parallel_loop_belong_to_one_iteration():
    @T.prim_func
    def kernel(A: T.Tensor((3, 2), "int32"), B: T.Tensor((3, 5), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(3):
                B[i, :] = i
                B[i, 0:2] = A[i, :]
                T.atomic_add(B[i, 1:3], A[i, :])

    a = np.arange(6, dtype=np.int32).reshape(3, 2)
    assert run(kernel, a, np.zeros((3, 5), np.int32)) == [[0, 1, 1, 0, 0], [2, 5, 4, 1, 1], [4, 9, 7, 2, 2]]


def test_a_scalar_is_added_to_a_tile_once_and_to_an_element_by_each_thread():
    @T.prim_func
    def kernel(One: T.Tensor(1, "int32"), A: T.Tensor(6, "int32")):
        with T.Kernel(1, threads=4):
            T.atomic_add(One, 1)
            T.atomic_add(A[0:2], 1)
            T.atomic_add(A[2:4], T.get_thread_binding())
            T.atomic_add(A[4], 1)
            T.atomic_max(A[5], T.get_thread_binding())

    one = np.zeros(1, np.int32)
    assert run(kernel, one, np.zeros(6, np.int32)) == [1, 1, 6, 6, 4, 3]
    assert one.tolist() == [4]


def test_a_view_of_dynamic_size_is_checked_when_it_runs():
    m, n = T.dynamic("m, n")

    @T.prim_func
    def kernel(A: T.Tensor((m, n), "int32")):
        pairs = T.reshape(A, (-1, 2))
        with T.Kernel(pairs.shape[0], threads=1) as b:
            pairs[b, 1] = b

    assert run(kernel, np.zeros((2, 3), np.int32)) == [[0, 0, 0], [1, 0, 2]]
    with pytest.raises(tilery.KernelError, match="differs in size"):
        run(kernel, np.zeros((3, 3), np.int32))
