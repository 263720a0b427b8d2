import runpy
from pathlib import Path

import pytest

TUNED = """\
import tilery
import tilery.language as T
from support.tuning import doubling


@tilery.autotune(configs=[{"spin": 900}, {"spin": 2}, {"spin": 0, "fault": "raise"}], warmup=1, rep=4)
@tilery.jit(out_idx=-1, target="interpreter")
def double(size, spin, fault=None):
    return doubling(size, spin, fault)
"""


@pytest.fixture
def tune(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    Path("tuned.py").write_text(TUNED)
    return cli


def test_the_record_serves_the_program_and_the_other_commands(tune, capsys):
    report = tune("tune tuned.py size=4")
    assert "best: spin=2 (" in report and "ValueError: no such tile" in report
    again = tune("tune tuned.py size=4 --json")
    assert (again["from_record"], again["config"]) == (True, {"spin": 2})
    assert [each["status"] for each in again["candidates"]] == ["dropped", "timed", "failed"]
    assert runpy.run_path("tuned.py")["double"](4).latency == again["latency_ms"]
    assert "T.serial(2)" in tune("show tuned.py size=4 --stage ir")
    assert "needs a value for spin" in tune("show tuned.py size=5", status=2)
    assert tune("cache clear --tuning") and list(Path("cache/tuning").iterdir()) == []


def test_candidates_come_from_the_command_line(tune):
    report = tune("tune kernels.py:eager M=4 N=3 rows=1,2,0 --check --target interpreter --json")
    assert [each["config"] for each in report["candidates"]] == [{"rows": 1}, {"rows": 2}, {"rows": 0}]
    assert report["config"]["rows"] in (1, 2) and report["candidates"][2]["reason"]
    assert report["assumed"] == {"step": 1}


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("kernels.py:factory size=4", 2, "no argument has several values"),
        ("kernels.py:bare n=1,2", 2, "no compile-time arguments"),
        ("kernels.py:eager step=1,2", 2, "step is chosen at run time"),
        ("kernels.py:factory size=4 fator=1,2", 2, "did you mean factor"),
        ("kernels.py:factory size=4 factor=1,", 2, "cannot read factor=1,"),
        ("tuned.py", 2, "needs a value for size"),
        ("tuned.py size=4 fault=raise", 1, "every config of double failed"),
    ],
)
def test_a_mistake_is_a_message(tune, line, status, message):
    assert message in tune(f"tune {line}", status=status)
