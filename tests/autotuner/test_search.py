"""The fastest right candidate wins, and each failure costs only itself."""

import os
import pickle
import re
import signal
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import tilery
from support.programs import start_python
from support.tuning import QUICK, SLOW, doubling, tuned, wait_until, workers_of
from tilery.autotuner import AutoTuner, TuningError
from tilery.autotuner.measuring.station import Station
from tilery.autotuner.measuring.trial import Outcome
from tilery.drivers.c_compiler import find_c_compiler

X = np.arange(8, dtype=np.float32)


def test_each_kind_of_failure_is_reported_and_the_fastest_of_the_rest_wins(capsys):
    faults = ["raise", "huge", "crash", "hang", "wrong"]
    configs = [*({"fault": fault} for fault in faults), {"spin": SLOW}, {"spin": 1}, {"fault": "idle"}]
    kernel = tuned(configs, ref_prog=lambda x: x * 2, timeout=1.5)()
    assert kernel.get_tuner_result() == {
        "config": {"spin": 1},
        "latency": kernel.latency,
        "ref_latency": kernel.ref_latency,
    }
    assert kernel.latency > 0 and kernel.ref_latency > 0
    np.testing.assert_array_equal(kernel(X), X * 2)
    out, table = capsys.readouterr()
    assert out == ""
    for line in (
        "tuning doubling.*8/8",
        "spin=1 .*best",
        f"spin={SLOW} .*dropped early",
        "fault=raise .*ValueError: no such tile",
        "fault=huge .*failed: .*(memory|bytes)",
        "fault=crash .*crashed with SIGABRT",
        "fault=hang .*timeout of 1.5 s",
        "fault=wrong .*mismatch with the reference",
        "fault=idle .*mismatch with the reference",  # though its output's memory last held the answer
    ):
        assert re.search(line, table), table
    assert workers_of(os.getpid()) == []


def test_if_all_fail_one_error_lists_them_and_nothing_is_kept(records, without_worker):
    with pytest.raises(TuningError, match=r"(?s)fault=raise: ValueError.*fault=wrong: wrong result"):
        tuned([{"fault": "raise"}, {"fault": "wrong"}], "interpreter", ref_prog=lambda x: x * 2)()
    assert list(records.iterdir()) == []
    with pytest.raises(tilery.ArgumentError, match="unexpected keyword argument 'sise'"):
        tuned([{"spin": 0}, {"spin": 1}])(sise=3)


def test_the_object_form_tunes_on_the_interpreter_with_one_worker(monkeypatch):
    workers, start = set(), Station.start
    monkeypatch.setattr(Station, "start", lambda self: workers.add(worker := start(self)) or worker)
    configs = [{"spin": 1000}, {"spin": 0, "pass_configs": {"tl.disable_wgmma": True}}]
    result = (
        AutoTuner.from_kernel(kernel=lambda spin: doubling(8, spin), configs=configs)
        .set_compile_args(out_idx=[-1], target="interpreter", pass_configs={"tl.enable_fast_math": True})
        .set_profile_args(ref_prog=lambda x: x + x, backend="event", cache_input_tensors=True)
        .run(**QUICK)
    )
    assert result.config == result.kernel.config == configs[1]
    assert result.kernel.pass_configs == {"tl.enable_fast_math": True, "tl.disable_wgmma": True}
    assert (result.libcode, result.func) == (result.kernel.kernel_source, result.kernel.prim_func)
    assert pickle.loads(pickle.dumps(result.kernel)).latency == result.latency
    np.testing.assert_array_equal(result.kernel(X), X * 2)
    assert len(workers) == 1


