"""The CUDA launcher, against a fake driver that checks each call and simulates each kernel."""

import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import fake_cuda
from support.arrays import assert_same
from tilery.abi import KernelSettings
from tilery.arrays import dlpack, places
from tilery.backends.gpu.host.driver import TensorMapArgument
from tilery.backends.registry import gpu_driver

n = T.dynamic("n")
WAITS = {"cuStreamSynchronize", "cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync", "cuEventSynchronize"}


@T.prim_func
def axpy(X: T.Tensor((n,), T.float32), a: T.float32, shift: T.int8, Y: T.Tensor((n,), T.float32)):
    with T.Kernel(T.ceildiv(n, 32), threads=32) as b:
        for i in T.Parallel(32):
            Y[b * 32 + i] = X[b * 32 + i] * a + shift


@T.prim_func
def copy(X: T.Tensor((128,), T.float32), Y: T.Tensor((128,), T.float32)):
    with T.Kernel(1, threads=32):
        T.copy(X, Y)


def floats(size):
    return np.arange(size, dtype=np.float32)


@pytest.fixture
def gpu():
    with fake_cuda.attached() as fake:
        yield fake
        assert not fake.contexts


@pytest.fixture
def tensor(torch, gpu, monkeypatch):
    yield fake_cuda.pretend_pytorch_has_cuda(torch, gpu, monkeypatch)
    places._torch_place.cache_clear()


def test_with_no_gpu_a_call_points_to_the_simulator():
    with fake_cuda.attached() as gpu:
        gpu.failures["cuInit"] = fake_cuda.NO_DEVICE
        assert tilery.Target("auto").kind == "cpu"
        with pytest.raises(tilery.TargetError, match=r"(?s)CUDA_ERROR_NO_DEVICE.*cuda-sim"):
            tilery.compile(copy, out_idx=[1], target="cuda -arch=sm_80")(floats(128))


def test_the_device_gives_the_limits_that_the_spec_does_not(gpu):
    assert tilery.Target("auto") == "cuda"
    assert tilery.Target("cuda").arch == "sm_80"
    assert tilery.Target("cuda -arch=sm_90a").max_shared_memory_per_block == 101376
    assert tilery.Target("cuda -max_shared_memory_per_block=64").max_shared_memory_per_block == 64


def test_host_arrays_are_copied_there_and_back_and_nothing_leaks(gpu):
    kernel = tilery.compile(axpy, target="cuda")
    y = np.zeros(40, np.float32)
    kernel(floats(40), 0.5, -3, y)
    assert_same(y, floats(40) / 2 - 3)
    gc.collect()
    assert gpu.loaded == ["cubin"] and not gpu.own


def test_a_kernel_with_a_grid_barrier_is_launched_cooperatively(gpu):
    @T.prim_func
    def swap(X: T.Tensor(2)):
        with T.Kernel(2, threads=32) as b:
            other = X[1 - b]
            T.sync_grid()
            X[b] = other

    kernel, x = tilery.compile(swap, target="cuda"), floats(2)
    kernel(x)
    assert x.tolist() == [1, 0]
    gpu.failures["cuLaunchCooperativeKernel"] = 720
    with pytest.raises(tilery.TileryError, match="all 2 blocks to fit at once"):
        kernel(x)


def test_tensors_run_on_their_device_and_current_stream_and_nothing_waits(gpu, tensor, torch):
    kernel = tilery.compile(axpy, out_idx=[3], target="cuda")
    for ordinal, stream, a in [(1, 0x50, 2.0), (1, 0x60, 2.0), (0, 0, 2.0), (0, 0, -0.5)]:
        tensor.streams[ordinal] = stream
        result = kernel(tensor(floats(40), ordinal), a, 1)
        assert result.device == torch.device("cuda", ordinal)
        assert_same(result.numpy(), floats(40) * a + 1)
        assert gpu.launches[-1][1:4] == (ordinal, stream, (2, 1, 1))
    assert gpu.loaded == ["cubin"] * 2
    assert not {*WAITS, "cuMemAllocAsync"} & set(gpu.calls)


def test_a_repeated_call_skips_the_checks_but_not_what_addresses_decide(gpu, tensor, monkeypatch):
    kernel = tilery.compile(copy, target="cuda")
    kernel(tensor(floats(128)), tensor(floats(128)))
    x, y = tensor(floats(256)), tensor(floats(256) * 0)
    with monkeypatch.context() as patch:
        patch.setattr(kernel._checker, "check", pytest.fail)
        kernel(x[4:132], y[:128])
    assert_same(y.numpy()[:128], floats(128) + 4)
    kernel(x[1:129], y[3:131])
    assert_same(y.numpy()[3:131], floats(128) + 1)
    with pytest.raises(tilery.ArgumentError, match="overlap"):
        kernel(x[:128], x[124:252])
    with pytest.raises(tilery.ArgumentError, match="Y must be on cuda:0, as X is, but is on cuda:1"):
        kernel(x[:128], tensor(floats(128), 1))
    with pytest.warns(tilery.TileryWarning, match="contiguous"):
        kernel(x[::2], y[:128])
    assert_same(y.numpy()[:128], floats(128) * 2)


