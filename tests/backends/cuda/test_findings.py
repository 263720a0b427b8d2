"""The simulator on our own kernels: nothing where they are right, and the user's lines where they are not."""

import re
import runpy

import numpy as np
import pytest

import tilery
import tilery.language as T
from examples import attention, matmul, softmax
from support.arrays import normal
from support.editing import doubling
from support.toolchains import require_module
from tilery.ptxsim import SimulationError

require_module("cuda")

NO_BARRIERS = {"tl.disable_thread_storage_sync": True}
X = np.arange(64, dtype=np.float32)
_ORDERING = re.compile(r"^ +(__syncthreads|tl_cp_async_wait_\d+)\(\);$", re.MULTILINE)


@T.prim_func
def reverse(X: T.Tensor(64), Y: T.Tensor(64)):
    with T.Kernel(1, threads=64):
        tx = T.get_thread_binding()
        spare = T.alloc_shared(256, "float32")
        tile = T.alloc_shared(128, "float32")
        spare[tx] = 1
        tile[2 * tx] = X[tx]
        Y[tx] = tile[126 - 2 * tx] + spare[tx]


def test_a_race_names_the_python_lines_the_threads_and_the_tile():
    with pytest.raises(SimulationError) as caught:
        tilery.compile(reverse, [1], target="cuda-sim", pass_configs=NO_BARRIERS)(X)
    error, ((earlier, part),) = caught.value, caught.value.related
    assert error.kind == "race"
    assert re.fullmatch(r"race: thread 0 of block 0 reads .*\(byte 504 of tile\)", error.message)
    assert error.source_text.startswith("Y[tx] = tile[126 - 2 * tx]")
    assert earlier.text == "tile[2 * tx] = X[tx]" and part.startswith("thread 63 of block 0 writes")


def test_a_race_between_blocks_names_the_tensor():
    @T.prim_func
    def scatter(Places: T.Tensor(2, "int32"), Out: T.Tensor(2, "int32")):
        with T.Kernel(2, threads=1) as b:
            Out[Places[b]] = b + 1

    with pytest.raises(SimulationError, match=r"test_findings\.py:\d+: race: .* writes byte 4 of Out"):
        tilery.compile(scatter, target="cuda-sim")(np.ones(2, np.int32), np.zeros(2, np.int32))


def test_costs_are_counted_by_python_line():
    kernel = tilery.compile(reverse, [1], target="cuda-sim")
    assert kernel.last_report is None
    assert (kernel(X) == X[::-1] + 1).all()
    report = kernel.last_report
    assert {span.file for span in report.by_line} == {__file__}
    store = next(counts for span, counts in report.by_line.items() if span.text == "tile[2 * tx] = X[tx]")
    assert (store.bank_conflicts, store.global_sectors) == (2, 8)
    assert (
        sum(counts.instructions.total() for counts in report.by_line.values()) == report.instructions.total()
    )


FILL = """
import tilery.language as T
@T.prim_func
def fill(A: T.Tensor(4), n: T.int32):
    with T.Kernel(1, threads=4):
        A[T.get_thread_binding() // n] = T.get_thread_binding()
"""


def test_a_file_may_have_any_name(tmp_path):
    file = tmp_path / 'größe "?" \\n.py'
    file.write_text(FILL)
    settings = tilery.abi.KernelSettings(debug_symbols=True)
    kernel = tilery.compile(runpy.run_path(str(file))["fill"], [0], target="cuda-sim", settings=settings)
    with pytest.raises(SimulationError) as caught:
        kernel(2)
    assert caught.value.span == (str(file), 6)


def test_the_cache_never_gives_stale_lines(tmp_path):
    for blank_lines in (0, 3):
        file = tmp_path / f"moved_{blank_lines}.py"
        file.write_text("\n" * blank_lines + FILL)
        kernel = tilery.compile(runpy.run_path(str(file))["fill"], [0], target="cuda-sim")
        assert kernel.from_cache == bool(blank_lines)
        kernel(1)
        assert (str(file), 6 + blank_lines) in kernel.last_report.by_line
        with pytest.raises(SimulationError) as caught:
            kernel(2)
        assert caught.value.span == (str(file), 6 + blank_lines)


