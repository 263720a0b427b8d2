"""One trial: a candidate runs once for its results, and is then timed. This happens in the worker."""

from __future__ import annotations

import pickle
import signal
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Literal, NamedTuple

from tilery.arrays import dense, places
from tilery.autotuner.measuring import host_lock
from tilery.autotuner.measuring.snapshot import Snapshot
from tilery.errors import ArgumentError, TileryError
from tilery.profiler.clocks import Clock, clock_for, host_clock
from tilery.profiler.libraries import on_device
from tilery.profiler.supply import copy_of

Status = Literal["timed", "dropped", "failed", "refused"]

_LEAST_CALLS = 3
# A call this long averages the noise out by itself.
_LONG_CALL_MS = 100
# No noise makes a call this long, and this many times slower than the limit.
_HOPELESS_MS, _HOPELESS_FACTOR = 500, 20
_LONGEST_ALARM_SECONDS = 1e8


class Outcome(NamedTuple):
    """A dropped candidate was timed only briefly. A refused one did not accept its arguments."""

    status: Status
    latency_ms: float | None = None
    reason: str | None = None

    @staticmethod
    def of_error(error: BaseException) -> Outcome:
        if isinstance(error, TileryError):
            reason = f"{error.span}: {error.message}" if error.span else error.message
        else:
            reason = ": ".join(filter(None, (type(error).__name__, str(error).strip())))
        return Outcome("refused" if isinstance(error, ArgumentError) else "failed", reason=reason)


class Results(NamedTuple):
    returned: list[Any]
    written: dict[int, Any]  # by position among the inputs


class Budget(NamedTuple):
    warmup_ms: float
    rep_ms: float
    timeout_s: float
    compile_timeout_s: float

    def share(self, fraction: float) -> Budget:
        return self._replace(warmup_ms=self.warmup_ms * fraction, rep_ms=self.rep_ms * fraction)


class Trial(NamedTuple):
    kernel: bytes  # pickled
    budget: Budget
    limit_ms: float  # beyond which a candidate is of no interest
    wants_results: bool


def run_trial(trial: Trial, inputs: Snapshot) -> tuple[Outcome, Results | None]:
    """At a timeout the alarm signal ends the process, whatever the kernel is doing."""
    budget = trial.budget
    try:
        arguments = inputs.thaw()
        # A kernel may be rebuilt for this processor, or for aliased arguments.
        with host_lock.working():
            _alarm(budget.compile_timeout_s)
            kernel = pickle.loads(trial.kernel)
            first_call = kernel._prepare(arguments)
            _alarm(0)
        plan = kernel.artifact.plan
        written = {slot: arguments[slot] for slot, at in enumerate(plan.inputs) if at in plan.written}
        originals = {slot: copy_of(array) for slot, array in written.items()}
        with host_lock.timing():
            _alarm(budget.timeout_s)
            start = perf_counter()
            returned = first_call(_poisoned_array)
            first_ms = (perf_counter() - start) * 1000
            results = None
            if trial.wants_results:
                results = Results(returned, {slot: array.copy() for slot, array in written.items()})
            timed = on_device(arguments, kernel.target)
            pairs = [(timed[slot], original) for slot, original in originals.items()]
            if any(ours is not given for ours, given in zip(timed, arguments, strict=True)):
                # That call was mostly transfers, and the driver's own compiler.
                first_ms = median_ms(kernel, timed, pairs, 0, 0, is_on_gpu=True)
            if first_ms > max(_HOPELESS_MS, _HOPELESS_FACTOR * trial.limit_ms):
                return Outcome("dropped", first_ms), results
            _alarm(budget.timeout_s + (budget.warmup_ms + budget.rep_ms + 4 * _LEAST_CALLS * first_ms) / 1000)
            warmup_ms = budget.warmup_ms - first_ms
            return Outcome(
                "timed", median_ms(kernel, timed, pairs, warmup_ms, budget.rep_ms, kernel.target.is_gpu)
            ), results
    except Exception as error:
        return Outcome.of_error(error), None
    finally:
        _alarm(0)


def median_ms(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    originals: Sequence[tuple[Any, Any]],
    warmup_ms: float,
    rep_ms: float,
    is_on_gpu: bool = False,
) -> float:
    """`originals` pairs each array that a call changes with the values that every call is to find there."""

    def time_call() -> float:
        _restore(originals)
        return clock(lambda: function(*arguments))

    warm_at = perf_counter() + warmup_ms / 1000
    clock: Clock = host_clock
    if is_on_gpu:
        _restore(originals)
        clock = clock_for(lambda: function(*arguments))[0]
    while perf_counter() < warm_at:
        time_call()
    done_at = perf_counter() + rep_ms / 1000
    times_ms = [time_call()]
    while perf_counter() < done_at or (len(times_ms) < _LEAST_CALLS and times_ms[0] < _LONG_CALL_MS):
        times_ms.append(time_call())
    return statistics.median_low(times_ms)


def _restore(originals: Sequence[tuple[Any, Any]]) -> None:
    for array, original in originals:
        places.restore(array, original)


def _poisoned_array(*layout: Any) -> Any:
    """Fresh memory may hold the last candidate's answer, and would pass one that writes nothing."""
    array = dense.new_array(*layout)
    array.view(f"i{array.itemsize}").fill(-1 if array.dtype.kind not in "iub" else 0x5B)
    return array


def _alarm(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_ALARM_SECONDS))
