import tracemalloc

import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery.backends.interpreter import cells


@pytest.mark.parametrize("alloc", [T.alloc_shared, T.alloc_fragment, T.alloc_local])
@pytest.mark.parametrize("index", [3, -1])
def test_an_index_outside_a_tile_is_reported_axis_by_axis(fault, alloc, index):
    @T.prim_func
    def lookup(B: T.Tensor(1), column: T.int32):
        with T.Kernel(1):
            tile = alloc((4, 3), "float32")
            T.clear(tile)
            B[0] = tile[1, column]

    error = fault("out_of_bounds", lookup, index, out_idx=[0])
    assert error.message == f"tile[1, {index}] is out of range: tile has shape (4, 3)"
    assert error.source_text == "B[0] = tile[1, column]"


def test_a_region_outside_a_tile_is_reported(fault):
    @T.prim_func
    def spill(start: T.int32):
        with T.Kernel(1):
            tile = T.alloc_shared(8, "float32")
            T.fill(tile[start : start + 4], 1)

    assert "tile[8] is out of range" in fault("out_of_bounds", spill, 6).message


@pytest.mark.parametrize("key", [np.s_[::-1, ::2], np.s_[1::2, ::-3], np.s_[2:3, 1:]])
def test_strided_arrays_are_read_and_written_in_place(run, fault, key):
    m, n, row, column = T.dynamic("m, n, row, column")

    def program(racy):
        @T.prim_func
        def negate(A: T.StridedTensor((m, n), (row, column), "int16")):
            with T.Kernel(n) as j:
                for i in T.Parallel(m):
                    A[i, j] = -A[i, j + racy]

        return negate

    whole = np.arange(48, dtype=np.int16).reshape(6, 8)
    expected = whole.copy()
    expected[key] *= -1
    run(program(0), whole[key])
    np.testing.assert_array_equal(whole, expected)
    assert "on A[0, 1]" in fault("race", program(1), whole[key]).message


def test_a_huge_array_costs_only_what_is_touched(run, fault):
    def program(row):
        @T.prim_func
        def touch(A: T.Tensor((3, 2**30), "int8")):
            with T.Kernel(2) as b:
                for i in T.Parallel(4):
                    A[row(b), 2**30 - 4 + i] += 1

        return touch

    array = np.zeros((3, 2**30), np.int8)
    tracemalloc.start()
    try:
        run(program(lambda b: b + 1), array)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert array[:, -5:].tolist() == [[0] * 5, [0, 1, 1, 1, 1], [0, 1, 1, 1, 1]]
    assert peak_bytes < 2**26
    fault("race", program(lambda b: 2), array)


def test_paged_shadows_act_like_dense_ones(rng):
    dense, paged = cells.shadow(10_000, np.int32), cells.Paged(10_000, np.int32)
    for step in range(1, 20):
        box = cells.Strided(int(rng.integers(100, 5000)), (3, 5), (2000, -7))
        chosen = box if step % 2 else rng.integers(0, 10_000, 3)
        dense.set(chosen, step)
        paged.set(chosen, step)
    everything = np.arange(20_000)
    np.testing.assert_array_equal(paged.refined(2).get(everything), dense.refined(2).get(everything))


def test_a_tile_too_large_for_memory_is_reported_at_its_line(monkeypatch):
    monkeypatch.setattr("tilery.passes.limits.MAX_TILE_BYTES", 2**62)

    @tilery.jit(target="interpreter")
    def huge(A: T.Tensor(1, T.int32)):
        with T.Kernel(1):
            tile = T.alloc_shared((2**30, 2**30), T.int32)
            tile[0, 0] = A[0]

    with pytest.raises(tilery.KernelError, match=r"(?s)not enough memory for tile.*alloc_shared"):
        huge(np.zeros(1, np.int32))