def test_a_fault_in_an_edit_is_at_the_edited_line_and_not_in_a_helper():
    kernel = tilery.compile(doubling(dtype="float16"), [1], target="cuda-sim")
    helper = "__device__ __forceinline__ void tl_poke(float16_t* p) {\n    *p = 0;\n}\n"
    source = kernel.kernel_source.replace("/* Made for", f"{helper}/* Made for")
    source = source.replace("__syncthreads();", "tl_poke(Y + 64);", 1)
    with pytest.raises(SimulationError, match="byte 128 of Y") as caught:
        kernel.with_source(source)(X.astype(np.float16))
    assert (caught.value.kind, caught.value.source_text) == ("out_of_bounds", "tl_poke(Y + 64);")


def _matmul(rng):
    kernel = matmul.matmul(64, 64, 160, 64, 64, 32, dtype="float16")
    return kernel, (normal(rng, (64, 160), "float16"), normal(rng, (160, 64), "float16"))


def _attention(rng):
    kernel = attention.attention(1, 1, 96, 32, False, 64, 32, "float16")
    return kernel, normal(rng, (3, 1, 1, 96, 32), "float16")


def _softmax(rng):
    x = normal(rng, (1, 1024))
    return softmax.softmax.compile(x, block_M=1), (x,)


def _rotation(rng):
    @T.prim_func
    def rotate(X: T.Tensor(64), Y: T.Tensor(64), steps: T.int32):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            tile = T.alloc_shared(64, "float32")
            tile[tx] = X[tx]
            for _ in T.serial(steps):
                tile[tx] = tile[(tx + 1) % 64]
            Y[tx] = tile[63 - tx]

    return tilery.compile(rotate, [1]), (normal(rng, 64), 2)


@pytest.mark.parametrize("build", [_matmul, _attention, _softmax, _rotation])
def test_deleting_any_barrier_or_wait_is_found(rng, build):
    with tilery.Target("cuda-sim"):
        kernel, arguments = build(rng)
    kernel(*arguments)
    source = kernel.kernel_source
    assert _ORDERING.search(source)
    for found in _ORDERING.finditer(source):
        if found[0] == "    tl_cp_async_wait_0();":
            continue  # After a pipelined loop, where only empty groups are left.
        with pytest.raises(SimulationError) as caught:
            kernel.with_source(source[: found.start()] + source[found.end() :])(*arguments)
        assert caught.value.kind == "race"


def test_deleting_any_wait_or_fence_of_a_hopper_matmul_is_found(rng):
    with tilery.Target("cuda-sim -arch=sm_90a"):
        kernel, arguments = _matmul(rng)
    kernel(*arguments)
    source = kernel.kernel_source
    waits = list(re.finditer(r"^ +tl_(mbarrier_wait|gemm_wait_\d|wgmma_fence)\(.*$", source, re.MULTILINE))
    assert len(waits) >= 4
    for found in waits:
        with pytest.raises(SimulationError) as caught:
            kernel.with_source(source[: found.start()] + source[found.end() :])(*arguments)
        assert caught.value.kind in ("race", "deadlock", "uninitialized")


def test_without_automatic_barriers_the_compilers_own_exchanges_keep_theirs():
    @T.prim_func
    def main(X: T.Tensor((2, 512), T.float32), Y: T.Tensor((2, 512), T.float32)):
        with T.Kernel(1):
            tile = T.alloc_shared((2, 512), T.float32)
            x, sums = T.alloc_fragment((2, 512), T.float32), T.alloc_fragment(2, T.float32)
            T.copy(X, tile)
            T.sync_threads()
            T.copy(tile, x)
            T.reduce_sum(x, sums)
            for i, j in T.Parallel(2, 512):
                Y[i, j] = x[i, 511 - j] + sums[i]

    x = np.arange(1024, dtype=np.float32).reshape(2, 512)
    kernel = tilery.compile(main, out_idx=[1], target="cuda-sim", pass_configs=NO_BARRIERS)
    assert (kernel(x) == x[:, ::-1] + x.sum(1, keepdims=True)).all()
