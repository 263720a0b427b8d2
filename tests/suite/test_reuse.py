"""On every target, a stored kernel is as a fresh one, and tuning leaves no trace."""

import os
from pathlib import Path

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.tuning import QUICK


def scaling(factor):
    n = T.dynamic("n")

    @T.prim_func
    def scale(X: T.Tensor((n,)), W: T.Tensor((n,)), Y: T.Tensor((n,))):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as b:
            for i in T.Parallel(32):
                Y[b * 32 + i] = X[b * 32 + i] * W[b * 32 + i] * factor

    return scale


def test_a_damaged_entry_is_rebuilt_and_a_stored_kernel_keeps_its_checks(request):
    if request.config.getoption("cached"):
        pytest.skip("with --cached every kernel is a hit")

    def is_hit(factor=2):
        kernel, x = tilery.compile(scaling(factor), out_idx=[2]), np.ones(37, np.float32)
        assert kernel(x, x).tolist() == [factor] * 37
        with pytest.raises(tilery.ArgumentError, match="W"):
            kernel(x, x[:5])
        return kernel.from_cache

    assert not is_hit()
    (entry,) = Path(os.environ["TILERY_CACHE_DIR"]).glob("kernels/*")
    os.truncate(entry, entry.stat().st_size - 100)
    assert [is_hit(), is_hit(), is_hit(3)] == [False, True, False]


def test_tuning_changes_the_arguments_once_and_outlives_a_config_that_is_too_large(target, capfd):
    chosen = tilery.Target(target)
    if chosen.kind in ("hip", "metal") or (chosen.kind == "cpu" and not chosen.cpu.runs_here):
        pytest.skip("the tuner's worker process has no stand-in or emulator")

    @tilery.autotune(configs=[{"block": 2**31}, {"block": 8}, {"block": 40}], **QUICK)
    @tilery.jit(target=target)
    def double_and_sum(X: T.Tensor((120,)), Total: T.Tensor((1,)), block=8):
        with T.Kernel(T.ceildiv(120, block), threads=32) as b:
            tile = T.alloc_shared((block,), "float32")
            T.copy(X[b * block], tile)
            for i in T.Parallel(block):
                T.atomic_add(Total[0], tile[i])
                X[b * block + i] = tile[i] * 2

    x, total = np.ones(120, np.float32), np.zeros(1, np.float32)
    double_and_sum(x, total)
    assert "tiles in a block" in capfd.readouterr().err
    assert x.tolist() == [2] * 120 and total.tolist() == [120]
