import contextlib
import shutil

import pytest

from tilery import settings
from tilery.autotuner.measuring.station import Station


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    """An empty folder of tuning records, in a cache that has the runtime library already."""
    with contextlib.suppress(OSError):
        shutil.copytree(settings.cache_dir() / "runtime", tmp_path / "cache" / "runtime")
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tuning"


@pytest.fixture
def trials(monkeypatch):
    """Every trial that this process starts."""
    started, run = [], Station.run

    def watched(self, trial, inputs):
        started.append(trial)
        return run(self, trial, inputs)

    monkeypatch.setattr(Station, "run", watched)
    return started


@pytest.fixture
def without_worker(monkeypatch, trials):
    """As `trials`, but they run in this process, which spares tests of the records a worker's start."""
    from tilery.autotuner.measuring import trial as module

    def run(self, trial, inputs):
        trials.append(trial)
        return module.run_trial(trial, inputs)

    monkeypatch.setattr(Station, "run", run)
    monkeypatch.setattr(Station, "start", lambda self: None)
    monkeypatch.setattr(module, "_alarm", lambda seconds: None)
    return trials