def test_a_repeated_call_takes_new_scalars_unless_the_host_uses_them(gpu, tensor, monkeypatch):
    @T.prim_func
    def fill(Y: T.Tensor((8,), T.float32), count: T.int32, a: T.float32, b: T.int8, c: T.int32):
        with T.Kernel(count, threads=1) as i:
            Y[i] = a + b + c

    kernel, y = tilery.compile(fill, target="cuda"), tensor(floats(8))
    kernel(y, 2, 0.5, 1, 0)
    with monkeypatch.context() as patch:
        patch.setattr(kernel._checker, "check", pytest.fail)
        kernel(y, 2, 0.25, -7, 100)
    assert y.tolist()[:3] == [93.25, 93.25, 2]
    kernel(y, 3, 1.0, 0, 0)
    assert y.tolist()[:4] == [1, 1, 1, 3]
    with pytest.raises(tilery.ArgumentError, match="b must be from"):
        kernel(y, 3, 1.0, 128, 0)


def test_scratch_tensors_come_from_the_library_so_that_a_graph_can_capture_them(gpu, tensor):
    @T.prim_func
    def twice(X: T.Tensor((8,), T.float32), Y: T.Tensor((8,), T.float32)):
        between = T.alloc_global((8,), T.float32)
        with T.Kernel(8, threads=1) as i:
            between[i] = X[i] * 2
        with T.Kernel(8, threads=1) as i:
            Y[i] = between[7 - i]

    kernel = tilery.compile(twice, out_idx=[1], target="cuda")
    for offset in (0, 1):
        assert_same(kernel(tensor(floats(8) + offset)).numpy(), (floats(8)[::-1] + offset) * 2)
    assert not {*WAITS, "cuMemAllocAsync"} & set(gpu.calls)


def test_auto_follows_the_arrays(gpu, tensor):
    kernel = tilery.compile(copy, out_idx=[1])
    assert_same(kernel(floats(128)), floats(128))
    assert not gpu.launches
    assert not kernel(tensor(floats(128))).is_cpu


def test_the_tuner_times_candidates_where_the_call_will_run(gpu):
    @tilery.autotune(configs=[{"block": 32}, {"block": 64}], warmup=1, rep=1)
    @tilery.jit
    def double(X, block=8):
        X: T.Tensor((64,), T.float32)
        with T.Kernel(64 // block) as b:
            for i in T.Parallel(block):
                X[b * block + i] *= 2

    double(x := floats(64))
    assert_same(x, floats(64) * 2)
    assert not gpu.launches and [each.kernel.target for each in double._shortcuts.values()] == ["cpu"]


def test_a_pytorch_operator_takes_device_tensors(gpu, tensor):
    op = tilery.compile(copy, out_idx=[1], target="cuda").as_torch_op("copy_on_fake_gpu")
    assert_same(op(tensor(floats(128))).numpy(), floats(128))
    assert len(gpu.launches) == 1


class Foreign:
    """An array of a library that speaks only DLPack."""

    def __init__(self, array):
        self.array, self.streams = array, []
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__()

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=Foreign)


def test_dlpack_arrays_go_in_and_come_out(gpu):
    x = Foreign(tilery.to_device(floats(128), "cuda"))
    result = tilery.compile(copy, out_idx=[1], target="cuda")(x)
    assert isinstance(result, Foreign) and x.streams == [1]
    assert_same(result.array.numpy(), floats(128))
    halves = tilery.to_device(np.zeros((2, 3), T.bfloat16.numpy), "cuda")
    described = dlpack.read_capsule(halves.__dlpack__(stream=0x70, max_version=(1, 0)))
    assert (described.device_type, described.shape, described.dtype) == (2, (2, 3), T.bfloat16.numpy)
    assert gpu.waits == [(0, 0x70)]


def test_arrays_on_several_streams_are_ordered_around_the_launch(gpu):
    def on_stream(values, stream):
        gpu.adopt(values.ctypes.data, values.nbytes, 1, values)
        return SimpleNamespace(__cuda_array_interface__={**values.__array_interface__, "stream": stream})

    y = floats(128) * 0
    tilery.compile(copy, target="cuda")(on_stream(floats(128), 0x50), on_stream(y, 0x60))
    assert_same(y, floats(128))
    assert gpu.launches[0][1:3] == (1, 0x50) and gpu.waits == [(0x60, 0x50), (0x50, 0x60)]


