"""From a problem to its best kernel: by a record if one still holds, and else by a search."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from tilery.autotuner.identity import digest
from tilery.autotuner.problem import Candidate, Problem
from tilery.autotuner.records import Record, Records
from tilery.autotuner.report import progress_bar, table_text
from tilery.autotuner.search import Search
from tilery.cache import code_digest, machine_fingerprint
from tilery.errors import CompileError, TileryWarning
from tilery.kernel import Kernel


class Solution(NamedTuple):
    kernel: Kernel
    record: Record
    is_recalled: bool


def solve(
    problem: Problem, remembered: Record | None = None, *, again: bool = False, shows_table: bool = True
) -> Solution:
    records = Records(problem.key)
    if remembered is not None and (solution := _recall(problem, remembered)):
        return solution
    machines = []
    for machine in _machines(problem):
        record = None if again else records.load(machine, is_finished=True)
        if record is not None and (solution := _recall(problem, record)):
            return solution
        machines.append(machine)
    options = problem.options
    if options.manual_check_prog is not None and options.ref_prog is None:
        message = f"{problem.name} has a manual_check_prog but no ref_prog, so nothing is checked"
        warnings.warn(message, TileryWarning, stacklevel=1)
    with progress_bar(problem.name) as show:
        record = Search(problem, records, _basis(problem), show).run(dict.fromkeys(machines))
    if shows_table:
        print(table_text(record), file=sys.stderr)
    winner = next(each for each in problem.candidates if each.name == record.winner)
    assert winner.kernel is not None
    return Solution(_labelled(winner.kernel, winner, record), record, False)


def recall(problem: Problem) -> Solution | None:
    """What this machine's record says, without any search."""
    record = Records(problem.key).load(machine_fingerprint(problem.target), is_finished=True)
    return None if record is None else _recall(problem, record)


def _machines(problem: Problem) -> Iterator[str]:
    """The kinds whose records may answer. The executor is asked only if the caller's own does not."""
    yield machine_fingerprint(problem.target)
    if problem.options.executor is not None:
        yield problem.options.executor.submit(machine_fingerprint, problem.target).result()


def _basis(problem: Problem) -> str:
    size = problem.exact_size if problem.options.do_not_specialize else None
    return digest([code_digest(), size])


def _recall(problem: Problem, record: Record) -> Solution | None:
    winner = next((each for each in problem.candidates if each.name == record.winner), None)
    if winner is None:
        return None
    problem.trace([winner])
    if winner.func is None:
        return None
    # The key has the text of the kernel, but a trace may also depend on files, the environment and the like.
    if record.basis == _basis(problem):
        for each in (winner, problem.sample):
            row = record.rows.get(each.name)
            if row is None or row.program not in (None, each.program):
                return None
    try:
        return Solution(_labelled(problem.kernel_of(winner), winner, record), record, True)
    except CompileError:  # It won at another size, or in another release.
        return None


def _labelled(kernel: Kernel, winner: Candidate, record: Record) -> Kernel:
    kernel.config = dict(winner.config)
    kernel.latency = record.rows[winner.name].outcome.latency_ms
    kernel.ref_latency = record.ref_latency_ms
    return kernel
