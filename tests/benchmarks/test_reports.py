"""A report's file, its verdicts, its tables and its chart."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks import chart, goals, results, sections, tables
from benchmarks.results import SPEED, Report, ReportError, Result, Run, Section
from support.toolchains import require_module

MACHINE = {"processor": "A <chip> for $5 & $6", "threads": 2, "vector_bytes": 32}
PEER = "the faster of NumPy and PyTorch"


def run(**by_name):
    held = {name.replace("_", "."): section for name, section in by_name.items()}
    return Run("2030-01-01", {"numpy": "2.0"}, {"seconds": 1}, {"FMA": 1e11, "memory": 2e10}, held)


def matmuls(*ratios):
    shapes = "matmul 256x256x256", "matmul 4x4096x4096"
    facts = {"peer": PEER, "seconds": 0.5, "flops": 10, "bound": "FMA", "share": 0.25}
    return Section(
        [Result(shape, ratio, SPEED, **facts) for shape, ratio in zip(shapes, ratios, strict=True)]
    )


def verdicts_of(**by_name):
    return {each.work: each for each in goals.verdicts(Report(MACHINE, [run(**by_name)]))}


def test_a_report_survives_its_file(tmp_path):
    report = Report(
        MACHINE, [run(ops_matmul=matmuls(0.5, 8)), run(ops_rows=Section([], {"PyTorch": "absent"}, "no"))]
    )
    results.write(report, goals.verdicts(report), tmp_path / "speed.json")
    assert results.read(tmp_path / "speed.json") == report


@pytest.mark.parametrize(
    "text, message",
    [("{", "no benchmark report"), ("[]", "no benchmark report"), ('{"format": 1}', "machine"),
     ('{"format": 2}', "has the format 2, but this reads 1")],
)  # fmt: skip
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "speed.json").write_text(text)
    with pytest.raises(ReportError, match=message):
        results.read(tmp_path / "speed.json")


def test_a_run_replaces_only_its_own_sections():
    report = Report(MACHINE, [run(a=matmuls(1, 1), b=matmuls(2, 2)), run(c=matmuls(3, 3))])
    report = report.updated(run(b=matmuls(4, 4), c=matmuls(5, 5)))
    assert report.sections == {"a": matmuls(1, 1), "b": matmuls(4, 4), "c": matmuls(5, 5)}
    assert [[*each.sections] for each in report.runs] == [["a"], ["b", "c"]]


def test_every_goal_has_a_section_that_runs_by_default():
    assert {goal.section for group in goals.GOALS.values() for goal in group} <= sections.select([]).keys()


def test_the_mean_the_slowest_and_one_shape_are_judged_apart():
    verdicts = verdicts_of(ops_matmul=matmuls(0.72, 2.0))
    judged = [
        verdicts[work] for work in ("matmul, geometric mean", "matmul, slowest shape", "matmul of 4 rows")
    ]
    assert [each.value for each in judged] == pytest.approx([1.2, 0.72, 2])
    assert [each.is_met for each in judged] == [True, False, True]
    assert verdicts["softmax"].is_met is None


@pytest.mark.parametrize("size, is_met", [(1.29, True), (1.3, False)])
def test_memory_must_stay_under_its_goal(size, is_met):
    section = Section([Result("memory", size, "size", "int4"), Result("memory", 9, "size", "int8")])
    assert verdicts_of(model_memory=section)["memory while decoding, int4"].is_met is is_met


def test_a_verdict_says_what_weakens_it():
    crowded = [replace(each, was_crowded=True) for each in matmuls(2, 2).results]
    verdicts = verdicts_of(
        ops_matmul=Section(crowded, {"PyTorch": "absent"}), ops_rows=Section(failure="it is off")
    )
    table = tables.of_verdicts(verdicts.values())
    assert "| 2.00 | at least 2.0 | met, on a crowded machine without PyTorch |" in table
    assert "| softmax |  |  | at least 1.5 | **missed**, it is off |" in table
    assert "| SDDMM |  |  | at least 1.3 | not measured |" in table


def test_inputs_of_one_kind_share_a_cell():
    spmv = [
        Result("SpMV", value, SPEED, kind, peer="SciPy")
        for kind, value in [("real", 1), ("real", 4), ("big", 3)]
    ]
    add = [Result("add", 5, SPEED, "big", peer="SciPy", bound="memory", share=0.5)]
    (table,) = tables.of_sections({"sparse.spmv": Section(spmv), "sparse.add": Section(add)})
    assert table.splitlines()[2:] == [
        "| work | peer | real | big |",
        "|---|---|---|---|",
        "| SpMV | SciPy | 2.00 | 3.00 |",
        "| add | SciPy |  | 5.00 (50% of memory) |",
    ]


def test_the_chart_shows_what_was_measured_and_is_always_the_same(tmp_path):
    require_module("matplotlib")
    first, second = tmp_path / "first.svg", tmp_path / "second.svg"
    for path in (first, second):
        chart.draw(Report(MACHINE, [run(ops_matmul=matmuls(0.5, 32))]), path)
    assert first.read_bytes() == second.read_bytes()
    words = {each.text for each in ElementTree.parse(first).findall(".//{*}text")}
    assert {"matmul of 4 rows", "32.00", "4.00", "A <chip> for $5 & $6, 2 threads"} <= words
    assert not {"softmax", "Sparse kernels"} & words
