"""Every GPU target spreads a shared tile's columns over the banks."""

import pytest

import tilery
import tilery.language as T


def through_a_tile(turns):
    @T.prim_func
    def move(A: T.Tensor((32, 32)), B: T.Tensor((32, 32))):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 32), "float32")
            T.copy(A, tile)
            for i, j in T.Parallel(32, 32):
                B[i, j] = tile[j, i] if turns else tile[i, j]

    return move


@pytest.mark.parametrize("kind", ["opencl", "hip", "metal", "webgpu"])
def test_only_a_tile_that_is_read_down_its_columns_is_swizzled(kind):
    target = f"{kind} -max_shared_memory_per_block=4096 -max_threads_per_block=128 -warp_size=32"
    turned, straight = (tilery.compile(through_a_tile(turns), target=target) for turns in (True, False))
    assert "^" in turned.kernel_source and "^" not in straight.kernel_source
