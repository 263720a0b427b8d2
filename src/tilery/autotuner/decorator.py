"""`@autotune`, and the function object that it gives."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor
from typing import Any, NamedTuple

from tilery.arrays import places
from tilery.autotuner.configs import Config, Configs, configs_for_call, listed_configs, tuned_names
from tilery.autotuner.identity import digest
from tilery.autotuner.inputs import get_autotune_inputs
from tilery.autotuner.options import TuningOptions
from tilery.autotuner.problem import Problem
from tilery.autotuner.records import Record
from tilery.autotuner.solving import solve
from tilery.autotuner.workload import Supply, UnknownSize
from tilery.ir import PrimFunc
from tilery.jit import JITFunction
from tilery.jit.function import BoundFunction, compile_each
from tilery.jit.keys import key_of
from tilery.kernel import Kernel
from tilery.language.diagnostics import describe, mistake
from tilery.profiler import TensorSupplyType
from tilery.targets import Target

# Shortcuts are remade without a search, so a full table is simply emptied.
_MAX_SHORTCUTS = 1024


class _Shortcut(NamedTuple):
    """How to repeat a tuned call, from its arguments in the order in which they were passed."""

    kernel: Kernel
    inputs: tuple[int, ...] | None  # the kernel's arguments; None unless the call runs it
    defaults: tuple[Any, ...]  # these count as following the arguments


class TunedFunction:
    """A jit function under `@autotune`."""

    def __init__(self, function: JITFunction, configs: Configs, options: TuningOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        self.jit_function = function
        self.configs = configs if callable(configs) else listed_configs(configs)
        self.options = options
        # By the count of positional arguments and the keywords: which arguments are run-time ones, or
        # None if one is a tuned value.
        self._forms: dict[Hashable, tuple[bool, ...] | None] = {}
        self._shortcuts: dict[Hashable, _Shortcut] = {}
        self._records: dict[str, Record] = {}
        self._locks: dict[str, threading.RLock] = {}
        # By the program, and then by the key of the record. The latest is last.
        self._kernels: dict[Hashable, dict[str, Kernel]] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else BoundFunction(self, instance)

    def __repr__(self) -> str:
        return f"<tilery.autotune of {self.jit_function!r}>"

    def _repr_html_(self) -> str | None:
        return self.jit_function._repr_html_()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        shortcut = self._shortcut(args, kwargs, runs=True)
        if shortcut is None:
            return self.jit_function(*args, **kwargs)
        kernel, inputs, defaults = shortcut
        if inputs is None:
            return kernel
        return kernel(*map((*args, *kwargs.values(), *defaults).__getitem__, inputs))

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The best kernel for these arguments, not run."""
        shortcut = self._shortcut(args, kwargs, runs=False)
        return self.jit_function.compile(*args, **kwargs) if shortcut is None else shortcut.kernel

    def get_tir(self, /, *args: Any, **kwargs: Any) -> PrimFunc:
        shortcut = self._shortcut(args, kwargs, runs=False)
        return self.jit_function.get_tir(*args, **kwargs) if shortcut is None else shortcut.kernel.prim_func

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[Any]:
        return compile_each(self.compile, configs, num_workers, ignore_error)

    def _shortcut(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, runs: bool) -> _Shortcut | None:
        """None for a call that gives a tuned value."""
        form, values = (len(args), *kwargs), (*args, *kwargs.values())
        if form in self._forms:
            is_run_time = self._forms[form]
            if is_run_time is None:
                return None
            if shortcut := self._shortcuts.get(_shortcut_key(form, runs, is_run_time, values)):
                return shortcut
        function = self.jit_function
        parameters = function.signature.parameters.values()
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names = [*(positional + [""] * len(args))[: len(args)], *kwargs]
        configs = configs_for_call(self.configs, function.signature, args, kwargs)
        if tuned_names(configs).intersection(names):
            self._forms[form] = None
            return None
        problem = self._problem(args, kwargs, configs, runs)
        kernel, arguments = self._best_kernel(problem), problem.request.arguments
        omitted = [name for name in arguments if name not in names]
        plan = kernel.artifact.plan
        inputs = None
        if runs and function.is_eager:
            inputs = tuple((names + omitted).index(plan.params[position].name) for position in plan.inputs)
        shortcut = _Shortcut(kernel, inputs, tuple(arguments[name] for name in omitted))
        is_run_time = self._forms[form] = tuple(name in arguments for name in names)
        if len(self._shortcuts) >= _MAX_SHORTCUTS:
            self._shortcuts.clear()
        tensors = [each.name for each in kernel.params if not each.is_scalar and each.name in arguments]
        if all(hasattr(arguments[name], "shape") for name in tensors):
            self._shortcuts[_shortcut_key(form, runs, is_run_time, values)] = shortcut
        return shortcut

    def _problem(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], configs: list[Config], runs: bool
    ) -> Problem:
        function, supply = self.jit_function, Supply(self.options, get_autotune_inputs())
        target = Target(function.target)
        home = places.home_of((*args, *kwargs.values()))
        if target.is_guess and runs and home not in (None, target.kind):  # The winner would run there.
            target = Target(home)
        return Problem(function, args, kwargs, configs, self.options, target, function.options, supply, runs)

    def _best_kernel(self, problem: Problem) -> Kernel:
        kernels = self._kernels.setdefault((problem.request.key, problem.target), {})
        try:
            key = digest(problem.key)
        except UnknownSize:
            if not kernels:
                raise
            return list(kernels.values())[-1]  # It has been tuned on some inputs, and suits any.
        with self._locks.setdefault(key, threading.RLock()):
            if key not in kernels:
                kernels[key], self._records[key], _ = solve(problem, self._records.get(key))
        return kernels[key]


