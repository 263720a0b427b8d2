"""Candidates run on copies of the right inputs, and all that they write is checked."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.tuning import QUICK, tuned
from tilery.autotuner import set_autotune_inputs

BLOCKS = [{"block": 4}, {"block": 8}]


def tuning(configs=BLOCKS, target="interpreter", **options):
    return lambda function: tilery.autotune(configs=configs, **QUICK, **options)(
        tilery.jit(function, target=target)
    )


def double_in_place(X, block=4, factor=2):
    N = T.const("N")
    X: T.Tensor((N,), T.float32)
    with T.Kernel(T.ceildiv(N, block)) as b:
        for i in T.Parallel(block):
            if factor != 1:
                X[b * block + i] *= factor


def test_the_first_call_changes_its_arguments_once(target):
    x = np.ones(10, np.float32)
    double = tuning(target=target)(double_in_place)
    double(x)
    assert x.tolist() == [2] * 10
    double(X=x)
    double(X=x)
    assert x.tolist() == [8] * 10


def test_an_atomic_sum_is_added_once(without_worker):
    @tuning(target="cpu", ref_prog=lambda x, total: total + x.sum())
    def add_up(X: T.Tensor((120,), T.float32), Total: T.Tensor((1,), T.float32), block=4):
        with T.Kernel(120 // block) as b:
            for i in T.Parallel(block):
                T.atomic_add(Total[0], X[b * block + i])

    x, total = np.ones(120, np.float32), np.zeros(1, np.float32)
    with set_autotune_inputs(x, total):
        kernel = add_up.compile(x, total)
    assert total[0] == 0
    add_up(x, total)
    assert total[0] == 120
    assert add_up.compile(x, total) is kernel


def test_each_timed_call_starts_from_the_same_values(without_worker):
    @tuning()
    def once(X: T.Tensor((1,), T.int32), block=4):
        with T.Kernel(1, threads=1):
            assert X[0] == 0
            X[0] = block

    x = np.zeros(1, np.int32)
    once(x)
    assert x[0] in (4, 8)


@pytest.mark.parametrize("reference", [lambda x: x * 2, lambda x: x.__imul__(2).__init__()])
def test_what_is_written_in_place_is_checked(without_worker, capsys, reference):
    double = tuning([{"factor": 3}, {"factor": 1}, {"factor": 2}], ref_prog=reference)(double_in_place)
    assert double.compile(np.ones(10, np.float32)).config == {"factor": 2}
    assert capsys.readouterr().err.count("mismatch with the reference") == 2


def test_beside_an_output_a_workspace_is_not_checked_but_an_update_is(without_worker):
    def step(State: T.Tensor((4,), T.int32), Work: T.Tensor((4,), T.int32), stride=1):
        Out = T.empty((4,), T.int32)
        with T.Kernel(1):
            for i in T.Parallel(4):
                Work[i] = 7
                Out[i] = State[i]
                State[i] += stride
        return Out

    def reference(state, work):
        state += 1
        return state - 1

    function = tuning([{"stride": 5}, {"stride": 1}, {"stride": 0}], ref_prog=reference)(step)
    assert function.compile(np.zeros(4, np.int32), np.zeros(4, np.int32)).config == {"stride": 1}


def test_aliases_strides_and_scalars_reach_the_worker_and_the_reference(torch):
    seen = []

    def reference(x, y, z, step):
        seen.append((type(x), x.stride(), x.data_ptr() == y.data_ptr(), z.dtype, step))
        return x + step + z

    @tuning(target="cpu", ref_prog=reference)
    def add(X, Y, Z, step: T.float32, block=4):
        stride = T.dynamic("stride")
        X: T.StridedTensor((4,), (stride,), T.float32)
        Y: T.StridedTensor((4,), (stride,), T.float32)
        Z: T.Tensor((4,), T.bfloat16)
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = step + Z[i] + X[i]
                assert X[i] == Y[i]

    whole = torch.arange(8.0)
    add(whole[::2], whole[::2], torch.ones(4, dtype=torch.bfloat16), 0.5)
    assert whole.tolist() == [1.5, 1, 3.5, 3, 5.5, 5, 7.5, 7]
    assert set(seen) == {(torch.Tensor, (2,), True, torch.bfloat16, 0.5)}


def test_inputs_are_the_captured_then_the_supplied_then_made_up(without_worker):
    seen = set()

    def first_value(**options):
        seen.clear()
        tuned([{"spin": 0}], "interpreter", ref_prog=lambda x: seen.add(float(x[0])) or x * 2, **options)()
        return seen

    def supply(params):
        return [np.full(param.shape, 5, str(param.dtype)) for param in params]

    assert first_value(supply_type=tilery.TensorSupplyType.One) == {1}
    seen = set()
    assert first_value(supply_prog=supply) == {5}
    with set_autotune_inputs([np.full(8, 7, np.float32)]):
        assert first_value(supply_prog=lambda params: 1 / 0) == {7}
    with set_autotune_inputs(1, 2, 3), pytest.raises(tilery.TileryError, match=r"takes 1 inputs \(X\)"):
        first_value()


def test_a_manual_check_decides(without_worker):
    def check(ours, theirs):
        assert float(ours[0][0]) == 1.5 * float(theirs[0][0])

    configs = [{"spin": 0}, {"fault": "wrong"}]
    options = {
        "ref_prog": lambda x: x * 2,
        "manual_check_prog": check,
        "supply_type": tilery.TensorSupplyType.One,
    }
    assert tuned(configs, "interpreter", **options)().config == {"fault": "wrong"}


def test_a_dynamic_shape_tunes_on_each_size_that_is_supplied(without_worker):
    function = tuned([{"spin": 0}], "interpreter")
    with pytest.raises(tilery.ArgumentError, match=r"(?s)dynamic size n.*set_autotune_inputs"):
        function(T.dynamic("n"))
    counts = []
    for size in (3, 5, 3):
        with set_autotune_inputs(np.ones(size, np.float32)):
            function(T.dynamic("n"))
        counts.append(len(without_worker))
    assert 0 < counts[0] < counts[1] == counts[2]
    assert function(T.dynamic("n"))(np.ones(2, np.float32)).tolist() == [2, 2]


def test_a_wrong_array_is_an_argument_error(without_worker):
    with pytest.raises(tilery.ArgumentError, match="X must have dtype float32"):
        tuning()(double_in_place)(np.ones(4))


@pytest.mark.parametrize(
    "configs",
    [
        lambda size: [{"spin": size}],
        lambda n=1: [{"spin": n}],
        lambda n, **others: [{"spin": n}],
        lambda args, kwargs: [{"spin": args[0]}],
        lambda size, fault: [{"spin": size, "fault": fault}],
    ],
)
def test_configs_may_be_a_function_of_the_call(without_worker, configs):
    assert tuned(configs, "interpreter")(3).config["spin"] == 3
