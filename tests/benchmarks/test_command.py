"""`python -m benchmarks`."""

import json
import sys

import numpy as np
import pytest

from benchmarks import ROOT, machine, peaks, results, sections, timing
from benchmarks.__main__ import main
from support.toolchains import require_module


def one():
    return np.ones(1)


@pytest.fixture
def catalogue(monkeypatch):
    """Tiny sections in place of the real ones, and peaks and times that are made up."""
    require_module("matplotlib")
    chosen = {
        "ops.rows": lambda bench: bench.race("softmax 1x1", {"": one}, {"peer": one}, bytes=5),
        "ops.linear": lambda bench: bench.require("no_such_peer"),
        "sparse.add": lambda bench: bench.race("sum", {"": one}, {"peer": one}),
    }
    times = {"": [timing.Turn(1.0, False)], "peer": [timing.Turn(2.0, False)]}
    monkeypatch.setattr(sections, "catalogue", lambda: chosen)
    monkeypatch.setattr(peaks, "measure", lambda options: {"FMA": 100.0, "memory": 10.0})
    monkeypatch.setattr(timing, "take_turns", lambda contenders, seconds: times)
    return chosen


@pytest.fixture
def path(tmp_path):
    return tmp_path / "speed.json"


def test_a_run_writes_the_figures_the_chart_and_the_tables(catalogue, path, capsys):
    assert main([f"--json={path}"]) == 0
    output, text, chart = capsys.readouterr().out, path.read_text(), path.with_suffix(".svg").read_bytes()
    assert "| softmax 1x1 | peer | 2.00 (50% of memory) |" in output
    assert "| softmax | peer | 2.00 | at least 1.5 | met |" in output
    assert "Skipped in ops.linear: no_such_peer (not installed)." in output
    content = json.loads(text)
    assert content["format"] == 1 and content["runs"][0]["versions"]["numpy"] == np.__version__
    assert {"work": "softmax", "goal": "at least 1.5", "peer": "peer", "value": 2, "is_met": True} in content[
        "goals"
    ]
    assert not any(str(each) in text for each in (ROOT, path.parent, sys.prefix, '"/'))

    path.with_suffix(".svg").unlink()
    catalogue |= dict.fromkeys(catalogue)  # Nothing can be measured now.
    assert main(["--redraw", f"--json={path}"]) == 0
    assert (capsys.readouterr().out, path.with_suffix(".svg").read_bytes()) == (output, chart)


def test_a_wrong_section_loses_its_figures_and_the_others_keep_theirs(catalogue, path):
    main([f"--json={path}"])
    catalogue["sparse.add"] = lambda bench: bench.race("sum", {"": lambda: 2 * one()}, {"peer": one})
    assert main(["sparse", f"--json={path}"]) == 1
    held = results.read(path).sections
    assert held["sparse.add"] == results.Section(failure="sum is off by 1, where 0.0001 is allowed")
    assert held["ops.rows"].results[0].value == 2


def test_figures_of_two_machines_are_never_mixed(catalogue, path, monkeypatch, capsys):
    main([f"--json={path}"])
    other = machine.describe() | {"processor": "another"}
    monkeypatch.setattr(machine, "describe", lambda: other)
    main(["sparse.add", f"--json={path}"])
    assert [*results.read(path).sections] == ["sparse.add"]
    assert "is from another machine" in capsys.readouterr().err


def test_a_real_section_is_checked_and_nothing_is_written(path, capsys):
    assert main(["--check", "sparse.add", "--entries=1000", f"--json={path}"]) == 0
    captured = capsys.readouterr()
    assert "checked: addition, power-law + shifted" in captured.err
    assert "Skipped in sparse.add: real matrices (--data was not given)." in captured.out
    assert not [*path.parent.iterdir()]


def test_a_name_picks_a_section_or_its_module():
    assert [*sections.select(["ops.rows", "overhead"])] == ["ops.rows", "overhead.calls", "overhead.imports"]
    assert sections.catalogue().keys() - sections.select([]).keys() == sections.select(["tilelang"]).keys()


@pytest.mark.parametrize(
    "argument, message",
    [("ops.nothing", "there is no section ops.nothing"), ("--seconds=nan", "positive float"),
     ("--data=/no/such/folder", "--data must be a folder"), ("--json=speed.svg", "--json must end in .json")],
)  # fmt: skip
def test_a_bad_argument_is_named(argument, message, capsys):
    with pytest.raises(SystemExit):
        main([argument])
    assert message in capsys.readouterr().err
