import itertools

import pytest

import tilery
from tilery.profiler import bench, clocks, do_bench


@pytest.fixture
def work(monkeypatch):
    """A function whose n-th call takes n ms on a clock that nothing else moves."""
    calls, now = itertools.count(1), [0.0]
    for module in (bench, clocks):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])

    def call():
        now[0] += next(calls) / 1000

    return call


@pytest.mark.parametrize("mode, expected", [("min", 3), ("max", 6), ("mean", 4.5), ("median", 4.5)])
def test_counts_fix_the_calls_and_warmup_is_not_timed(work, mode, expected):
    assert do_bench(work, _n_warmup=2, _n_repeat=4, return_mode=mode) == pytest.approx(expected)


def test_budgets_are_in_milliseconds(work):
    assert do_bench(work, warmup=5, rep=14, quantiles=[0, 1]) == pytest.approx([4, 6])


def test_a_zero_budget_still_warms_up_and_times_once(work):
    assert do_bench(work, warmup=0, rep=0, backend="cupti", quantiles=[0.5]) == pytest.approx(2)


@pytest.mark.parametrize("options", [{"return_mode": "average"}, {"quantiles": [50]}])
def test_bad_options_are_refused_before_anything_runs(options):
    with pytest.raises(tilery.ArgumentError, match=next(iter(options))):
        do_bench(pytest.fail, **options)
