"""Checking and racing, with a stand-in for the clock's results."""

import numpy as np
import pytest

from benchmarks import machine, peaks, timing
from benchmarks.bench import Bench, Missing, Options, WrongResult
from benchmarks.results import COST, SECONDS, Result
from benchmarks.timing import Turn

RIGHT = np.arange(6.0).reshape(2, 3)


def right():
    return RIGHT


@pytest.fixture
def bench():
    return Bench(Options())


@pytest.fixture
def turns(monkeypatch):
    """Each contender's turns by name. One that is timed without any raises KeyError."""
    table = {}
    monkeypatch.setattr(
        timing, "take_turns", lambda contenders, _: {name: table[name] for name in contenders}
    )
    return table


def calm(*seconds):
    return [Turn(each, False) for each in seconds]


@pytest.mark.parametrize(
    "wrong", [RIGHT + 0.01, np.where(RIGHT == 1, np.nan, RIGHT), RIGHT + np.inf, RIGHT[None], RIGHT.T]
)
@pytest.mark.parametrize("culprit", ["ours", "other peer"])
def test_a_wrong_result_is_refused_before_timing(bench, turns, wrong, culprit):
    functions = {"ours": right, "other peer": right} | {culprit: lambda: wrong}
    with pytest.raises(WrongResult, match=f"sum, {culprit} "):
        bench.race("sum", {"ours": functions.pop("ours")}, {"peer": right}, functions)
    assert not bench.section.results


def test_a_peer_that_shares_its_output_with_ours_cannot_hide_an_error(bench, turns):
    out = np.zeros(3)

    def fill(value):
        out[:] = value
        return out

    with pytest.raises(WrongResult):
        bench.race("fill", {"": lambda: fill(2)}, {"peer": lambda: fill(1)})


def test_a_tolerance_holds_only_for_its_own_contender(bench, turns):
    ours = dict.fromkeys(("half", "single"), lambda: RIGHT + 0.01)
    with pytest.raises(WrongResult, match="single"):
        bench.race("sum", ours, expected=RIGHT, tolerance={"half": 0.01, None: 1e-4})


def test_checking_alone_times_nothing(turns):
    bench = Bench(Options(is_timing=False))
    bench.race("sum", {"": right}, {"peer": right})
    assert not bench.section.results


def test_the_best_turn_of_the_fastest_peer_in_each_group_counts(bench, turns):
    turns |= {"": calm(4, 2, 2), "A": calm(9, 9, 9), "B": calm(6, 8, 10), "C": calm(1, 1, 1)}
    bench.race("sum", {"": right}, {"A": right, "B": right}, {}, {"C": right})
    first, second = bench.section.results
    assert (first.value, first.median_of_rounds) == (3, 4)
    assert (first.peer, first.fastest_peer) == ("the faster of A and B", "B")
    assert (second.value, second.peer) == (0.5, "C")


def test_a_cost_is_the_inverse_and_a_lone_contender_gives_seconds(bench, turns):
    turns |= {"": calm(2), "A": calm(8)}
    bench.race("sum", {"": right}, {"A": right}, unit=COST)
    bench.race("sum", {"": right}, expected=RIGHT)
    assert [(each.value, each.unit) for each in bench.section.results] == [(0.25, COST), (2, SECONDS)]


@pytest.mark.parametrize("was_crowded_again", [True, False])
def test_a_peer_that_never_had_the_cores_is_flagged(bench, turns, was_crowded_again):
    turns |= {"": calm(1, 1), "A": calm(2, 2), "B": [Turn(9, True), Turn(9, was_crowded_again)]}
    bench.race("sum", {"": right}, {"A": right, "B": right})
    assert bench.section.results[0].was_crowded == was_crowded_again


def test_contenders_take_turns_in_a_changing_order():
    calls = []
    turns = timing.take_turns({name: lambda name=name: calls.append(name) for name in "abc"}, seconds=0)
    assert [name for name, last in zip(calls, [None, *calls], strict=False) if name != last] == [*"abcbca"]
    assert [len(each) for each in turns.values()] == [2, 2, 2]


def test_a_missing_library_is_named(bench):
    assert bench.optional("no_such_peer") is None
    assert bench.section.skipped == {"no_such_peer": "not installed"}
    with pytest.raises(Missing, match="no_such_peer"):
        bench.require("no_such_peer")


@pytest.mark.parametrize("flops, size, bound, share", [(100, 2, "FMA", 0.5), (100, 15, "memory", 0.75)])
def test_the_share_is_of_the_peak_that_takes_longer(flops, size, bound, share):
    result = Result("sum", 2, SECONDS, seconds=2, flops=flops, bytes=size)
    result = peaks.with_share(result, {"FMA": 100, "memory": 10})
    assert (result.bound, result.share) == (bound, share)


def test_the_last_level_cache_counts_each_instance_once(tmp_path):
    assert machine.last_level_cache_bytes(tmp_path) is None
    for cpu in range(4):
        for index, facts in enumerate([(2, cpu, "2048K"), (3, ("0-1", "2-3")[cpu // 2], "32768K")]):
            folder = tmp_path / f"cpu{cpu}/cache/index{index}"
            folder.mkdir(parents=True)
            for name, fact in zip(("level", "shared_cpu_list", "size"), facts, strict=True):
                (folder / name).write_text(f"{fact}\n")
    assert machine.last_level_cache_bytes(tmp_path) == 64 << 20
