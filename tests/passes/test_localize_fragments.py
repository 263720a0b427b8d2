import numpy as np

import tilery
import tilery.language as T
from tilery.passes.localize_fragments import localize_fragments


def test_a_fragment_that_each_thread_fills_for_itself_is_its_own(target):
    @T.prim_func
    def reverse(A: T.Tensor((2, 64), T.int32), B: T.Tensor((2, 64), T.int32)):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            held = T.alloc_fragment((2,), T.int32)
            for r in T.serial(2):
                held[r] = A[r, tx]
            for r in T.serial(2):
                B[r, tx] = held[1 - r]

    a = np.arange(128, dtype=np.int32).reshape(2, 64)
    np.testing.assert_array_equal(tilery.compile(reverse, out_idx=[1], target=target)(a), a[::-1])


def test_a_fragment_that_threads_share_stays_one_tile():
    @T.prim_func
    def shared(A: T.Tensor((64,), T.int32)):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            by_one = T.alloc_fragment((1,), T.int32)
            by_index = T.alloc_fragment((64,), T.int32)
            if tx == 3:
                by_one[0] = A[tx]
            by_index[tx] = A[tx]
            A[tx] = by_one[0] + by_index[63 - tx]

    assert localize_fragments(shared) == shared