def _shortcut_key(
    form: Hashable, runs: bool, is_run_time: tuple[bool, ...], values: tuple[Any, ...]
) -> Hashable:
    captured = get_autotune_inputs()
    return (
        form,
        runs,
        Target.current(),
        os.environ.get("TILERY_TARGET"),
        None if captured is None else tuple(map(_layout, captured)),
        *[_layout(value) if flag else key_of(value) for flag, value in zip(is_run_time, values, strict=True)],
    )


def _layout(value: Any) -> Hashable:
    if not hasattr(value, "shape"):
        return None
    strides = value.stride() if hasattr(value, "stride") else getattr(value, "strides", None)
    return tuple(value.shape), strides, places.kind_of(value)


def autotune(
    func: object = None,
    *,
    configs: Configs | None = None,
    warmup: float = 25,
    rep: float = 100,
    timeout: float | None = 100,
    supply_type: TensorSupplyType = TensorSupplyType.Auto,
    ref_prog: Callable[..., Any] | None = None,
    supply_prog: Callable[..., Any] | None = None,
    rtol: float = 0.01,
    atol: float = 0.01,
    max_mismatched_ratio: float = 0.01,
    skip_check: bool = False,
    manual_check_prog: Callable[..., Any] | None = None,
    cache_input_tensors: bool = False,
    do_not_specialize: Iterable[str] | None = None,
    early_stop: bool = True,
    early_stop_factor: float = 2.0,
    executor: Executor | None = None,
) -> Callable[[JITFunction], TunedFunction]:
    """Goes above `@tilery.jit`. `configs` lists dicts of keywords, or is a function that returns them.

    `warmup` and `rep` are milliseconds, and `timeout` is seconds. `cache_input_tensors` has no effect:
    inputs are made once, and each candidate gets a copy.
    """
    given = dict(locals())
    if func is not None or configs is None:
        raise mistake("autotune needs its configs, by keyword", "write @tilery.autotune(configs=[...])")
    exempt = [do_not_specialize] if isinstance(do_not_specialize, str) else do_not_specialize or ()
    given["do_not_specialize"] = frozenset(exempt)
    options = TuningOptions(**{name: given[name] for name in TuningOptions.__dataclass_fields__})

    def decorate(function: JITFunction) -> TunedFunction:
        if not isinstance(function, JITFunction):
            raise mistake(
                f"autotune takes a jit function, but got {describe(function)}", "put it above @tilery.jit"
            )
        return TunedFunction(function, configs, options)

    return decorate
