"""What a search submits to an executor. A task times on one machine, and compares only that kind's times."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilery.autotuner.measuring.snapshot import Snapshot
from tilery.autotuner.measuring.station import station_for
from tilery.autotuner.measuring.trial import Budget, Outcome, Results, Trial
from tilery.cache import machine_fingerprint
from tilery.targets import Target

# The play-off's rounds: how many times the best latency a candidate may have, and how many take part. The
# first is wide, to win back a candidate that a burst of noise met. Each has a share of the time budget.
_ROUNDS = ((10, None), (1.5, 8), (1.2, 4))
_ROUND_SHARE = 0.25


@dataclass(frozen=True, slots=True)
class Entrant:
    kernel: bytes = field(repr=False)  # pickled
    inputs: Snapshot


@dataclass(frozen=True, slots=True)
class Task:
    search: str
    target: Target
    entrants: Mapping[str, Entrant]
    known: Mapping[str, Mapping[str, Outcome]]  # by kind of machine, and then by candidate
    budget: Budget
    drop_factor: float
    wants_results: bool
    is_final: bool = False


@dataclass(frozen=True, slots=True)
class Answer:
    machine: str
    outcomes: Mapping[str, Outcome]
    results: Mapping[str, Results]


def perform(task: Task) -> Answer:
    """Try each entrant that this kind of machine has not. The final task then decides between them all."""
    machine = machine_fingerprint(task.target)
    station = station_for(task.search)
    table = dict(task.known.get(machine, {}))
    results = {}

    def attempt(name: str, budget: Budget, wants_results: bool) -> Outcome:
        entrant = task.entrants[name]
        trial = Trial(entrant.kernel, budget, task.drop_factor * best_latency(table), wants_results)
        outcome, produced = station.run(trial, entrant.inputs)
        if produced is not None:
            results[name] = produced
        return outcome

    for name in task.entrants:
        if name not in table:
            table[name] = attempt(name, task.budget, task.wants_results)
    brief = task.budget._replace(
        warmup_ms=task.budget.warmup_ms * _ROUND_SHARE, rep_ms=task.budget.rep_ms * _ROUND_SHARE
    )
    for factor, count in _ROUNDS if task.is_final else ():
        limit_ms = factor * best_latency(table)
        close = [name for name in ranking(table) if name in task.entrants and _ms(table[name]) <= limit_ms]
        for name in close[:count] if len(close) > 1 else ():
            table[name] = _merged(table[name], attempt(name, brief, False))
    return Answer(machine, {name: table[name] for name in task.entrants}, results)


def ranking(table: Mapping[str, Outcome]) -> list[str]:
    """The candidates that ran, the fastest first."""
    return sorted((name for name in table if _ms(table[name]) < math.inf), key=lambda name: _ms(table[name]))


def best_latency(table: Mapping[str, Outcome]) -> float:
    return min(map(_ms, table.values()), default=math.inf)


def _ms(outcome: Outcome) -> float:
    return math.inf if outcome.latency_ms is None else outcome.latency_ms


def _merged(earlier: Outcome, later: Outcome) -> Outcome:
    """A failure stands. Otherwise the lower median is the one that met less noise."""
    if later.latency_ms is None:
        return later
    status = "timed" if "timed" in (earlier.status, later.status) else later.status
    return Outcome(status, min(_ms(earlier), _ms(later)))
