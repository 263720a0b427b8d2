import pickle

import numpy as np
import pytest

import tilery
from support import programs
from tilery.kernel import pickling
from tilery.targets import cpu

ONES = np.ones(8, np.float32)


@pytest.mark.parametrize("target", ["interpreter", "cpu"], indirect=True)
def test_a_kernel_arrives_with_its_tuned_values_and_needs_no_compiler(target, monkeypatch):
    for _ in ("fresh", "cached"):
        kernel = tilery.compile(programs.scale(), [1])
        kernel.config, kernel.latency = {"block": 64}, 0.5
        data = pickle.dumps(kernel)
    monkeypatch.setattr(pickling, "compile_cached", None)
    arrived = pickle.loads(data)
    assert (arrived.config, arrived.latency, arrived.ref_latency) == ({"block": 64}, 0.5, None)
    assert arrived(ONES)[7] == 2 and arrived.definition.body.script() == kernel.definition.body.script()


@pytest.mark.parametrize("is_edited", [False, True])
def test_one_built_for_another_cpu_is_rebuilt_on_arrival(monkeypatch, is_edited):
    kernel = tilery.compile(programs.scale(block=1), [1], target="cpu")
    if is_edited:
        kernel = kernel.with_source(kernel.kernel_source.replace("2.0f", "3.0f"))
    kernel.config = {"block": 64}
    data = pickle.dumps(kernel)
    monkeypatch.setattr(cpu, "host_features", frozenset)
    arrived = pickle.loads(data)
    assert arrived.artifact.cpu.features == frozenset() and not arrived.from_cache
    assert (arrived(ONES)[7], arrived.config, arrived.target) == (2 + is_edited, {"block": 64}, "cpu")


def test_instructions_that_the_target_names_give_way_to_this_processor(monkeypatch):
    isa = "neon" if tilery.Target("cpu").arch == "aarch64" else "avx2"
    data = pickle.dumps(tilery.compile(programs.scale(), [1], target=f"cpu -isa={isa}"))
    monkeypatch.setattr(cpu, "host_features", frozenset)
    assert pickle.loads(data)(ONES)[7] == 2


def test_a_loaded_export_stays_one(tmp_path):
    loaded = tilery.load(tilery.compile(programs.scale(), [1], target="cpu").export(tmp_path))
    arrived = pickle.loads(pickle.dumps(loaded))
    assert arrived.artifact.is_exported and arrived(ONES)[7] == 2
