"""Candidates can be timed through any executor, and unlike machines are never compared."""

import itertools
import json
import multiprocessing
import os
import pickle
import re
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tilery
from support.toolchains import require_module
from support.tuning import QUICK, SLOW, doubling, tuned, workers_of
from tilery import settings
from tilery.autotuner import AutoTuner
from tilery.autotuner.measuring.station import Station
from tilery.autotuner.measuring.trial import Outcome
from tilery.cache import machine_fingerprint

CONFIGS = [{"spin": SLOW}, {"fault": "wrong"}, {"fault": "crash"}, {"spin": 1}]
X = np.arange(8, dtype=np.float32)


def spawning_pool(count):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, spawning_pool])
def test_a_pool_times_the_candidates(pool):
    with pool(2) as executor:
        tuner = AutoTuner(doubling, CONFIGS, executor=executor).set_compile_args(-1, "cpu")
        assert tuner.set_profile_args(ref_prog=lambda x: x * 2).run(**QUICK).config == {"spin": 1}
    assert tuner.run().config == {"spin": 1}  # by the record, since the pool is gone
    assert workers_of(os.getpid()) == []


def test_a_dask_cluster_tunes_and_runs_kernels(trials, tmp_path):
    distributed = require_module("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        kernel = tuned(CONFIGS, ref_prog=lambda x: x * 2, executor=client.get_executor())()
        assert kernel.config == {"spin": 1}
        assert trials == []
        np.testing.assert_array_equal(client.submit(kernel, X).result(), X * 2)
        assert client.submit(getattr, kernel, "config").result() == {"spin": 1}

        isa = "neon" if kernel.target.cpu.arch == "x86_64" else "avx2"
        foreign = tilery.compile(doubling(), out_idx=-1, target=f"cpu -isa={isa}")
        np.testing.assert_array_equal(client.submit(foreign, X).result(), X * 2)


class Cluster(Executor):
    """Deals tasks out to machines that differ in their threads, and on which `latencies` are measured."""

    def __init__(self, monkeypatch, latencies, order):
        self.latencies, self.order = latencies, itertools.cycle(order)
        monkeypatch.setattr(Station, "run", lambda _, trial, inputs: self.measure(trial))
        monkeypatch.setattr(Station, "start", lambda _: None)
        monkeypatch.setenv("TILERY_NUM_THREADS", "1")

    def measure(self, trial):
        spin = re.search(r"T\.serial\((\d)\)", pickle.loads(trial.kernel).prim_func.script())[1]
        return Outcome("timed", self.latencies[settings.num_threads()][int(spin)]), None

    def submit(self, function, /, *args):
        future = Future()
        with pytest.MonkeyPatch.context() as machine:
            machine.setenv("TILERY_NUM_THREADS", str(next(self.order)))
            future.set_result(function(*pickle.loads(pickle.dumps(args))))
        return future


@pytest.mark.parametrize("order", [(1, 2), (2, 1), (2, 2, 1), (2,)])
def test_times_of_unlike_machines_are_never_compared(records, monkeypatch, order):
    # The caller's kind, with one thread, is far slower, and prefers another config.
    latencies = {1: {2: 300, 3: 100, 4: 900}, 2: {2: 1, 3: 50, 4: 3}}
    configs = [{"spin": spin} for spin in (2, 3, 4)]
    cluster = Cluster(monkeypatch, latencies, order)
    kernel = tuned(configs, "interpreter", executor=cluster)()
    threads = min(order)
    (record,) = (json.loads(path.read_text()) for path in records.iterdir())
    assert [row["latency_ms"] for row in record["candidates"].values()] == list(latencies[threads].values())
    assert kernel.latency == min(latencies[threads].values())
    assert (record["machine"] == machine_fingerprint("interpreter")) == (threads == 1)
    assert tuned(configs, "interpreter")().config == {"spin": 3}
