"""The search: compile every candidate, probe each, time the promising, and let the closest play off."""

from __future__ import annotations

import collections
import contextlib
import math
import pickle
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import NamedTuple

from tilery.autotuner.configs import config_text
from tilery.autotuner.measuring.station import home_station
from tilery.autotuner.measuring.tasks import Answer, Entrant, Stage, Task, perform, ranking, within
from tilery.autotuner.measuring.trial import Budget, Outcome
from tilery.autotuner.problem import Candidate, Problem
from tilery.autotuner.records import Record, Records, Row
from tilery.autotuner.reference import Reference
from tilery.autotuner.report import ShowProgress
from tilery.autotuner.workload import Workload
from tilery.cache import machine_fingerprint
from tilery.errors import ArgumentError

# Each task that waits in an executor holds a copy of the inputs.
_MAX_TASKS = 32
# A probe may have met a burst of noise. Candidates within this factor of the best get another, later.
_SECOND_LOOK_FACTOR = 10
# How often the play-off is submitted, in the hope of a machine like the caller's.
_FINAL_TRIES = 3


class _Runner(NamedTuple):
    entrant: Entrant
    reference: Reference | None


class Search:
    def __init__(self, problem: Problem, records: Records, basis: str, show: ShowProgress) -> None:
        self._problem, self._options = problem, problem.options
        self._records, self._basis, self._show = records, basis, show
        self._token = uuid.uuid4().hex
        self._home = machine_fingerprint(problem.target)
        self._runners: dict[str, _Runner] = {}
        # A failure counts everywhere. Times are kept apart by the kind of machine.
        self._failures: dict[str, Outcome] = {}
        self._tables: dict[str, dict[str, Outcome]] = collections.defaultdict(dict)

    def run(self, machines: Iterable[str]) -> Record:
        """`machines` are the kinds whose unfinished records it takes up."""
        problem = self._problem
        self._show("tracing", 0, len(problem.candidates))
        problem.trace(problem.candidates)
        for each in machines:
            self._resume(self._records.load(each, is_finished=False))
        with home_station(self._token) as station:
            if self._options.executor is None:
                station.start()  # It is ready by the time the compilers are done.
            self._compile()
            self._enter()
            self._race()
            machine = self._play_off()
        for each in self._tables:
            self._records.discard_unfinished(each)
        if machine is None:
            raise problem.failure(self._failures)
        record = self._record(machine)
        winner = ranking(record.outcomes)[0]
        reference = self._runners[winner].reference
        ref_latency_ms = reference.latency_ms() if reference and machine == self._home else None
        record = replace(record, winner=winner, ref_latency_ms=ref_latency_ms)
        self._records.save(record)
        self._show("done", len(problem.candidates), len(problem.candidates))
        return record

    def _resume(self, record: Record | None) -> None:
        if record is None or record.basis != self._basis:
            return
        table = self._tables[record.machine]
        for candidate in self._problem.candidates:
            row = record.rows.get(candidate.name)
            if row is not None and row.program is not None and row.program == candidate.program:
                (self._failures if row.outcome.latency_ms is None else table)[candidate.name] = row.outcome

    def _compile(self) -> None:
        pending = [
            each for each in self._problem.candidates if not (each.error or each.name in self._failures)
        ]
        self._show("compiling", 0, len(pending))
        with contextlib.closing(self._problem.compile(pending)) as compiled:
            for done, _ in enumerate(compiled, 1):
                self._show("compiling", done, len(pending))

    def _enter(self) -> None:
        problem = self._problem
        groups: dict[Workload, list[Candidate]] = collections.defaultdict(list)
        for each in problem.candidates:
            if each.kernel is not None and each.name not in self._failures:
                func, positions = each.kernel.prim_func, each.kernel.artifact.plan.inputs
                try:
                    groups[problem.supply.workload(func, positions, problem.request.arguments)].append(each)
                except (ArgumentError, MemoryError) as error:
                    each.error = error
        for workload, members in groups.items():
            inputs, reference = workload.snapshot(), None
            if self._options.ref_prog is not None:
                plans = [each.kernel.artifact.plan for each in members if each.kernel]
                written = {
                    slot: plan.params[position].name
                    for plan in plans
                    for slot, position in enumerate(plan.inputs)
                    if position in plan.written
                }
                reference = Reference(self._options, workload, inputs, written, problem.target)
            for each in members:
                self._runners[each.name] = _Runner(Entrant(pickle.dumps(each.kernel), inputs), reference)

    def _race(self) -> None:
        tried = {name for table in self._tables.values() for name in table}
        untried = [name for name in self._runners if name not in tried]
        if not self._options.early_stop:
            self._try_each(untried, Stage.TIMING)
        else:
            self._try_each(untried, Stage.PROBING)
            self._try_each(self._only_probed(_SECOND_LOOK_FACTOR), Stage.PROBING)
        factor = self._options.early_stop_factor if self._options.early_stop else math.inf
        self._try_each(self._only_probed(factor), Stage.TIMING)

    def _only_probed(self, factor: float) -> list[str]:
        """Of the candidates within `factor` of the best on some kind of machine."""
        tables = self._tables.values()
        names = [
            name for table in tables for name in within(factor, table) if table[name].status == "dropped"
        ]
        return [name for name in dict.fromkeys(names) if name in self._runners]

    def _try_each(self, names: list[str], stage: Stage) -> None:
        waiting = collections.deque(names)
        running: set[Future[Answer]] = set()
        width = 1 if self._options.executor is None else _MAX_TASKS
        try:
            while waiting or running:
                self._show(stage.value, len(names) - len(waiting) - len(running), len(names))
                while waiting and len(running) < width:
                    running.add(self._submit([waiting.popleft()], stage))
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    running.remove(future)
                    self._accept(future.result())
        finally:
            for future in running:
                future.cancel()

    def _play_off(self) -> str | None:
        """One task settles the order on one machine. Gives its kind, or None if nobody is left."""
        machine = None
        for _ in range(_FINAL_TRIES):
            if names := [name for name in self._runners if name not in self._failures]:
                self._show(Stage.FINAL.value, len(self._runners), len(self._runners))
                answer = self._submit(names, Stage.FINAL).result()
                self._accept(answer)
                machine = answer.machine
            if machine == self._home or not self._tables.get(self._home):
                break
        return machine if self._runners.keys() - self._failures.keys() else None

    def _submit(self, names: list[str], stage: Stage) -> Future[Answer]:
        options = self._options
        task = Task(
            self._token,
            self._problem.target,
            {name: self._runners[name].entrant for name in names},
            {machine: dict(table) for machine, table in self._tables.items()},
            Budget(options.warmup, options.rep, options.timeout_s, options.compile_timeout_s),
            options.early_stop_factor if options.early_stop else math.inf,
            options.checks,
            stage,
        )
        if options.executor is not None:
            return options.executor.submit(perform, task)
        future: Future[Answer] = Future()
        future.set_result(perform(task))
        return future

    def _accept(self, answer: Answer) -> None:
        """A time counts only once its results have passed, so a wrong candidate drops no right one."""
        for name, outcome in answer.outcomes.items():
            reference = self._runners[name].reference
            if reference is not None and name in answer.results:
                if objection := reference.objection(answer.results[name]):
                    outcome = Outcome("failed", reason=objection)
            if outcome.latency_ms is not None:
                self._tables[answer.machine][name] = outcome
                continue
            self._failures[name] = outcome
            for table in self._tables.values():
                table.pop(name, None)
        self._records.save(self._record(answer.machine))

    def _record(self, machine: str) -> Record:
        outcomes: Mapping[str, Outcome] = self._tables[machine] | self._failures
        rows = {}
        for each in self._problem.candidates:
            if each.error is not None:  # It has no program, so that a resumed search builds it again.
                rows[each.name] = Row(config_text(each.config), None, Outcome.of_error(each.error))
            elif each.name in outcomes:
                rows[each.name] = Row(config_text(each.config), each.program, outcomes[each.name])
        return Record(machine, self._basis, rows)
