"""Winners are kept, and reused only for the problem that they won."""

import enum
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.tuning import QUICK, doubling, tuned
from tilery import settings

CONFIGS = [{"spin": 500}, {"spin": 0}]

SCRIPT = """\
import numpy as np
import tilery
import tilery.language as T

traced = []
print("started")


@tilery.autotune(configs=[{"block": 2**n} for n in range(4)], ref_prog=lambda x: x + 1, warmup=1, rep=4)
@tilery.jit(out_idx=-1)
def bump(size, block):
    traced.append(block)

    @T.prim_func
    def main(X: T.Tensor((size,), T.int32), Y: T.Tensor((size,), T.int32)):
        with T.Kernel(size // block) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = X[b * block + i] + 1

    return main


kernel = bump(8)
print(kernel(np.arange(8, dtype=np.int32)).sum(), kernel.config, kernel.latency, kernel.ref_latency)
print(len(traced), kernel.from_cache)
"""


@pytest.fixture
def searches(without_worker):
    """Whether a call runs any trial."""

    def check(function, *args, **kwargs):
        without_worker.clear()
        function(*args, **kwargs)
        return bool(without_worker)

    return check


def fresh(configs=CONFIGS, **options):
    return tuned(configs, "interpreter", **options)


def test_scripts_with_no_main_guard_tune_at_once_and_later_runs_reuse_the_record(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(_):
        command = [sys.executable, tmp_path / "script.py"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return (*done.stdout.splitlines(), done.stderr)

    with ThreadPoolExecutor(2) as pool:
        first, later = list(pool.map(run, "12")), list(pool.map(run, "34"))
    assert [(started, result[:3]) for started, result, *_ in first] == [("started", "36 ")] * 2
    for _, result, work, errors in later:
        assert result in (first[0][1], first[1][1])
        assert work in ("1 True", "2 True") and errors == ""


def test_the_key_has_the_size_the_configs_the_checks_and_the_machine(searches, monkeypatch):
    assert searches(fresh(), 8)
    assert not searches(fresh(), size=8)
    assert not searches(fresh(CONFIGS[::-1], rep=5))
    assert searches(fresh(), 9)
    assert searches(fresh([*CONFIGS, {"spin": 1}]))
    assert not searches(fresh(ref_prog=lambda x: x * 2, skip_check=True))
    assert searches(fresh(ref_prog=lambda x: x * 2))
    assert not searches(fresh(ref_prog=lambda x: x * 2))
    assert searches(fresh(ref_prog=lambda x: x + x))
    assert searches(fresh(ref_prog=lambda x: x * 2, rtol=1e-6))
    monkeypatch.setattr(settings, "num_threads", lambda: 77)
    assert searches(fresh(), 8)


def test_an_edit_to_a_macro_or_a_captured_value_tunes_again(searches):
    @T.macro
    def store(Y, value):
        Y[0] = value

    @T.macro
    def store_twice(Y, value):
        Y[0] = value * 2

    def function(macro, value):
        def program(rare):
            @T.prim_func
            def kernel(Y: T.Tensor((1,), T.int32)):
                with T.Kernel(1, threads=1):
                    Y[0] = 0
                    for _ in T.serial(500 * rare):  # only in the config that loses
                        if rare:
                            macro(Y, value)

            return kernel

        return fresh([{"rare": False}, {"rare": True}], program=program)

    assert searches(function(store, 1))
    assert searches(function(store_twice, 1))
    assert searches(function(store, 2))
    assert not searches(function(store, 1))


def test_a_change_that_only_the_trace_shows_tunes_again(searches, monkeypatch):
    def program(spin):
        return doubling(8, spin, os.environ.get("FAULT"))

    assert searches(fresh(program=program))
    monkeypatch.setenv("FAULT", "wrong")
    assert searches(fresh(program=program))


def test_a_record_outlives_its_release(searches, monkeypatch):
    assert searches(fresh())
    monkeypatch.setattr("tilery.autotuner.solving.code_digest", lambda: "a later release")
    monkeypatch.setattr("tilery.autotuner.problem.program_digest", lambda func: "of another IR")
    assert not searches(fresh())


def test_a_record_of_version_1_is_found_and_read(records, searches, monkeypatch):
    def program(size, spin):
        @T.prim_func
        def kernel(X: T.Tensor((size,), T.int32), Y: T.Tensor((size,), T.int32)):
            with T.Kernel(size, threads=1) as b:
                Y[b] = X[b] + spin

        return kernel

    monkeypatch.setattr("tilery.autotuner.solving.machine_fingerprint", lambda target: "a machine")
    row = {"config": "spin=500", "program": "?", "status": "timed", "latency_ms": 2.5, "reason": None}
    record = {
        "version": 1,
        "machine": "a machine",
        "basis": "?",
        "winner": "1b9076129b0622ef-0",
        "ref_latency_ms": None,
    }
    records.mkdir(mode=0o700, parents=True)
    path = records / "program-4b4c6e55bc28860e769f61eb0183b341.json"
    path.write_text(json.dumps({**record, "candidates": {"1b9076129b0622ef-0": row}}))
    path.chmod(0o600)
    function = fresh(program=program)
    assert not searches(function, 8)
    assert (function(8).config, function(8).latency) == ({"spin": 500}, 2.5)


def test_config_values_keep_their_types(searches):
    class Order(enum.Enum):
        ROWS = 1

    config = {"dtype": T.float16, "order": Order.ROWS, "tile": (2, 4), "extra": {1: [np.int64(2)]}}
    for is_first in (True, False):
        function = fresh([config], program=lambda **config: doubling())
        assert searches(function) == is_first
        assert function().config == config
        assert function().config["dtype"] is T.float16


def test_do_not_specialize_shares_a_winner_between_sizes(searches):
    function = fresh(do_not_specialize=("size",))
    assert searches(function, 4)
    assert not searches(function, 6)
    assert not searches(fresh(do_not_specialize=("size",)), 7)
    assert function(6)(np.ones(6, np.float32)).tolist() == [2] * 6


@pytest.mark.parametrize("make", ["const", "dynamic"])
@pytest.mark.parametrize("exempt", [(), ("M",), ("X",)])
def test_an_eager_function_tunes_again_for_a_size_that_is_not_exempt(searches, make, exempt):
    @tilery.autotune(configs=[{"value": 1}], do_not_specialize=exempt, **QUICK)
    @tilery.jit(target="interpreter")
    def fill(X, value):
        M, N = getattr(T, make)("M, N")
        X: T.Tensor((M, N), T.int32)
        with T.Kernel(M, N, threads=1) as (i, j):
            X[i, j] = value

    assert searches(fill, np.zeros((1, 2), np.int32))
    assert searches(fill, x := np.zeros((3, 2), np.int32)) == (not exempt)
    assert x.all()
    assert searches(fill, np.zeros((1, 3), np.int32)) == (exempt != ("X",))


def test_an_interrupted_search_resumes(without_worker):
    checked = []

    def check(ours, theirs):
        checked.append(None)
        if len(checked) == 3:
            raise KeyboardInterrupt

    configs = [{"spin": 0}, {"spin": 500}, {"spin": 501}, {"spin": 502}]
    with pytest.raises(KeyboardInterrupt):
        fresh(configs, ref_prog=lambda x: x, manual_check_prog=check)()
    assert fresh(configs, ref_prog=lambda x: x, manual_check_prog=check)().config == {"spin": 0}
    assert len(checked) == 5


def test_a_damaged_record_is_tuned_again(records, searches):
    fresh([{"spin": 0}])()
    (path,) = records.iterdir()
    text = path.read_text()
    changes = [{"winner": "nobody"}, {"candidates": []}, {"version": 999}, {"ref_latency_ms": "1"}]
    for damage in [
        "",
        text[:100],
        "[]",
        "\xff\0",
        *(json.dumps(json.loads(text) | each) for each in changes),
    ]:
        path.write_text(damage, encoding="latin-1")
        assert searches(fresh([{"spin": 0}]))
        assert not searches(fresh([{"spin": 0}]))


@pytest.mark.parametrize("switch", ["TILERY_DISABLE_CACHE", "TILELANG_AUTO_TUNING_DISABLE_CACHE"])
def test_records_can_be_switched_off(records, searches, monkeypatch, switch):
    fresh()(4)
    monkeypatch.setenv(switch, "1")
    function = fresh()
    assert searches(function, 4) and searches(function, 5)
    assert not searches(function, size=4)
    assert len(list(records.iterdir())) == 1


def test_records_that_cannot_be_written_give_one_warning(records, searches):
    records.parent.mkdir(exist_ok=True)
    records.write_text("a file in the folder's place")
    with pytest.warns(tilery.TileryWarning, match="cannot keep tuning records") as warned:
        assert fresh()().config == {"spin": 0}
    assert len(warned) == 1


def test_threads_tune_at_once(records):
    shared, other = fresh(), fresh()
    with ThreadPoolExecutor(3) as pool:
        kernels = list(pool.map(lambda function: function(), [shared, shared, other]))
    assert kernels[0] is kernels[1]
    assert [kernel.config for kernel in kernels] == [{"spin": 0}] * 3
    assert len(list(records.iterdir())) == 1
