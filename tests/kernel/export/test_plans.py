"""A GPU's export is launched as it was built, whatever would be made of its program now."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same

simulated = pytest.mark.parametrize("target", ["cuda-sim"], indirect=True)
n = T.dynamic("n")


@T.prim_func
def plain_loop(X: T.Tensor((n,)), Y: T.Tensor((n,))):
    for i in range(n):
        Y[i] = X[i] + 1


@pytest.mark.parametrize("target", ["cpu", "cuda-sim", "opencl"], indirect=True)
def test_plain_loops_keep_their_schedule(target, tmp_path, monkeypatch):
    tilery.compile(plain_loop, out_idx=[1]).export(tmp_path / "first")
    monkeypatch.setattr("tilery.schedules.applying.schedule", pytest.fail)
    x = np.arange(2500, dtype=np.float32)
    loaded = tilery.load(tmp_path / "first")
    assert_same(loaded(x), x + 1)
    if loaded.target.is_gpu:
        assert_same(tilery.load(loaded.export(tmp_path / "second"))(x), x + 1)


@simulated
def test_dense_index_notation(target, tmp_path):
    tilery.compile("y(i) = A(i,j) * x(j)", dtype="float32").export(tmp_path)
    a, x = np.arange(100 * 20, dtype=np.float32).reshape(100, 20), np.ones(20, np.float32)
    assert_same(tilery.load(tmp_path)(A=a, x=x), a @ x)


@simulated
def test_a_launch_that_the_compiler_added(target, tmp_path):
    @T.prim_func
    def swap(X: T.Tensor((2, 32)), Y: T.Tensor((2, 32))):
        with T.Kernel(2, threads=32) as b:
            X[b, T.get_thread_binding()] += b
            T.sync_grid()
            Y[b, T.get_thread_binding()] = X[1 - b, T.get_thread_binding()]

    loaded = tilery.load(tilery.compile(swap, out_idx=[1]).export(tmp_path))
    assert loaded(np.ones((2, 32), np.float32)).tolist() == [[2] * 32, [1] * 32]


@simulated
def test_what_the_host_does_between_launches(target, tmp_path):
    @T.prim_func
    def repeat(Count: T.Tensor((1,), T.int32), X: T.Tensor((n + 1,)), step: T.float32):
        assert Count[0] > 0, "nothing to do"
        scratch = T.alloc_global((n + 1,), T.float32)
        for _ in range(Count[0]):
            with T.Kernel(n + 1, threads=1) as b:
                scratch[b] = X[b] + step * 0.5
            with T.Kernel(n + 1, threads=1) as b:
                X[b] = scratch[b]

    loaded = tilery.load(tilery.compile(repeat).export(tmp_path))
    loaded(np.int32([3]), x := np.zeros(4, np.float32), 4)
    assert x.tolist() == [6] * 4
    with pytest.raises(tilery.KernelError, match=r"test_plans\.py:\d+: assertion failed: nothing to do"):
        loaded(np.int32([0]), x, 4)


@simulated
def test_an_edit_is_refused_if_the_launches_would_differ_now(target, tmp_path, monkeypatch):
    kernel = tilery.compile(plain_loop, out_idx=[1])
    source, x = kernel.kernel_source.replace("1.0f", "5.0f"), np.zeros(3, np.float32)
    assert tilery.load(kernel.export(tmp_path)).with_source(source)(x).tolist() == [5] * 3
    monkeypatch.setattr("tilery.backends.cuda.backend.CudaBackend.shared_bytes", lambda *_: 64)
    with pytest.raises(tilery.TargetError, match="exported with other launches"):
        tilery.load(tmp_path).with_source(source)
