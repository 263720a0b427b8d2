"""Under `@autotune`, a call that gives a tuned value goes straight to `jit`."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery.autotuner import autotune, get_autotune_inputs, set_autotune_inputs

CONFIGS = [{"block": 2, "threads": 32}, {"block": 4, "threads": 64, "pass_configs": {}}]


def program(size, block=8, threads=16):
    @T.prim_func
    def kernel(Y: T.Tensor(size, "int32")):
        with T.Kernel(1, threads=threads):
            T.fill(Y, block * 100 + threads)

    return kernel


@pytest.mark.parametrize("configs", [CONFIGS, lambda size: CONFIGS, lambda *args, **kwargs: iter(CONFIGS)])
def test_any_tuned_value_skips_the_search(configs):
    tuned = autotune(configs=configs, warmup=1)(tilery.jit(program, out_idx=0, target="interpreter"))
    assert tuned(1, 3)().tolist() == [316]
    assert tuned(1, threads=5)().tolist() == [805]
    assert tuned.compile(size=1, block=3) is tuned(1, 3)
    assert tuned(1, 3).config is None


def test_an_eager_function_runs():
    @tilery.autotune(configs=CONFIGS)
    @tilery.jit(target="interpreter")
    def add(X: T.Tensor(2), block=8, threads=16):
        with T.Kernel(2, threads=1) as b:
            X[b] += block

    x = np.zeros(2, np.float32)
    add(x, block=3)
    assert x.tolist() == [3, 3]


def test_autotune_must_stand_above_jit():
    with pytest.raises(tilery.CompileError, match=r"above @tilery\.jit"):
        autotune(configs=CONFIGS)(program)


def test_inputs_hold_within_their_block():
    with set_autotune_inputs(1, 2):
        with set_autotune_inputs([3]):
            assert get_autotune_inputs() == [3]
        assert get_autotune_inputs() == [1, 2]
    assert get_autotune_inputs() is None
