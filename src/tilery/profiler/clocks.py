"""How long a call takes, on the device that it gives its work to."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from tilery.backends.gpu.host.driver import Driver, activity

Work = Callable[[], object]
Clock = Callable[[Work], float]  # gives milliseconds


def clock_for(work: Work) -> tuple[Clock, float]:
    """Calls `work` once, to see where it runs. Also gives the milliseconds that this took on the host."""
    activity.driver = None
    first_ms = host_clock(work)
    driver, torch = activity.driver, sys.modules.get("torch")
    if driver is not None:
        return _driver_clock(driver), first_ms
    if torch is not None and torch.cuda.is_initialized():
        return _pytorch_clock(torch.cuda), first_ms
    if torch is not None and torch.backends.mps.is_available():
        return _pytorch_clock(torch.mps), first_ms
    return host_clock, first_ms


def host_clock(work: Work) -> float:
    start = perf_counter()
    work()
    return (perf_counter() - start) * 1000


def _driver_clock(driver: Driver) -> Clock:
    def clock(work: Work) -> float:
        with driver:
            return driver.time(work) * 1000

    return clock


def _pytorch_clock(device: Any) -> Clock:
    """A peer must be timed as a kernel of ours is, if the ratio is to mean anything."""
    from tilery.arrays.places import current_torch_driver

    if (driver := current_torch_driver()) is not None:
        return _driver_clock(driver)

    def clock(work: Work) -> float:
        device.synchronize()
        return host_clock(lambda: (work(), device.synchronize()))

    return clock
