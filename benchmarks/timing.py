"""Timing that is fair to libraries with thread pools of their own, on a machine that may be noisy."""

import contextlib
import statistics
import time
import timeit
from pathlib import Path
from typing import NamedTuple

# A process's clock learns of its other threads at the kernel's ticks, which may be this far apart.
TICK_SECONDS = 0.01
LONGEST_WAIT_SECONDS = 0.5
WARM_UP_SECONDS = 0.01
TURN_SECONDS = 0.04
# Shorter calls are timed in batches, so that reading the clock does not count.
BATCH_SECONDS = 2e-4
# Waking a pool is lost in a call this long, so it needs no warm-up.
LONG_CALL_SECONDS = 0.25
# A turn is crowded if threads waited for a core for this part of it: because of another process, or because
# two of a pool's woke on one core, which can make each of OpenMP's calls take milliseconds.
CROWDED_SHARE = 0.25
ATTEMPTS = 3


class Turn(NamedTuple):
    seconds: float  # per call
    was_crowded: bool


def take_turns(contenders, seconds):
    """Each function's turn in each round. Rounds go on for `seconds`, and are at least two."""
    names, rounds = list(contenders), []
    end = time.perf_counter() + seconds
    while len(rounds) < 2 or time.perf_counter() < end:
        rounds.append({name: _turn(contenders[name]) for name in names})
        names.append(names.pop(0))
    return {name: [each[name] for each in rounds] for name in contenders}


def _wait_for_idle_threads():
    """After a call, OpenBLAS and OpenMP spin for a while, on the cores that the next contender needs."""
    for _ in range(round(LONGEST_WAIT_SECONDS / TICK_SECONDS)):
        before = time.process_time()
        time.sleep(TICK_SECONDS)
        if time.process_time() - before < TICK_SECONDS / 10:
            return


def _turn(function):
    _wait_for_idle_threads()
    timer = timeit.Timer(function)
    warm_up = _sample(timer, 1, WARM_UP_SECONDS)
    if warm_up.seconds > LONG_CALL_SECONDS:
        return warm_up
    batch, attempts = max(int(BATCH_SECONDS / warm_up.seconds), 1), []
    while not attempts or (attempts[-1].was_crowded and len(attempts) < ATTEMPTS):
        attempts.append(_sample(timer, batch, TURN_SECONDS))
    return Turn(min(each.seconds for each in attempts), attempts[-1].was_crowded)


def _sample(timer, batch, seconds):
    times, waited, start = [], _seconds_waited_for_a_core(), time.perf_counter()
    while not times or time.perf_counter() < start + seconds:
        times.append(timer.timeit(batch) / batch)
    allowed = CROWDED_SHARE * (time.perf_counter() - start)
    return Turn(statistics.median(times), _seconds_waited_for_a_core() - waited > allowed)


def _seconds_waited_for_a_core():
    """By all of this process's threads. Only Linux says."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9