@pytest.mark.parametrize("early_stop", [True, False])
def test_slow_candidates_are_dropped_but_noise_loses_no_winner(monkeypatch, without_worker, early_stop):
    latencies = {"9": [9.0], "1": [6.0, 1.0], "2": [1.6]}  # The winner's first time is noisy.
    spent_ms = dict.fromkeys(latencies, 0)

    def run(self, trial, inputs):
        name = re.search(r"T\.serial\((\d)\)|$", pickle.loads(trial.kernel).prim_func.script())[1] or "1"
        spent_ms[name] += trial.budget.rep_ms
        times = latencies[name]
        return Outcome("timed", times.pop(0) if len(times) > 1 and early_stop else times[-1]), None

    monkeypatch.setattr(Station, "run", run)
    configs = [{"spin": int(name)} for name in latencies]
    kernel = tuned(configs, "interpreter", rep=100, early_stop=early_stop)()
    assert (kernel.config, kernel.latency) == ({"spin": 1}, 1.0)
    assert spent_ms["9"] == (20 if early_stop else 100)
    assert spent_ms["1"] >= 100 and spent_ms["2"] >= 100


def test_tracing_that_never_ends_is_stopped(without_worker, capsys):
    def program(stuck):
        while stuck:
            time.sleep(0.01)
        return doubling()

    kernel = tuned([{"stuck": False}, {"stuck": True}], "interpreter", program, timeout=1)()
    assert kernel.config == {"stuck": False}
    assert "still tracing" in capsys.readouterr().err
    assert "tilery-tune" not in [thread.name for thread in threading.enumerate()]


def test_compilers_run_side_by_side_and_one_that_hangs_is_killed(
    tmp_path, monkeypatch, without_worker, capsys
):
    tilery.compile(doubling(), target="cpu")  # which builds the runtime
    script = tmp_path / "cc"
    script.write_text(
        textwrap.dedent(f"""\
            #!/bin/sh
            if grep -qs 7680 *.c *.h; then sleep 100 & echo $! > {tmp_path}/stuck; wait; fi
            if grep -qs 8960 *.c *.h; then
                until [ -s {tmp_path}/stuck ]; do sleep 0.01; done
                kill -0 $(cat {tmp_path}/stuck) || exit 1
            fi
            exec {" ".join(find_c_compiler().command)} "$@"
        """)
    )
    script.chmod(0o700)
    monkeypatch.setenv("TILERY_CC", str(script))
    monkeypatch.setattr("tilery.autotuner.building.usable_cores", lambda: 2)
    monkeypatch.setattr("tilery.autotuner.options._LEAST_COMPILE_SECONDS", 3)
    assert tuned([{"size": 7680}, {"size": 8960}], timeout=1)().config == {"size": 8960}
    assert "still compiling" in capsys.readouterr().err
    sleeper = (tmp_path / "stuck").read_text().strip()
    assert os.popen(f"ps -o stat= -p {sleeper}").read().strip()[:1] in ("", "Z")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_worker_never_outlives_its_parent(records, how):
    process = start_python("""
        import signal
        from support.tuning import tuned
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tuned([{"spin": 0}, {"fault": "hang"}])()
    """)
    try:
        wait_until(lambda: list(records.glob("*.unfinished.json")))
        assert workers_of(process.pid)
        process.send_signal(how)
        process.communicate(timeout=30)
        wait_until(lambda: not workers_of(process.pid), seconds=10)
    finally:
        process.kill()
    assert list(records.glob("*.unfinished.json"))


def test_a_worker_that_cannot_start_is_no_candidate_s_fault(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(tilery.TileryError, match="worker process did not start"):
        tuned([{"spin": 0}], "interpreter")()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"configs": []}, "is empty"),
        ({"configs": {"spin": [1, 2]}}, "list of dicts"),
        ({"configs": [1]}, "holds 1"),
        ({"rep": -1}, "rep must be a number"),
        ({"timeout": "long"}, "timeout must be a number"),
        ({"ref_prog": 3}, "ref_prog must be a function"),
        ({"executor": object()}, "get_executor"),
        ({"do_not_specialize": ["sise"]}, "names sise"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(tilery.ArgumentError, match=message):
        tuned(**{"configs": [{"spin": 0}], **options})()
