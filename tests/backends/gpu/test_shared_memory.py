import pytest

import tilery
import tilery.language as T
from support.gpu_lowering import lowered
from tilery.backends.gpu.shared_memory import shared_bytes


def two_tiles(second_dtype="float32", trips=1, is_inside=False):
    """The tiles are used one after the other, `trips` times."""

    @T.macro
    def reverse(tile, A, B):
        T.copy(A, tile)
        for i in T.Parallel(1024):
            B[i] += tile[1023 - i]

    @T.prim_func
    def main(A: T.Tensor(1024, T.float32), B: T.Tensor(1024, T.float32)):
        with T.Kernel(1):
            first = T.alloc_shared(1024, T.float32)
            second = T.alloc_shared(1024, second_dtype)
            for _ in T.serial(trips):
                reverse(T.alloc_shared(1024, T.float32) if is_inside else first, A, B)
                reverse(T.alloc_shared(1024, second_dtype) if is_inside else second, A, B)

    return main


@pytest.mark.parametrize("casts_pointers", [True, False])
@pytest.mark.parametrize("trips, is_inside, size", [(1, False, 4096), (3, False, 8192), (3, True, 4096)])
def test_tiles_share_memory_unless_a_loop_may_carry_them(casts_pointers, trips, is_inside, size):
    func = lowered(two_tiles(trips=trips, is_inside=is_inside), casts_pointers=casts_pointers)
    assert shared_bytes(func) == size


@pytest.mark.parametrize("casts_pointers, size", [(True, 4096), (False, 8192)])
def test_tiles_of_two_dtypes_share_memory_only_through_pointers(casts_pointers, size):
    assert shared_bytes(lowered(two_tiles("int32"), casts_pointers=casts_pointers)) == size


def test_too_much_shared_memory_lists_the_tiles():
    with pytest.raises(tilery.CompileError, match=r"needs 6144 bytes.*is 5000") as caught:
        lowered(two_tiles("float16", trips=2), max_shared_bytes=5000)
    assert "first: 1024 float32, 4096 bytes" in str(caught.value)
    assert "second: 1024 float16, 2048 bytes" in str(caught.value)
    assert caught.value.span.file == __file__
