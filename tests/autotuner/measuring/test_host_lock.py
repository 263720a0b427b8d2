import threading

import pytest

from tilery.autotuner.measuring import host_lock


@pytest.mark.parametrize(
    "first, second, overlap",
    [
        ("timing", "timing", False),
        ("timing", "working", False),
        ("working", "timing", False),
        ("working", "working", True),
    ],
)
def test_nothing_runs_beside_a_timing(tmp_path, monkeypatch, first, second, overlap):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    entered = threading.Event()

    def enter():
        with getattr(host_lock, second)():
            entered.set()

    with getattr(host_lock, first)():
        threading.Thread(target=enter).start()
        assert entered.wait(10 if overlap else 0.1) == overlap
    assert entered.wait(10)
