"""Blocks and steps of a product are merged, wherever that cannot be told from the result."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery.abi import CompileOptions
from tilery.backends.cpu.gemm import merging
from tilery.compiler.driver import lower
from tilery.ops.kernels.products import linear
from tilery.schedules import cpu_gemm_sizes
from tilery.targets import CpuModel


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """With many cores, so small a product would keep its blocks, and with a large cache have one step."""
    monkeypatch.setattr(CpuModel, "cache_bytes", 64 << 10)
    for module in (cpu_gemm_sizes, merging):
        monkeypatch.setattr(module, "usable_cores", lambda: 2)


def product(m, n, k, variant="plain", tile=(16, 8, 8), dtype="float32", sums="float32"):
    height, width, depth = tile
    is_transposed = variant == "transposed B"

    @T.prim_func
    def main(
        A: T.Tensor((2, m, k), dtype),
        B: T.Tensor((n, k) if is_transposed else (k, n), dtype),
        C: T.Tensor((2, m, n), sums),
    ):
        rows, columns = T.ceildiv(m, height), T.ceildiv(n, width)
        with T.Kernel(rows - (variant == "short grid"), 2, columns, threads=32) as (by, bz, bx):
            a = T.alloc_shared((height, depth), dtype)
            b = T.alloc_shared((width, depth) if is_transposed else (depth, width), dtype)
            acc = T.alloc_fragment((height, width), sums)
            top, left = by * height, bx * width
            if variant == "starts from one":
                T.fill(acc, 1)
            elif variant != "clears at first":
                T.clear(acc)
            steps = {"stops early": 9, "triangular": by + 1}.get(variant, T.ceildiv(k, depth))
            for step in T.Pipelined(steps, num_stages=2):
                start = step * depth * (2 if variant == "every other step" else 1)
                T.copy(A[bz, top - 3 * (variant == "shifted"), start], a)
                if variant == "computed B":
                    for i, j in T.Parallel(depth, width):
                        b[i, j] = B[start + i, left + j] + 1
                elif variant == "B follows the rows":
                    T.copy(B[start, left + by], b)
                else:
                    T.copy(B[left, start] if is_transposed else B[start, left], b)
                clears = {"clears at first": step == 0, "clears again": step % 3 == 0}.get(variant, False)
                T.gemm(a, b, acc, transpose_B=is_transposed, clear_accum=clears)
            if variant == "sums of rows":
                totals = T.alloc_fragment((height,), sums)
                T.reduce_sum(acc, totals, dim=1)
                for i, j in T.Parallel(height, width):
                    acc[i, j] -= totals[i]
            if variant == "reads A again":
                acc[0, 0] = a[0, 0]
            if variant == "adds":
                T.atomic_add(C[0, top, left], acc)
            else:
                T.copy(acc, C[bz, (rows - 1 - by) * height if variant == "upside down" else top, left])

    return main


def run_everywhere(program, rng, m, n, k, dtype="float32", sums="float32", is_transposed=False):
    """Whether it was merged. Small integers add exactly in any order."""
    a, b = (
        rng.integers(-3, 4, shape).astype(dtype) for shape in ((2, m, k), (n, k) if is_transposed else (k, n))
    )
    results = []
    for target in ("interpreter", "cpu"):
        kernel = tilery.compile(program, target=target)
        kernel(a, b, c := np.zeros((2, m, n), sums))
        results.append(c)
    assert results[0].any() or not m * n * k
    np.testing.assert_array_equal(*results)
    return "strip" in kernel.kernel_source


MERGED = (
    *("plain", "transposed B", "clears at first", "stops early", "every other step", "computed B"),
    *("shifted", "short grid", "sums of rows", "adds", "upside down", "B follows the rows"),
)


@pytest.mark.parametrize(
    "variant", [*MERGED, "starts from one", "clears again", "triangular", "reads A again"]
)
def test_a_merged_product_means_what_was_written(rng, variant):
    shape = 43, 19, 77
    is_merged = run_everywhere(product(*shape, variant), rng, *shape, is_transposed=variant == "transposed B")
    assert is_merged == (variant in MERGED)


@pytest.mark.parametrize("shape", [(600, 70, 9), (5, 300, 70), (7, 3, 0), (0, 3, 4)])
def test_run_time_sizes(rng, shape):
    assert run_everywhere(product(*T.dynamic("m, n, k"), tile=(64, 32, 32)), rng, *shape)


@pytest.mark.parametrize(
    ("dtype", "sums"), [("float16", "float32"), ("int8", "int32"), ("float64",) * 2, ("float16",) * 2]
)
def test_only_sums_that_are_rounded_after_each_step_keep_their_steps(rng, dtype, sums):
    program = product(40, 20, 24, dtype=dtype, sums=sums)
    assert run_everywhere(program, rng, 40, 20, 24, dtype, sums) == (sums != "float16")


def test_a_product_that_overwrites_an_operand_is_left_alone(rng):
    @T.prim_func
    def main(A: T.Tensor((32, 8)), B: T.Tensor((8, 8))):
        with T.Kernel(2) as by:
            a, b = T.alloc_shared((16, 8), T.float32), T.alloc_shared((8, 8), T.float32)
            acc = T.alloc_fragment((16, 8), T.float32)
            T.copy(A[by * 16, 0], a)
            T.clear(A[by * 16 : by * 16 + 16, :])
            T.copy(B, b)
            T.gemm(a, b, acc, clear_accum=True)
            T.copy(acc, A[by * 16, 0])

    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((32, 8), (8, 8)))
    expected = a @ b
    tilery.compile(main, target="cpu")(a, b)
    np.testing.assert_array_equal(a, expected)


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_the_strips_of_a_default_schedule_are_merged(isa):
    program = linear(None, T.float16, T.float32, T.float32, 1000, 700, False, "gelu")
    _, definitions = lower(program, CompileOptions(target=tilery.Target(f"cpu -isa={isa}")))
    assert "strip" in definitions[-1].body.script()