def test_cupy_arrays_use_its_stream_and_its_allocator(gpu, monkeypatch):
    def alloc(size_bytes):
        data = np.zeros(size_bytes, np.uint8)
        gpu.adopt(data.ctypes.data, size_bytes, 0, data)
        return SimpleNamespace(ptr=data.ctypes.data, bytes=data)

    class Array:
        def __init__(self, shape, dtype, memptr, strides):
            self.shape, self.dtype, self.data, self.strides = shape, dtype, memptr, strides

        def __dlpack_device__(self):
            return 2, 0

    cuda = SimpleNamespace(
        alloc=alloc, Device=lambda _: memoryview(b""), get_current_stream=lambda _: SimpleNamespace(ptr=0x90)
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array, cuda=cuda))
    x = Array((128,), np.dtype(np.float32), alloc(512), (4,))
    x.data.bytes[:] = floats(128).view(np.uint8)
    result = tilery.compile(copy, out_idx=[1], target="cuda")(x)
    assert_same(result.data.bytes.view(np.float32), floats(128))
    assert gpu.launches[0].stream == 0x90


def test_large_shared_memory_is_asked_for_and_clusters_reach_the_launch():
    @T.prim_func
    def staged(X: T.Tensor((2,), T.float32), Y: T.Tensor((2,), T.float32)):
        with T.Kernel(2, threads=1) as b:
            tile = T.alloc_shared((20000,), T.float32)
            tile[19999 - b] = X[b]
            Y[b] = tile[19999 - b]

    with fake_cuda.attached(capability=90) as gpu:
        kernel = tilery.compile(staged, out_idx=[1], target="cuda", settings=KernelSettings(cluster_dim=2))
        assert_same(kernel(floats(2)), floats(2))
        assert ".target sm_90a" in kernel.get_ptx()
        assert gpu.launches[0][4:] == (80000, (2, 1, 1))


def test_a_repeated_call_maps_its_own_tensors(torch, monkeypatch):
    @T.prim_func
    def by_tma(X: T.Tensor((4, 32), T.float32), Y: T.Tensor((4, 32), T.float32)):
        with T.Kernel(1):
            tile = T.alloc_shared((4, 32), T.float32)
            T.copy(X, tile)
            T.tma_copy(tile, Y)

    with fake_cuda.attached(capability=90) as gpu:
        tensor = fake_cuda.pretend_pytorch_has_cuda(torch, gpu, monkeypatch)
        kernel, x = tilery.compile(by_tma, target="cuda"), floats(128).reshape(4, 32)
        outputs = [tensor(x * 0) for _ in range(2)]
        for factor, y in enumerate(outputs, 1):
            kernel(tensor(x * factor), y)
            monkeypatch.setattr(kernel._checker, "check", pytest.fail)
        assert kernel.definition.tensor_maps
        assert_same(np.stack([y.numpy() for y in outputs]), np.stack([x, 2 * x]))
    places._torch_place.cache_clear()


def test_a_tensor_map_is_encoded_innermost_axis_first():
    with fake_cuda.attached(capability=90) as gpu:
        values = floats(6 * 32).reshape(6, 32)
        view = places.device_view(tilery.to_device(values, "cuda"))
        with (driver := gpu_driver("cuda")):
            encoded = driver.by_value(TensorMapArgument(view, (2, 16), 64))
        mapped = gpu._objects[int.from_bytes(encoded[:8], "little")]["map"]
        assert (len(encoded), tuple(mapped.box), mapped.swizzle) == (128, (2, 16), 64)
        assert_same(mapped.array, values)


@pytest.mark.parametrize(
    "arch, capability, image",
    [("sm_80", 86, "cubin"), ("sm_80", 90, "ptx"), ("sm_90a", 100, None), ("sm_86", 80, None)],
)
def test_code_for_another_architecture_is_loaded_only_where_it_can_run(arch, capability, image):
    with fake_cuda.attached(capability) as gpu:
        kernel = tilery.compile(copy, out_idx=[1], target=f"cuda -arch={arch}")
        if image is None:
            with pytest.raises(tilery.TargetError, match=f"{arch}.*sm_{capability}"):
                kernel(floats(128))
        else:
            assert_same(kernel(floats(128)), floats(128))
            assert gpu.loaded == [image]


def test_a_failure_of_any_call_is_raised(gpu):
    def run():
        return tilery.Kernel(artifact)(floats(128))

    artifact = tilery.compile(copy, out_idx=[1], target="cuda").artifact
    run()
    gpu.calls.clear()
    run()
    for name in set(gpu.calls) - {"cuMemFreeAsync", "cuCtxPopCurrent"}:
        gpu.failures = {name: fake_cuda.INVALID_VALUE}
        with pytest.raises(tilery.TargetError, match=f"{name} failed with CUDA_ERROR_INVALID_VALUE"):
            run()
    gpu.failures = {"cuStreamSynchronize": fake_cuda.ILLEGAL_ADDRESS}
    with pytest.raises(tilery.KernelError, match=r"(?s)ILLEGAL_ADDRESS.*cuda-sim"):
        run()
    gpu.failures = {}


def test_the_profiler_times_the_kernel_alone_by_events(gpu):
    gpu.runs_kernels = False
    profiler = tilery.compile(axpy, out_idx=[3], target="cuda").get_profiler()
    assert profiler.do_bench(n_warmup=1, n_repeat=3, dynamic_symbolic_constraints={"n": 96}) == 3
    assert gpu.calls.count("cuMemcpyHtoDAsync") == 1
