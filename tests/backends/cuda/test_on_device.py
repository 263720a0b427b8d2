"""What only a real device shows: other libraries' arrays, streams, graphs, and many blocks at once."""

import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tilery
import tilery.language as T
from examples import attention, matmul
from examples.hopper import multicast_matmul, specialized_matmul
from tilery import ops
from tilery.drivers.devices import devices

pytestmark = pytest.mark.gpu
n = T.dynamic("n")


@pytest.fixture(autouse=True)
def _a_device():
    if not devices("cuda"):
        pytest.skip("needs a CUDA device")


@pytest.fixture
def torch(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch with CUDA")
    torch.manual_seed(0)
    return torch


@T.prim_func
def scale(X: T.Tensor((n,), T.float32), a: T.float32, Y: T.Tensor((n,), T.float32)):
    with T.Kernel(T.ceildiv(n, 1024)) as b:
        for i in T.Parallel(1024):
            Y[b * 1024 + i] = X[b * 1024 + i] * a


@T.prim_func
def reverse_through_scratch(X: T.Tensor((n,), T.float32), Y: T.Tensor((n,), T.float32)):
    between = T.alloc_global((n,), T.float32)
    with T.Kernel(n, threads=1) as i:
        between[i] = X[i] * 2
    with T.Kernel(n, threads=1) as i:
        Y[i] = between[n - 1 - i]


def small(torch, *shape):
    return torch.randint(-2, 3, shape, device="cuda").half()


def test_tensors_and_their_views_are_used_in_place(torch):
    kernel, x = tilery.compile(scale), torch.randn(5000, device="cuda")
    for start in (0, 1, 4, 0):
        y = torch.zeros(5000, device="cuda")
        kernel(x[start:], 3.0, y[start:])
        assert torch.equal(y[start:], x[start:] * 3) and not y[:start].any()


def test_a_launch_keeps_its_place_in_the_current_stream(torch):
    kernel, x = tilery.compile(scale, out_idx=[2]), torch.zeros(5000, device="cuda")
    kernel(x, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        y = kernel(x.fill_(1), 2.0)
        assert not stream.query()
        assert (y == 2).all()


def test_a_graph_captures_scratch_tensors_and_tensor_maps(torch):
    reverse = tilery.compile(reverse_through_scratch, out_idx=[1])
    product = matmul.matmul(256, 256, 256, dtype="float16")
    x, a, b = torch.zeros(100, device="cuda"), small(torch, 256, 256), small(torch, 256, 256)
    reverse(x), product(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, c = reverse(x), product(a, b)
    for _ in range(2):
        x.normal_(), a.copy_(small(torch, 256, 256))
        graph.replay()
        assert torch.equal(y, x.flip(0) * 2) and torch.equal(c, a @ b)


def test_cupy_arrays_come_back_as_such():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.arange(5000, dtype=cupy.float32)
        y = tilery.compile(scale, out_idx=[2])(x, 2.0)
        assert isinstance(y, cupy.ndarray) and (y.get() == np.arange(5000) * 2).all()


def test_jax_arrays_come_back_as_such(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    y = tilery.compile(scale, out_idx=[2])(jax.numpy.arange(5000, dtype="float32"), 2.0)
    assert isinstance(y, jax.Array) and (np.asarray(y) == np.arange(5000) * 2).all()


def test_a_device_array_is_shared_with_pytorch(torch):
    y = tilery.compile(scale, out_idx=[2])(tilery.to_device(np.ones(5000, np.float32), "cuda"), 2.0)
    torch.from_dlpack(y).add_(1)
    assert (y.numpy() == 3).all()


def test_an_operator_runs_under_autograd_and_torch_compile(torch):
    kernel = tilery.compile(scale, out_idx=[2])
    op = kernel.as_torch_op("scale_on_device", backward=lambda grad, x, a: grad * a)
    x = torch.randn(5000, device="cuda", requires_grad=True)
    torch.compile(lambda x: op(x + 1, 3.0).sum(), fullgraph=True, backend="aot_eager")(x).backward()
    assert (x.grad == 3).all()


def test_stored_kernels_run(torch, tmp_path):
    kernel = matmul.matmul(256, 256, 256, dtype="float16")
    kernel.export(tmp_path / "product")
    a, b = small(torch, 256, 256), small(torch, 256, 256)
    for copy in (tilery.load(tmp_path / "product"), pickle.loads(pickle.dumps(kernel))):
        assert torch.equal(copy(a, b), a @ b)


def test_einsum_and_ops_follow_their_tensors(torch):
    a, b = small(torch, 300, 200), small(torch, 200, 100)
    assert torch.equal(tilery.einsum("ik,kj->ij", a, b), a @ b)
    assert torch.equal(ops.matmul(a, b), a @ b)


def test_the_tuner_runs_its_winner_on_the_tensors(torch):
    @tilery.autotune(configs=[{"block": 32}, {"block": 1024}], ref_prog=lambda x: x * 2, warmup=1, rep=5)
    @tilery.jit
    def double(X, block=1024):
        N = T.const("N")
        X: T.Tensor((N,), T.float32)
        with T.Kernel(T.ceildiv(N, block), threads=32) as b:
            for i in T.Parallel(block):
                X[b * block + i] *= 2

    double(x := torch.ones(1 << 22, device="cuda"))
    assert (x == 2).all() and double.compile(x).latency > 0


def test_the_profiler_checks_and_times(torch):
    profiler = matmul.matmul(256, 256, 256, dtype="float16").get_profiler()
    profiler.assert_allclose(torch.matmul)
    assert profiler.do_bench(warmup=1, rep=5) > 0


def test_a_failed_check_names_its_line(tmp_path):
    (script := tmp_path / "failing.py").write_text(
        textwrap.dedent("""
        import numpy as np, tilery, tilery.language as T
        @T.prim_func
        def kernel(X: T.Tensor((4,))):
            with T.Kernel(1, threads=4):
                assert X[T.get_thread_binding()] > 0, "100% positive"
        tilery.compile(kernel, target="cuda")(np.zeros(4, np.float32))
        """)
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "failing.py:6" in done.stderr and "100% positive" in done.stderr and "KernelError" in done.stderr


def test_indices_pass_two_to_the_31(torch):
    @T.prim_func
    def count(Y: T.Tensor((n, 4096), T.int8)):
        with T.Kernel(n) as b:
            for i in T.Parallel(4096):
                Y[b, i] = b % 100

    y = torch.zeros(600_000, 4096, dtype=torch.int8, device="cuda")
    tilery.compile(count)(y)
    assert (y == (torch.arange(600_000, device="cuda") % 100).char()[:, None]).all()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_full_sized_kernels_are_right_each_time(torch, arch):
    """Races that the simulator missed would show when every multiprocessor is busy."""
    if arch == "sm_90a" and tilery.Target("cuda").arch != arch:
        pytest.skip("needs Hopper")
    m, n, k = 2056, 3080, 1032
    factories = [matmul.matmul]
    factories += [specialized_matmul.specialized_matmul, multicast_matmul.multicast_matmul] * (
        arch != "sm_80"
    )
    with tilery.Target(f"cuda -arch={arch}"):
        products = [factory(m, n, k, dtype="float16") for factory in factories]
        attend = attention.attention(2, 16, 2000, 64, True, dtype="float16")
    for _ in range(10):
        a, b = small(torch, m, k), small(torch, k, n)
        expected = (a.double() @ b.double()).half()
        assert all(torch.equal(product(a, b), expected) for product in products)
        qkv = torch.randn(3, 2, 16, 2000, 64, device="cuda").half()
        expected = torch.nn.functional.scaled_dot_product_attention(*qkv.float(), is_causal=True)
        torch.testing.assert_close(attend(*qkv).float(), expected, atol=4e-3, rtol=4e-3)
