"""A tile that is read before it is written does not see what an earlier launch left in scratch."""

import numpy as np

import tilery
import tilery.language as T


def test_an_uncleared_maximum_starts_at_zero():
    @tilery.jit(target="cpu")
    def largest(A: T.Tensor((4, 8), T.float32), P: T.Tensor(1, T.int32)):
        Out = T.empty((4,), T.float32)
        with T.Kernel(1):
            litter = T.alloc_shared(1024, T.float32)
            T.fill(litter, 1e30)
            Out[0] = litter[P[0]]
        with T.Kernel(1):
            tile, top = T.alloc_fragment((4, 8), T.float32), T.alloc_fragment(4, T.float32)
            T.copy(A, tile)
            T.reduce_max(tile, top, dim=1, clear=False)
            T.copy(top, Out)
        return Out

    a = np.arange(32, dtype=np.float32).reshape(4, 8)
    assert largest(a, np.zeros(1, np.int32)).tolist() == [7, 15, 23, 31]
