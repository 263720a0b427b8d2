import itertools
import sys

import numpy as np
import pytest

import tilery
import tilery.language as T


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)


def doubling(dtype="float32", n=40, out_idx=(1,)):
    @T.prim_func
    def double(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = X[i] * 2

    return tilery.compile(double, out_idx=list(out_idx), target="interpreter")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_numpy_reference_passes_or_fails(without_torch, dtype):
    profiler = doubling(dtype).get_profiler()
    profiler.assert_allclose(lambda x: x + x)
    with pytest.raises(AssertionError, match="differ"):
        profiler.assert_allclose(lambda x: x)
    with pytest.raises(AssertionError, match="1 results, but the reference 0"):
        profiler.assert_allclose(lambda x: None)


def test_with_pytorch_imported_a_reference_gets_what_it_takes(torch):
    profiler = doubling("bfloat16").get_profiler(tensor_supply_type=tilery.TensorSupplyType.Normal)
    profiler.assert_allclose(lambda x: torch.add(x, x))
    profiler.assert_allclose(lambda x: x.astype(np.float64) * 2)
    assert profiler.do_bench(lambda x: x.float(), n_warmup=1, n_repeat=1) > 0
    assert profiler.run_once().dtype == torch.bfloat16
    with pytest.raises(AttributeError, match="Tensor"):
        profiler.assert_allclose(lambda x: x.misspelt())


def test_given_inputs_are_used_and_left_as_they_were():
    x = np.arange(40, dtype=np.float32)

    def in_place(argument):
        argument *= 2
        return argument

    doubling().get_profiler().assert_allclose(in_place, input_tensors=[x])
    assert x.tolist() == list(range(40))


def test_a_kernel_that_returns_nothing_is_judged_by_what_it_writes(without_torch):
    profiler = doubling(out_idx=()).get_profiler()
    profiler.assert_allclose(lambda x, y: 2 * x)
    profiler.assert_allclose(lambda x, y: np.copyto(y, 2 * x))
    with pytest.raises(AssertionError, match="differ"):
        profiler.assert_allclose(lambda x, y: None)


def test_a_manual_check_gets_both_lists_of_results(without_torch):
    seen = []
    profiler = doubling().get_profiler(tilery.TensorSupplyType.One)
    profiler.manual_assert_close(lambda x: x, manual_check_prog=lambda *lists: seen.extend(lists))
    assert [[result.tolist() for result in results] for results in seen] == [[[2] * 40], [[1] * 40]]


def test_results_that_change_between_runs_are_caught():
    kernel, runs = doubling(), itertools.count()

    class Drifting:
        prim_func, out_idx = kernel.prim_func, kernel.out_idx

        def __call__(self, x):
            return kernel(x) + next(runs) // 3

    kernel.get_profiler().assert_consistent(repeat=2)
    with pytest.raises(AssertionError, match="run 4"):
        tilery.Profiler(Drifting()).assert_consistent()


def test_dynamic_sizes_must_be_given():
    profiler, lengths = doubling(n=T.dynamic("n") + 1).get_profiler(), []
    with pytest.raises(tilery.ArgumentError, match="dynamic_symbolic_constraints"):
        profiler.do_bench()
    options = {"n_warmup": 1, "n_repeat": 1, "dynamic_symbolic_constraints": {"n": 6}}
    assert profiler.do_bench(**options) > 0
    profiler.do_bench(lambda x: lengths.append(len(x)), **options)
    assert set(lengths) == {7}
