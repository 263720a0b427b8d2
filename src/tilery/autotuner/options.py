"""How candidates are timed and checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from tilery.errors import ArgumentError
from tilery.language.diagnostics import describe
from tilery.profiler import TensorSupplyType

_LEAST = {
    "warmup": 0,
    "rep": 0,
    "timeout": 0,
    "rtol": 0,
    "atol": 0,
    "max_mismatched_ratio": 0,
    "early_stop_factor": 1,
}
# A cold start on a busy machine takes seconds, and that is no candidate's fault.
_LEAST_TRACE_SECONDS = 2
_LEAST_COMPILE_SECONDS = 10


@dataclass(frozen=True, slots=True)
class TuningOptions:
    """The keywords of `autotune`."""

    warmup: float = 25
    rep: float = 100
    timeout: float | None = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Any] | None = None
    rtol: float = 0.01
    atol: float = 0.01
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None
    do_not_specialize: frozenset[str] = frozenset()
    early_stop: bool = True
    early_stop_factor: float = 2.0
    executor: Executor | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value: Any = self.timeout_s if name == "timeout" else getattr(self, name)
            if not (isinstance(value, numbers.Real) and float(value) >= least):
                raise ArgumentError(f"{name} must be a number of at least {least}, but is {value!r}")
        for name in ("ref_prog", "supply_prog", "manual_check_prog"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise ArgumentError(f"{name} must be a function, but is {describe(getattr(self, name))}")
        if not isinstance(self.supply_type, TensorSupplyType):
            raise ArgumentError(f"supply_type must be a tilery.TensorSupplyType, but is {self.supply_type!r}")
        if not (self.executor is None or isinstance(self.executor, Executor)):
            raise ArgumentError(
                f"executor must be a concurrent.futures.Executor, but is {describe(self.executor)}",
                hint="of a Dask client, pass client.get_executor()",
            )

    @property
    def checks(self) -> bool:
        return self.ref_prog is not None and not self.skip_check

    @property
    def timeout_s(self) -> float:
        """For a call. A timeout of 0 or None is no limit."""
        return self.timeout or math.inf

    @property
    def trace_timeout_s(self) -> float:
        return max(self.timeout_s, _LEAST_TRACE_SECONDS)

    @property
    def compile_timeout_s(self) -> float:
        return max(self.timeout_s, _LEAST_COMPILE_SECONDS)
