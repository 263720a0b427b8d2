"""`AutoTuner`, the object form of `@autotune`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

from tilery.abi import KernelSettings
from tilery.autotuner.configs import Configs, configs_for_call, listed_configs
from tilery.autotuner.decorator import TunedFunction
from tilery.autotuner.inputs import get_autotune_inputs
from tilery.autotuner.options import TuningOptions
from tilery.autotuner.problem import Problem
from tilery.autotuner.solving import solve
from tilery.autotuner.workload import Supply
from tilery.errors import ArgumentError
from tilery.ir import PrimFunc
from tilery.jit import JITFunction, jit
from tilery.kernel import Kernel
from tilery.language.diagnostics import describe
from tilery.targets import Target, TargetLike

_HINTS = frozenset({"backend", "cache_input_tensors"})


@dataclass(frozen=True, slots=True)
class AutotuneResult:
    """The winner. Latencies are in milliseconds."""

    latency: float | None
    config: Mapping[str, Any] | None
    ref_latency: float | None
    libcode: str
    func: PrimFunc
    kernel: Kernel


class AutoTuner:
    """Tunes `kernel(**config)`, which returns a prim_func."""

    def __init__(self, fn: Callable[..., Any], configs: Configs, *, executor: Executor | None = None) -> None:
        if not callable(fn) or isinstance(fn, PrimFunc | Kernel):
            raise ArgumentError(
                f"AutoTuner takes a function that returns a prim_func, but got {describe(fn)}",
                hint="pass the function itself, and not its result",
            )
        self.fn = fn
        self.configs = configs if callable(configs) else listed_configs(configs)
        inner = fn.jit_function if isinstance(fn, TunedFunction) else fn
        self._function: JITFunction = inner if isinstance(inner, JITFunction) else jit(inner)
        self._target = self._function.target
        self._compile_options = self._function.options
        self._options = TuningOptions(timeout=180, executor=executor)
        self._captured: list[Any] | None = None

    @classmethod
    def from_kernel(
        cls, kernel: Callable[..., Any], configs: Configs, *, executor: Executor | None = None
    ) -> AutoTuner:
        return cls(kernel, configs, executor=executor)

    def set_compile_args(
        self,
        out_idx: int | Sequence[int] | None = None,
        target: TargetLike = None,
        execution_backend: str | None = None,
        target_host: object = None,
        verbose: bool | None = None,
        pass_configs: Mapping[str, Any] | None = None,
        compile_flags: str | Sequence[str] | None = None,
        settings: KernelSettings | None = None,
    ) -> AutoTuner:
        """The options of `tilery.compile`."""
        given = {name: value for name, value in locals().items() if value is not None}
        self._target = given.get("target", self._target)
        self._compile_options = {name: given.get(name, old) for name, old in self._compile_options.items()}
        return self

    def set_profile_args(self, **options: Any) -> AutoTuner:
        """The timing and checking keywords of `autotune`. `backend` is a hint."""
        known = [name for name in TuningOptions.__dataclass_fields__ if name != "do_not_specialize"]
        if unknown := options.keys() - {*known, *_HINTS}:
            raise ArgumentError(
                f"set_profile_args has no option {min(unknown)}", hint=f"the choices are {', '.join(known)}"
            )
        self._options = replace(self._options, **{name: options[name] for name in options.keys() - _HINTS})
        self._captured = get_autotune_inputs()
        return self

    def run(
        self,
        warmup: float | None = None,
        rep: float | None = None,
        timeout: float | None = None,
        *,
        early_stop: bool | None = None,
        early_stop_factor: float | None = None,
        executor: Executor | None = None,
    ) -> AutotuneResult:
        """What is not given here comes from `set_profile_args`, or else is 25 ms, 100 ms and 180 s."""
        given = {name: value for name, value in locals().items() if name != "self" and value is not None}
        options, function = replace(self._options, **given), self._function
        captured = get_autotune_inputs()
        supply = Supply(options, self._captured if captured is None else captured)
        configs = configs_for_call(self.configs, function.signature, (), {})
        problem = Problem(
            function, (), {}, configs, options, Target(self._target), self._compile_options, supply
        )
        kernel = solve(problem).kernel
        return AutotuneResult(
            kernel.latency, kernel.config, kernel.ref_latency, kernel.kernel_source, kernel.prim_func, kernel
        )

    __call__ = run
