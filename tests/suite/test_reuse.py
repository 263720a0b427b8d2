"""On every target, a stored kernel is as a fresh one, and tuning leaves no trace."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.programs import finish, run_python, start_python
from support.tuning import QUICK, tuned
from tilery.autotuner import TuningError


@pytest.fixture
def sees_misses(request):
    if request.config.getoption("cached"):
        pytest.skip("with --cached every kernel is a hit")


@pytest.fixture
def runs_elsewhere(target):
    chosen = tilery.Target(target)
    if chosen.kind in ("hip", "metal") or (chosen.kind == "cpu" and not chosen.cpu.runs_here):
        pytest.skip("another process has no stand-in or emulator")


def scaling(factor):
    n = T.dynamic("n")

    @T.macro
    def scaled(x):
        return x * factor

    @T.prim_func
    def scale(X: T.Tensor((n,)), W: T.Tensor((n,)), Y: T.Tensor((n,))):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as b:
            for i in T.Parallel(32):
                Y[b * 32 + i] = scaled(X[b * 32 + i] * W[b * 32 + i])

    return scale


def test_a_damaged_entry_is_rebuilt_and_a_stored_kernel_keeps_its_checks(sees_misses):
    def is_hit(factor=2):
        kernel, x = tilery.compile(scaling(factor), out_idx=[2]), np.ones(37, np.float32)
        assert kernel(x, x).tolist() == [factor] * 37
        with pytest.raises(tilery.ArgumentError, match="W"):
            kernel(x, x[:5])
        return kernel.from_cache

    assert not is_hit()
    (entry,) = Path(os.environ["TILERY_CACHE_DIR"]).glob("kernels/*")
    for damage in (
        partial(os.truncate, entry, entry.stat().st_size - 100),
        partial(os.truncate, entry, 0),
        entry.unlink,
    ):
        damage()
        assert [is_hit(), is_hit()] == [False, True]


def test_a_macro_an_option_or_an_output_makes_a_new_kernel(sees_misses):
    def is_hit(factor=2, out_idx=2, **options):
        return tilery.compile(scaling(factor), out_idx, **options).from_cache

    assert [is_hit(), is_hit()] == [False, True]
    assert not is_hit(3)
    assert not is_hit(out_idx=None)
    assert not is_hit(pass_configs={"tl.enable_fast_math": True})
    assert not is_hit(compile_flags=["-DANYTHING"])


def test_threads_share_an_empty_cache(target):
    def run(number):
        factor, x = 2 + number % 2, np.ones(37, np.float32)
        assert tilery.compile(scaling(factor), [2], target=target)(x, x).tolist() == [factor] * 37

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(8)))


def test_processes_share_an_empty_cache_and_a_later_one_finds_the_same_kernel(target, runs_elsewhere):
    code = f"""
        import pytest
        for n in [*BEFORE, tilery.language.dynamic("n")]:
            kernel = tilery.compile(programs.scale(n), [1], target={target!r})
        assert kernel(np.ones(37, np.float32)).tolist() == [2] * 37
        with pytest.raises(tilery.ArgumentError, match="X"):
            kernel(np.ones(37))
        print(kernel.from_cache)
    """
    for process in [start_python(code.replace("BEFORE", "[8]")) for _ in range(2)]:
        finish(process)
    assert run_python(code.replace("BEFORE", "[]")) == "True"


def test_tuning_changes_the_arguments_once_and_outlives_a_config_that_is_too_large(
    target, runs_elsewhere, capfd
):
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


def test_tuning_lists_every_failure_and_keeps_a_winner_for_its_own_problem(
    target, runs_elsewhere, capfd, tmp_path, monkeypatch
):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))

    def searches(size=8, faults=("raise", "huge", None), **options):
        kernel = tuned([{"fault": fault} for fault in faults], target, **options)(size)
        assert kernel.config == {"fault": None}
        return "no such tile" in capfd.readouterr().err

    assert [searches(), searches(), searches(9)] == [True, False, True]
    assert searches(ref_prog=lambda x: x * 2)
    with pytest.raises(TuningError, match=r"(?s)no such tile.*tiles in a block"):
        searches(faults=("raise", "huge"))
