"""Halves leave an accumulator for global memory in whole vectors."""

import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small

SECTOR_BYTES = 32


def epilogue(finish, m, n, dtype="float16", tile=(64, 64), threads=128):
    @T.prim_func
    def product(
        A: T.Tensor((tile[0], 16), "float16"),
        B: T.Tensor((16, tile[1]), "float16"),
        C: T.Tensor((m, n), dtype),
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared(A.shape, "float16"), T.alloc_shared(B.shape, "float16")
            c = T.alloc_fragment(tile, "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(*tile):
                finish(C, c, i, j)

    return product


@T.macro
def stored(C, c, i, j):
    C[i, j] = c[i, j]


@T.macro
def triangle(C, c, i, j):
    if j <= i:
        doubled = 2 * c[i, j]
        C[i, j] = doubled


@T.macro
def added(C, c, i, j):
    C[i, j] += c[i, j]


@T.macro
def shifted(C, c, i, j):
    C[i, j + 2] = c[i, j]


def run(rng, func, shape, arch="sm_80"):
    kernel = tilery.compile(func, target=f"cuda-sim -arch={arch}")
    a, b = (small(rng, tuple(map(int, param.shape)), "float16") for param in kernel.params[:2])
    c = small(rng, shape, str(kernel.params[2].dtype))
    expected = c.copy()
    kernel(a, b, c)
    tilery.compile(func, target="interpreter")(a, b, expected)
    assert_same(c, expected)
    return kernel


@pytest.mark.parametrize("arch, dtype", [("sm_80", "bfloat16"), ("sm_90a", "float16")])
def test_each_sector_is_written_once(rng, arch, dtype):
    kernel = run(rng, epilogue(stored, 64, 64, dtype), (64, 64), arch)
    assert kernel.last_report.global_sectors == (2 * 64 * 16 + 64 * 64) * 2 // SECTOR_BYTES


@pytest.mark.parametrize("shape", [(50, 40), (64, 37), (70, 72)], ids=str)
def test_sizes_known_at_run_time_may_be_ragged(rng, shape):
    run(rng, epilogue(stored, *T.dynamic("m, n")), shape)


@pytest.mark.parametrize("finish", [triangle, added, shifted], ids=["triangle", "added", "shifted"])
def test_other_epilogues_stay_right(rng, finish):
    run(rng, epilogue(finish, 64, 72), (64, 72))


@pytest.mark.parametrize("tile, threads", [((64, 96), 128), ((32, 48), 64), ((16, 32), 128)], ids=str)
def test_any_tile_stays_right(rng, tile, threads):
    run(rng, epilogue(stored, *tile, tile=tile, threads=threads), tile)
