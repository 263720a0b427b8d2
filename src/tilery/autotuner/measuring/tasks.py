"""What a search submits to an executor. A task times on one machine, and compares only that kind's times."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilery.autotuner.measuring.snapshot import Snapshot
from tilery.autotuner.measuring.station import station_for
from tilery.autotuner.measuring.trial import Budget, Outcome, Results, Trial
from tilery.cache import machine_fingerprint
from tilery.errors import TargetError
from tilery.targets import Target

# The play-off's rounds: how many times the best latency a candidate may have, and how many take part.
_ROUNDS = ((1.5, 8), (1.2, 4))
_ROUND_SHARE = 0.25
_PROBE_SHARE = 0.1


class Stage(enum.Enum):
    PROBING = "probing"  # a brief timing, after which a candidate counts as dropped until it is timed
    TIMING = "timing"
    FINAL = "playing off"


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
    stage: Stage


@dataclass(frozen=True, slots=True)
class Answer:
    machine: str
    outcomes: Mapping[str, Outcome]
    results: Mapping[str, Results]


def perform(task: Task) -> Answer:
    """An entrant's results come back from its first run on each kind of machine."""
    if task.target.kind == "cpu" and not task.target.cpu.runs_here:
        raise TargetError(
            f"cannot tune for {task.target} on a processor that does not run it",
            hint='tune for "cpu", or pass an executor whose machines have those instructions',
        )
    machine = machine_fingerprint(task.target)
    station = station_for(task.search)
    table = dict(task.known.get(machine, {}))
    results = {}

    def attempt(name: str, share: float) -> None:
        entrant, limit_ms = task.entrants[name], task.drop_factor * best_latency(table)
        wants_results = task.wants_results and name not in table
        trial = Trial(entrant.kernel, task.budget.share(share), limit_ms, wants_results)
        outcome, produced = station.run(trial, entrant.inputs)
        if produced is not None:
            results[name] = produced
        if task.stage is Stage.PROBING and outcome.status == "timed":
            outcome = outcome._replace(status="dropped")
        table[name] = merged(table.get(name), outcome)

    for name in task.entrants:
        if task.stage is not Stage.FINAL or name not in table:
            attempt(name, _PROBE_SHARE if task.stage is Stage.PROBING else 1)
    for factor, count in _ROUNDS if task.stage is Stage.FINAL else ():
        close = [name for name in within(factor, table) if name in task.entrants]
        for name in close[:count] if len(close) > 1 else ():
            attempt(name, _ROUND_SHARE)
    return Answer(machine, {name: table[name] for name in task.entrants}, results)


def within(factor: float, table: Mapping[str, Outcome]) -> list[str]:
    """The candidates that take at most `factor` times as long as the best, the fastest first."""
    limit_ms = factor * best_latency(table)
    return [name for name in ranking(table) if not _ms(table[name]) > limit_ms]


def ranking(table: Mapping[str, Outcome]) -> list[str]:
    """The candidates that ran, the fastest first."""
    return sorted((name for name in table if _ms(table[name]) < math.inf), key=lambda name: _ms(table[name]))


def best_latency(table: Mapping[str, Outcome]) -> float:
    return min(map(_ms, table.values()), default=math.inf)


def _ms(outcome: Outcome) -> float:
    return math.inf if outcome.latency_ms is None else outcome.latency_ms


def merged(earlier: Outcome | None, later: Outcome) -> Outcome:
    """A failure stands. Otherwise the lower median is the truer, since noise only adds time."""
    if earlier is None or later.latency_ms is None:
        return later
    status = "timed" if "timed" in (earlier.status, later.status) else later.status
    return Outcome(status, min(_ms(earlier), _ms(later)))
