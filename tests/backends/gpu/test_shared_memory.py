import numpy as np
import pytest

import tilery
import tilery.language as T
from support.gpu_lowering import lowered
from support.toolchains import require_module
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
        lowered(two_tiles("float16", trips=2), max_shared_bytes=5000, casts_pointers=False)
    assert "first: 1024 float32, 4096 bytes" in str(caught.value)
    assert "second: 1024 float16, 2048 bytes" in str(caught.value)
    assert caught.value.span.file == __file__


@pytest.mark.parametrize("is_carried", [False, True])
def test_where_memory_is_short_tiles_that_a_loop_does_not_carry_share_it(is_carried):
    require_module("cuda")

    @T.prim_func
    def main(A: T.Tensor((3, 1024), T.float32), B: T.Tensor(1024, T.float32)):
        with T.Kernel(1):
            first, second, third = (T.alloc_shared(1024, T.float32) for _ in range(3))
            T.clear(B)
            for k in T.serial(3):
                if not is_carried or k == 0:
                    T.copy(A[k, :], first)
                for i in T.Parallel(1024):
                    second[i] = first[1023 - i] * 2
                for i in T.Parallel(1024):
                    third[i] = second[(i + 200) % 1024]
                for i in T.Parallel(1024):
                    B[i] += third[1023 - i]

    target = {"kind": "cuda-sim", "max_shared_memory_per_block": 8192}
    if is_carried:
        with pytest.raises(tilery.CompileError, match="needs 12288 bytes"):
            tilery.compile(main, out_idx=[1], target=target)
    else:
        a = np.arange(3072, dtype=np.float32).reshape(3, 1024)
        assert (tilery.compile(main, out_idx=[1], target=target)(a) == np.roll(2 * a.sum(0), 200)).all()


def test_a_tile_that_nothing_writes_is_ordered_before_the_one_that_takes_its_place():
    require_module("cuda")

    @T.prim_func
    def main():
        with T.Kernel(1):
            a = T.alloc_shared((32, 32), T.float16)
            acc, peak = T.alloc_fragment((32, 32), T.float32), T.alloc_fragment(32, T.float32)
            T.gemm(a, a, acc)
            T.reduce_max(acc, peak)

    kernel = tilery.compile(main, target="cuda-sim")
    kernel()
    assert kernel.resources.shared_bytes == 2048


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_an_accumulator_is_in_shared_memory_only_while_threads_pick_from_it(arch):
    require_module("cuda")

    @T.prim_func
    def main(A: T.Tensor((64, 128), T.float16), C: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            tx = T.get_thread_binding()
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, 64 * k], a)
                T.gemm(a, a, acc, transpose_B=True)
            if tx < 64:
                acc[tx, 63 - tx] = 0
            T.copy(acc, C)

    target = {"kind": "cuda-sim", "arch": arch, "max_shared_memory_per_block": 20000}
    kernel, a = tilery.compile(main, out_idx=[1], target=target), np.arange(8192).reshape(64, 128) % 5
    assert (kernel(a.astype(np.float16)) == a @ a.T * (1 - np.eye(64)[::-1])).all()
    assert len(kernel.remarks) == 1 and "acc passes through shared memory" in kernel.remarks[0]
