"""What a schedule makes of a GPU's limits, and of its memory and matrix units."""

import warnings

import pytest

import tilery
import tilery.language as T
from support import nests
from tilery.abi import CompileOptions
from tilery.backends.gpu.shared_memory import shared_bytes
from tilery.compiler.driver import lower
from tilery.ir import Allocate, Launch, Scope
from tilery.ir.storage import static_bytes
from tilery.ir.traversal import walk
from tilery.schedules import explain
from tilery.targets import limits

SECTOR_BYTES = 32
GEMV = nests.gemv(128, 256)[0]


def shared_tiles(schedule):
    buffers = [node.buffer for node in walk(schedule.program) if isinstance(node, Allocate)]
    return [static_bytes(buffer) for buffer in buffers if buffer.scope is Scope.SHARED]


@pytest.fixture
def no_device(monkeypatch):
    monkeypatch.setattr(limits, "attached", lambda kind: None)
    monkeypatch.setattr(limits, "_warned", set())


@pytest.mark.parametrize(
    "spec, assumed",
    [
        ("cuda", 49152),
        ("rocm", 65536),
        ("metal", 32768),
        ("opencl", 16384),
        ("vulkan", 16384),
        ({"kind": "x", "gpu": True}, 16384),
    ],
    ids=str,
)
def test_a_bare_target_warns_once_and_uses_its_default(no_device, spec, assumed):
    with pytest.warns(tilery.TileryWarning, match=f"max_shared_memory_per_block, so {assumed}") as caught:
        assert explain(GEMV, spec).rule == "gemv"
        fits, is_too_long = (
            explain(nests.gemv(8, size // 4)[0], spec) for size in (assumed * 3 // 4, assumed + 4)
        )
    assert len(caught) == 1
    assert fits.values["stages_vector"] and not is_too_long.values["stages_vector"]


@pytest.mark.parametrize("kind", ["rocm", "metal", "opencl", "vulkan"])
def test_compiling_for_a_bare_target_warns_once_at_the_users_line(no_device, kind):
    with pytest.warns(tilery.TileryWarning, match="max_shared_memory_per_block") as caught:
        tilery.compile(nests.scale_rows(2, 2)[0], target=kind)
    assert [each.filename for each in caught] == [__file__]


def test_the_limit_comes_from_the_spec_then_the_device_then_the_architecture(no_device, monkeypatch):
    def stages(spec):
        return explain(nests.gemv(8, 20_000)[0], spec).values["stages_vector"]

    class Device:
        class limits:
            max_shared_memory_per_block, max_threads_per_block, warp_size = 1 << 17, 64, 32

    with warnings.catch_warnings(action="error"):
        assert stages("cuda -arch=sm_80") and not stages("cuda -arch=sm_75")
        monkeypatch.setattr(limits, "attached", lambda kind: Device)
        assert stages("cuda -arch=sm_75") and not stages("cuda -max_shared_memory_per_block=49152")
        assert explain(GEMV, "cuda").values["threads"] == 64


NESTS = {
    "matmul": lambda: nests.matmul(70, 130, 40, "float16"),
    "gemv": lambda: nests.gemv(24, 256),
    "transposed gemv": lambda: nests.gemv(128, 64, transposed=True),
    "low batch": lambda: nests.matmul(3, 32, 128, transpose_b=True),
    "softmax": lambda: nests.softmax(3, 300),
    "short rows": lambda: nests.layer_norm(200, 4),
    "column maxima": lambda: nests.column_maxima(40, 70),
    "transpose": lambda: nests.transpose(64, 64),
}


@pytest.mark.parametrize("kind, limit", [("cuda -arch=sm_80", 2048), ("cuda -arch=sm_80 -warp_size=1", 256)])
@pytest.mark.parametrize("name", NESTS)
def test_a_schedule_stays_inside_small_limits_once_it_is_lowered(name, kind, limit):
    target = tilery.Target(f"{kind} -max_shared_memory_per_block={limit} -max_threads_per_block=96")
    for definition in lower(NESTS[name]()[0], CompileOptions(target))[1]:
        assert shared_bytes(definition.body) <= limit
        assert definition.block_dim[0] <= 96


def test_folds_of_two_dtypes_fit_where_they_cannot_share_bytes():
    @T.prim_func
    def largest(X: T.Tensor((3, 512)), y: T.Tensor((3,))):
        for i, j in T.grid(3, 512):
            y[i] = T.max(y[i], X[i, j])  # An int32 fold tells whether a row is all NaN.

    assert tilery.compile(largest, target="webgpu -max_shared_memory_per_block=1024").kernel_source


@pytest.mark.parametrize("batch", [1, 4, T.dynamic("m")], ids=str)
def test_the_vector_is_staged_only_if_it_fits(batch):
    func = nests.matmul(batch, 128, 4096, transpose_b=True)[0]
    roomy, tight = (explain(func, f"cuda -max_shared_memory_per_block={size}") for size in (98304, 8192))
    assert roomy.values["stages_vector"] and max(shared_tiles(roomy)) >= 4096 * 4
    first = next(node for node in walk(tight.program) if isinstance(node, Launch))
    assert not tight.values["stages_vector"]
    assert not any(isinstance(node, Allocate) and node.buffer.scope is Scope.SHARED for node in walk(first))


def simulated(make, rng, options=""):
    func, reference = make
    kernel = tilery.compile(func, [-1], target=f"cuda-sim {options}")
    nests.check(kernel, func, reference, rng)
    return kernel


@pytest.mark.parametrize("target", ["cuda-sim"], indirect=True)
@pytest.mark.parametrize(
    "make, options",
    [
        (lambda: nests.gemv(128, 256), ""),
        (lambda: nests.gemv(64, 512, "float16"), ""),
        (lambda: nests.gemv(32, 1024), "-max_shared_memory_per_block=2048"),
        (lambda: nests.gemv(128, 256, transposed=True), ""),
        (lambda: nests.gemv(128, 256, "float16", transposed=True), ""),
        (lambda: nests.gemv(128, 1024, transposed=True), "-max_shared_memory_per_block=4096"),
        (lambda: nests.int4_gemv(128, 512, 128), ""),
        (lambda: nests.transpose(64, 96), ""),
        (lambda: nests.transpose(64, 96, "float16"), ""),
    ],
)
def test_memory_is_read_about_once(target, make, options, rng):
    kernel = simulated(make(), rng, options)
    least = sum(static_bytes(param) for param in kernel.prim_func.params) / SECTOR_BYTES
    assert kernel.last_report.global_sectors <= 1.1 * least


@pytest.mark.parametrize("target", ["cuda-sim"], indirect=True)
@pytest.mark.parametrize("dtype, transpose_b", [("float16", False), ("int8", True)])
def test_a_matmul_of_narrow_operands_uses_tensor_cores(target, dtype, transpose_b, rng):
    kernel = simulated(nests.matmul(64, 64, 64, dtype, transpose_b=transpose_b), rng)
    assert any(name.startswith("mma") for name in kernel.last_report.instructions)


@pytest.mark.parametrize("dtype, columns", [("float32", 512), ("float16", 1024), ("float64", 512)])
def test_each_thread_has_a_whole_load_of_a_long_row(dtype, columns):
    @T.prim_func
    def row_sums(X: T.Tensor((64, 8192), dtype), y: T.Tensor((64,))):
        for i in range(64):
            y[i] = 0
            for j in range(8192):
                y[i] += T.float32(X[i, j])

    assert explain(row_sums, "cuda -arch=sm_80").values["block_columns"] == columns
