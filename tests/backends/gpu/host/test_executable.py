"""What every GPU gets from the shared host side: limits, variants, edits, the cache and exports."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import programs
from support.arrays import assert_same
from tilery.backends.gpu.host.backend import GpuBackend
from tilery.backends.gpu.host.driver import HostDriver
from tilery.backends.registry import gpu_driver
from tilery.drivers.devices import DeviceLimits

simulated = pytest.mark.parametrize("target", ["cuda-sim"], indirect=True)
c_like = pytest.mark.parametrize("target", ["opencl", "hip", "metal"], indirect=True)
X = np.arange(8, dtype=np.float32)


@T.prim_func
def staged(A: T.Tensor((3, 128), T.float32), B: T.Tensor((3, 128), T.float32)):
    with T.Kernel(1, 3, threads=32) as (_, row):
        tile = T.alloc_shared(128, T.float32)
        T.copy(A[row, :], tile)
        T.copy(tile, B[row, :])


@simulated
@pytest.mark.parametrize(
    "limit, value, error",
    [
        ("max_threads_per_block", 16, tilery.TargetError),
        ("max_block_dim", (16, 1, 1), tilery.TargetError),
        ("max_grid_dim", (9, 2, 9), tilery.TargetError),
        ("max_shared_memory_per_block", 511, tilery.TargetError),
        ("max_bindings", 1, tilery.TargetError),
        ("max_buffer_bytes", 1000, tilery.ArgumentError),
    ],
)
def test_a_limit_of_the_device_is_named_before_a_launch(target, monkeypatch, limit, value, error):
    monkeypatch.setattr(type(gpu_driver(target)), "limits", replace(DeviceLimits(), **{limit: value}))
    b = np.zeros((3, 128), np.float32)
    with pytest.raises(error, match=f"{limit}.* of the simulator is"):
        tilery.compile(staged)(tilery.to_device(b + 1), b)
    assert not b.any()


@simulated
def test_an_unaligned_array_takes_a_variant_which_an_edit_or_an_export_lacks(target, tmp_path):
    kernel = tilery.compile(staged, out_idx=[1])
    a = np.arange(385, dtype=np.float32)[1:].reshape(3, 128)
    assert_same(kernel(a), a)
    for fixed in (kernel.with_source(kernel.kernel_source + "\n"), tilery.load(kernel.export(tmp_path))):
        assert_same(fixed(a.copy()), a)
        with pytest.raises(tilery.ArgumentError, match="A is not aligned to 16 bytes"):
            fixed(a)


@pytest.mark.parametrize("target", ["cuda-sim", "opencl", "hip"], indirect=True)
def test_a_stored_kernel_runs_with_no_compiler(target, tmp_path, monkeypatch):
    program = programs.axpy()
    kernel = tilery.compile(program)
    kernel.export(tmp_path)
    for step in ("pipeline", "build"):
        monkeypatch.setattr(GpuBackend, step, pytest.fail)
    for stored in (tilery.compile(program), tilery.load(tmp_path), pickle.loads(pickle.dumps(kernel))):
        assert stored.from_cache and stored.target == kernel.target
        stored(2.0, X, -1, y := X.copy())
        assert_same(y, 3 * X - 1)
    with pytest.raises(tilery.TargetError, match="no shared library"):
        kernel.export_library(tmp_path / "kernel.so")


@simulated
def test_a_binary_of_a_later_format_is_refused(target):
    artifact = tilery.compile(programs.scale()).artifact
    with pytest.raises(tilery.FormatError, match="upgrade"):
        tilery.Kernel(replace(artifact, binary=artifact.binary.replace(b"tilery-gpu 1", b"tilery-gpu 2")))


@c_like
def test_an_edit_runs_and_a_mistake_in_one_names_its_line(target):
    kernel = tilery.compile(programs.scale(), out_idx=[1])
    source = kernel.kernel_source
    assert_same(kernel.with_source(source.replace("2.0f", "5.0f"))(X), 5 * X)
    with pytest.raises(tilery.CompileError, match="no_such_name") as caught:
        kernel.with_source(source.replace("2.0f", "no_such_name"))
    assert "no_such_name" in caught.value.source_text
    with pytest.raises(tilery.CompileError, match="no kernel called scale"):
        kernel.with_source(source.replace(" scale(", " other("))


@c_like
def test_names_that_the_language_keeps_are_free_for_the_user(target):
    @T.prim_func
    def dot(half: T.Tensor(8, T.float32), local: T.Tensor(8, T.float32), thread: T.int8, float4: T.float16):
        with T.Kernel(1, threads=8) as kernel:
            for M_PI in T.Parallel(8):
                uint = half[M_PI] + float4
                scalars = T.exp(uint * 0) + thread
                local[M_PI + kernel] = uint * scalars

    assert_same(tilery.compile(dot, out_idx=[1])(X, -3, 0.5), -2 * X - 1)


@pytest.mark.parametrize("target", ["opencl"], indirect=True)
def test_a_fault_names_the_line_at_which_the_program_now_stands(target, tmp_path):
    text = """import tilery.language as T
