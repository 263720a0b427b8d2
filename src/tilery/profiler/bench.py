"""Timing of a callable, by the clock of the device that it works on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from tilery.errors import ArgumentError
from tilery.profiler.clocks import Clock, clock_for, host_clock

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": np.mean,
    "median": np.median,
}


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    device: object = None,
) -> Any:
    """The time of one call of `fn`, in milliseconds.

    `fn` runs untimed for `warmup` ms and is then timed for `rep` ms, at least once each; a non-zero
    `_n_warmup` or `_n_repeat` fixes that count instead. With `quantiles` the result is a list, or a float
    for one. `fast_flush` and `backend` are hints. On CUDA and HIP each call is timed by events, after the
    device's cache is flushed; `device="cpu"` asks for the host's clock even so.
    """
    if return_mode not in _SUMMARIES:
        raise ArgumentError(f"return_mode must be one of {', '.join(_SUMMARIES)}, but is {return_mode!r}")
    if quantiles is not None and not all(0 <= quantile <= 1 for quantile in quantiles):
        raise ArgumentError(f"quantiles must lie between 0 and 1, but are {quantiles!r}")
    clock, first_ms = (host_clock, host_clock(fn)) if str(device) == "cpu" else clock_for(fn)
    if _n_warmup > 1 if _n_warmup > 0 else first_ms < warmup:
        _time_calls(clock, fn, warmup - first_ms, _n_warmup - 1)
    times_ms = _time_calls(clock, fn, rep, _n_repeat)
    if quantiles is None:
        return float(_SUMMARIES[return_mode](times_ms))
    values = np.quantile(times_ms, quantiles).tolist()
    return values[0] if len(values) == 1 else values


def _time_calls(clock: Clock, fn: Callable[[], object], budget_ms: float, count: int) -> list[float]:
    times_ms: list[float] = []
    deadline = perf_counter() + budget_ms / 1000
    while True:
        times_ms.append(clock(fn))
        if len(times_ms) >= count if count > 0 else perf_counter() >= deadline:
            return times_ms
