"""The decorator and the object form of the autotuner."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from tilery.errors import ArgumentError, CompileError
from tilery.ir import PrimFunc
from tilery.jit import JITFunction
from tilery.jit.function import BoundFunction, compile_each
from tilery.kernel import Kernel
from tilery.language.diagnostics import describe, mistake, unsupported

Configs = Iterable[Mapping[str, Any]] | Callable[..., Iterable[Mapping[str, Any]]]


def _search_refused(hint: str) -> CompileError:
    return unsupported("autotuning, the search for the fastest config,", hint)


class TunedFunction:
    """A jit function under `@autotune`."""

    def __init__(self, function: JITFunction, configs: Configs, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.jit_function = function
        self.configs = configs if callable(configs) else list(configs)
        self.options = dict(options)
        # The counts of positional arguments, with keywords, that are known to give a tuned value.
        self._direct_forms: set[Hashable] = set()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else BoundFunction(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._require_tuned_value(args, kwargs)
        return self.jit_function(*args, **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        self._require_tuned_value(args, kwargs)
        return self.jit_function.compile(*args, **kwargs)

    def get_tir(self, /, *args: Any, **kwargs: Any) -> PrimFunc:
        return self.jit_function.get_tir(*args, **kwargs)

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[Any]:
        return compile_each(self.compile, configs, num_workers, ignore_error)

    def _require_tuned_value(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        form = (len(args), *kwargs)
        if form in self._direct_forms:
            return
        given = dict(zip(self.jit_function.signature.parameters, args, strict=False)) | kwargs
        configs = list(
            self._call_configs(self.configs, args, kwargs) if callable(self.configs) else self.configs
        )
        if not configs or not all(isinstance(config, Mapping) for config in configs):
            raise ArgumentError(f"configs must be a list of dicts of keywords, but is {describe(configs)}")
        if not any(name in given for config in configs for name in config):
            example = ", ".join(
                f"{name}={value!r}" for name, value in configs[0].items() if name != "pass_configs"
            )
            raise _search_refused(f"pass the values of one config yourself: {example}")
        self._direct_forms.add(form)

    def _call_configs(self, configs: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A function of the call's arguments need not take the tuned ones."""
        parameters = inspect.signature(configs).parameters.values()
        kinds = [each.kind for each in parameters]
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            args = args[: sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            kwargs = {each.name: kwargs[each.name] for each in parameters if each.name in kwargs}
        return configs(*args, **kwargs)


def autotune(
    func: object = None,
    *,
    configs: Configs | None = None,
    warmup: float = 25,
    rep: float = 100,
    timeout: float = 100,
    supply_type: object = None,
    ref_prog: Callable[..., Any] | None = None,
    supply_prog: Callable[..., Any] | None = None,
    rtol: float = 0.01,
    atol: float = 0.01,
    max_mismatched_ratio: float = 0.01,
    skip_check: bool = False,
    manual_check_prog: Callable[..., Any] | None = None,
    cache_input_tensors: bool = False,
    do_not_specialize: Iterable[str] | None = None,
    early_stop: bool = False,
    early_stop_factor: float = 2.0,
) -> Callable[[JITFunction], TunedFunction]:
    """Goes above `@tilery.jit`. `configs` lists dicts of keywords, or is a function that returns them."""
    options = {name: value for name, value in locals().items() if name not in ("func", "configs")}
    if func is not None or configs is None:
        raise mistake("autotune needs its configs, by keyword", "write @tilery.autotune(configs=[...])")

    def decorate(function: JITFunction) -> TunedFunction:
        if not isinstance(function, JITFunction):
            raise mistake(
                f"autotune takes a jit function, but got {describe(function)}", "put it above @tilery.jit"
            )
        return TunedFunction(function, configs, options)

    return decorate


class AutoTuner:
    """Tunes `kernel(**config)`, which returns a prim_func."""

    def __init__(self, fn: Callable[..., PrimFunc], configs: Configs) -> None:
        self.fn = fn
        self.configs = configs
        self.compile_args: dict[str, Any] = {}
        self.profile_args: dict[str, Any] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., PrimFunc], configs: Configs) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, out_idx: int | Sequence[int] | None = None, **options: Any) -> AutoTuner:
        self.compile_args = {"out_idx": out_idx, **options}
        return self

    def set_profile_args(self, **options: Any) -> AutoTuner:
        self.profile_args = options
        return self

    def run(self, warmup: float = 25, rep: float = 100, timeout: float = 180) -> NoReturn:
        raise _search_refused("compile one config yourself: tilery.compile(kernel(**config))")
