"""`jit`, and the function object that it gives."""

from __future__ import annotations

import functools
import inspect
import os
import textwrap
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, NamedTuple

from tilery.abi import KernelSettings
from tilery.arrays.dlpack import Unusable
from tilery.errors import ArgumentError
from tilery.ir import PrimFunc
from tilery.jit.keys import key_of
from tilery.jit.styles import Eager, Factory, NotAFactory, Request, measure, style_of
from tilery.kernel import Kernel, compile
from tilery.kernel.compiling import compile_on_threads
from tilery.language.diagnostics import describe, mistake
from tilery.targets import Target, TargetLike

# Shortcuts are remade from the kernel cache in microseconds, so a full table is simply emptied.
_MAX_SHORTCUTS = 1024

# `os.environ.get` takes longer than a small kernel does. This is the dict behind it.
_environment: Mapping[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_enclosing_target = Target.current


class _Shortcut(NamedTuple):
    """How to repeat a call, from its arguments in the order in which they were passed."""

    sizes: tuple[tuple[int, int], ...]  # the position and the axis of each size that is a constant
    strides: tuple[tuple[int, int], ...]
    kernels: dict[tuple[int, ...], Kernel]  # by those constants
    inputs: tuple[int, ...] | None  # the kernel's arguments; None for a factory
    defaults: tuple[Any, ...]  # these count as following the arguments
    target: Target | None  # kept alive, since the key holds its id


class JITFunction:
    """Calling a factory gives its kernel; calling an eager function runs it."""

    def __init__(self, function: Callable[..., Any], target: TargetLike, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.func = function
        self.target = target
        self.options = dict(options)
        self._style = style_of(function, options["out_idx"])
        self._kernels: dict[Hashable, Kernel] = {}
        self._locks: dict[Hashable, threading.RLock] = {}
        # By the count of positional arguments and the keywords: which arguments are compile-time.
        self._forms: dict[Hashable, tuple[int, ...]] = {}
        self._shortcuts: dict[Hashable, _Shortcut] = {}

    @property
    def signature(self) -> inspect.Signature:
        return self._style.signature

    @property
    def is_eager(self) -> bool:
        return isinstance(self._style, Eager)

    @property
    def run_time_parameters(self) -> tuple[str, ...]:
        """The parameters that take arrays and run-time scalars. A factory has none."""
        return self._style.run_time_names

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else BoundFunction(self, instance)

    def __repr__(self) -> str:
        return f"<tilery.jit function {self._style.name}>"

    def _repr_html_(self) -> str | None:
        """Its script depends on its arguments, so one that has any shows the text that was written."""
        from tilery.ir.printer.highlighting import highlight

        if not self.signature.parameters:
            return highlight(repr(self), self.get_tir().script(), ".py")
        try:
            return highlight(repr(self), textwrap.dedent(inspect.getsource(self.func)), ".py")
        except (OSError, TypeError):
            return None

    # Calling

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        form, values = ((len(args), *kwargs), (*args, *kwargs.values())) if kwargs else (len(args), args)
        static = self._forms.get(form)
        if static is not None:
            shortcut = self._shortcuts.get(_shortcut_key(form, static, values))
            if shortcut is not None:
                sizes, strides, kernels, inputs, defaults, _ = shortcut
                try:
                    kernel = kernels[_constants(sizes, strides, values) if sizes or strides else ()]
                except (LookupError, AttributeError, TypeError, Unusable):
                    pass  # New constants, or a bad argument, which the long way words.
                else:
                    if inputs is None:
                        return kernel
                    return kernel(*map((values + defaults).__getitem__, inputs))
        return self._call_the_long_way(form, args, kwargs)

    def _call_the_long_way(self, form: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        request, kernel = self._kernel(args, kwargs, runs=True)
        taken = [param.name for position, param in enumerate(kernel.params) if position not in kernel.out_idx]
        self._remember(form, args, kwargs, request, kernel, taken)
        return kernel(*(request.arguments[name] for name in taken)) if self.is_eager else kernel

    def _remember(
        self,
        form: Hashable,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        request: Request,
        kernel: Kernel,
        taken: list[str],
    ) -> None:
        parameters = self.signature.parameters.values()
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names = [*(positional + [""] * len(args))[: len(args)], *kwargs]
        values = (*args, *kwargs.values())
        static = tuple(position for position, name in enumerate(names) if name not in request.arguments)
        omitted = [name for name in request.arguments if name not in names]
        position_of = (names + omitted).index
        if any(source.parameter in omitted for source in request.sources):
            return
        sizes, strides = (
            tuple(
                (position_of(each.parameter), each.axis) for each in request.sources if each.is_stride == kind
            )
            for kind in (False, True)
        )
        inputs = tuple(map(position_of, taken)) if self.is_eager else None
        defaults = tuple(request.arguments[name] for name in omitted)
        if len(self._shortcuts) >= _MAX_SHORTCUTS:
            self._shortcuts.clear()
        fresh = _Shortcut(sizes, strides, {}, inputs, defaults, _enclosing_target())
        shortcut = self._shortcuts.setdefault(_shortcut_key(form, static, values), fresh)
        if all(hasattr(values[position], "shape") for position, _ in sizes):
            shortcut.kernels[_constants(sizes, strides, values)] = kernel
        self._forms[form] = static

    def _kernel(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, runs: bool) -> tuple[Request, Kernel]:
        def find(request: Request) -> tuple[Request, Kernel]:
            target = Target(self.target)
            key = request.key, target, target.is_guess
            if key not in self._kernels:
                with self._locks.setdefault(key, threading.RLock()):
                    if key not in self._kernels:
                        self._kernels[key] = compile(
                            self._trace(request, target), target=target, **self.options
                        )
            return request, self._kernels[key]

        return self.with_request(find, args, kwargs, runs=runs)  # type: ignore[no-any-return]

    def _trace(self, request: Request, target: Target) -> PrimFunc:
        with target:  # The body may ask what it is being compiled for.
            return request.trace()

    def with_request(
        self, use: Callable[[Request], Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, runs: bool
    ) -> Any:
        """`use` the request for a call. Tracing it may show that the function is eager after all."""
        style = self._style
        with suppress(NotAFactory):
            return use(style.request(args, kwargs, runs=runs))
        assert isinstance(style, Factory) and style.fallback is not None
        self._style = style.fallback
        return use(self._style.request(args, kwargs, runs=runs))

    # Without running

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel for these arguments. Constants, given by keyword, can stand in for the tensors."""
        return self._kernel(args, kwargs, runs=False)[1]

    def get_tir(self, /, *args: Any, **kwargs: Any) -> PrimFunc:
        """The program for these arguments, not compiled."""
        target = Target(self.target)
        return self.with_request(lambda request: self._trace(request, target), args, kwargs, runs=False)  # type: ignore[no-any-return]

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def par_compile(
        self,
        configs: Iterable[Mapping[str, Any] | Sequence[Any]],
        num_workers: int | None = None,
        ignore_error: bool = False,
    ) -> list[Any]:
        """`compile` each dict of keywords or tuple of arguments. With `ignore_error`, failures give None."""
        return compile_each(self.compile, configs, num_workers, ignore_error)


class BoundFunction:
    """A jit function that is a method, with its instance."""

    def __init__(self, function: Any, instance: object) -> None:
        self._function, self._instance = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._function, name)
        if name == "par_compile":
            return functools.partial(compile_each, self.compile)
        return (
            MethodType(found, self._instance)
            if name in ("compile", "get_tir", "get_kernel_source")
            else found
        )


def compile_each(
    compile_one: Callable[..., Kernel],
    configs: Iterable[Mapping[str, Any] | Sequence[Any]],
    num_workers: int | None = None,
    ignore_error: bool = False,
) -> list[Any]:
    def with_config(config: Mapping[str, Any] | Sequence[Any]) -> Kernel:
        return compile_one(**config) if isinstance(config, Mapping) else compile_one(*config)

    listed = list(configs)
    for config in listed:
        if not isinstance(config, Mapping | tuple | list):
            raise ArgumentError(
                f"each config must be a dict of keywords or a tuple, but one is {describe(config)}"
            )
    return compile_on_threads(with_config, listed, num_workers, (Exception,) if ignore_error else ())


def _shortcut_key(form: Hashable, static: tuple[int, ...], values: tuple[Any, ...]) -> Hashable:
    key = form, id(_enclosing_target()), _environment.get(b"TILERY_TARGET")
    return (key, *[key_of(values[position]) for position in static]) if static else key


def _constants(
    sizes: tuple[tuple[int, int], ...], strides: tuple[tuple[int, int], ...], values: tuple[Any, ...]
) -> tuple[int, ...]:
    found = []
    for position, axis in sizes:
        found.append(values[position].shape[axis])
    for position, axis in strides:
        found.append(measure(values[position], True, axis))
    return tuple(found)


def jit(
    func: Any = None,
    *,
    out_idx: int | Sequence[int] | None = None,
    target: TargetLike = None,
    target_host: object = None,
    execution_backend: str | None = None,
    verbose: bool | None = None,
    pass_configs: Mapping[str, Any] | None = None,
    debug_root_path: object = None,
    compile_flags: str | Sequence[str] | None = None,
    settings: KernelSettings | None = None,
) -> Any:
    """Decorate a factory, which returns a `@T.prim_func`, or an eager function, which is the kernel itself.

    The options are those of `tilery.compile`. `debug_root_path` has no effect; see TILERY_DUMP_DIR.
    """
    options: dict[str, Any] = {
        "out_idx": out_idx,
        "execution_backend": execution_backend,
        "pass_configs": pass_configs,
        "compile_flags": compile_flags,
        "settings": settings,
    }

    def decorate(function: Any) -> Any:
        if isinstance(function, PrimFunc):
            return JITFunction(lambda: function, target, options)
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise mistake(
                f"tilery.jit takes a function, but got {describe(function)}",
                "pass its options by keyword, as in @tilery.jit(out_idx=[-1])",
            )
        return JITFunction(function, target, options)

    return decorate if func is None else decorate(func)