@T.prim_func
def checked(A: T.Tensor(1, T.int32)):
    with T.Kernel(1, threads=1):
        T.device_assert(A[0] > 0, "not positive")
"""
    for blank in (0, 3):
        (path := tmp_path / f"moved_{blank}.py").write_text("\n" * blank + text)
        exec(compile(path.read_text(), path, "exec"), scope := {})
        with pytest.raises(tilery.KernelError, match="not positive") as caught:
            tilery.compile(scope["checked"])(np.zeros(1, np.int32))
        assert caught.value.span == (str(path), 5 + blank)


@pytest.mark.parametrize("target", ["opencl"], indirect=True)
def test_the_tuner_rejects_a_candidate_that_writes_nothing_and_leaves_device_data_alone(target):
    @tilery.autotune(
        configs=[{"count": 8}, {"count": 0}], ref_prog=lambda x: np.asarray(x) * 2, warmup=1, rep=1
    )
    @tilery.jit
    def double(A: T.Tensor(8, T.float32), count=8):
        B = T.empty(8, T.float32)
        with T.Kernel(count, threads=1) as i:
            B[i] = A[i] * 2
        return B

    a = tilery.to_device(X)
    assert_same(double(a).numpy(), 2 * X)
    assert_same(a.numpy(), X)


@pytest.mark.parametrize("target", ["opencl"], indirect=True)
def test_a_kernel_for_no_chosen_target_follows_its_arrays(target):
    on_device = tilery.to_device(X)
    with ThreadPoolExecutor() as pool:  # whose threads no target encloses
        kernel = pool.submit(tilery.compile, programs.scale(), out_idx=[1]).result()
    assert kernel(on_device).device == "opencl:0"
    assert_same(kernel(on_device).numpy(), 2 * X)
    assert_same(kernel(X), 2 * X)


@simulated
def test_outputs_follow_the_first_array_that_is_given(target):
    @T.prim_func
    def unbiased(Bias: T.Tensor(8, T.float32), A: T.Tensor(8, T.float32), B: T.Tensor(8, T.float32)):
        with T.Kernel(1, threads=8):
            T.copy(A, B)

    result = tilery.compile(unbiased, out_idx=[2])(None, tilery.to_device(X))
    assert result.device == "cuda-sim:0"
    assert_same(result.numpy(), X)


@simulated
def test_an_array_on_another_kind_of_device_is_refused(target):
    kernel = tilery.compile(programs.scale(), out_idx=[1])
    with pytest.raises(tilery.ArgumentError, match="X must be in the CPU's memory"):
        tilery.compile(programs.scale(), out_idx=[1], target="interpreter")(tilery.to_device(X))
    elsewhere = tilery.to_device(X)
    elsewhere._view.place = type(elsewhere._view.place)("opencl", HostDriver())
    with pytest.raises(
        tilery.ArgumentError, match="X must be on the host or a cuda-sim device, but is on opencl:0"
    ):
        kernel(elsewhere)
    with pytest.raises(tilery.ArgumentError, match="of type list"):
        tilery.to_device([1.0])


@pytest.mark.filterwarnings("ignore::tilery.TileryWarning")
@pytest.mark.parametrize(
    "kind, word", [("opencl", "__kernel"), ("hip", "__global__"), ("metal", "kernel void")]
)
def test_source_needs_no_device_and_no_toolchain(kind, word, monkeypatch):
    from tilery.drivers import hip, metal, opencl, rocm

    monkeypatch.setattr(opencl, "_found", lambda: "none is installed")
    monkeypatch.setattr(hip, "_opened", lambda: "none is installed")
    monkeypatch.setattr(metal, "devices", lambda kind=None: [])
    monkeypatch.setattr(rocm, "find_library", lambda name: None)
    kernel = tilery.compile(programs.scale(), out_idx=[1], target=kind)
    assert word in kernel.kernel_source
    with pytest.raises(tilery.TargetError, match=r"there is no \w+ device") as caught:
        kernel(X)
    assert caught.value.hint
