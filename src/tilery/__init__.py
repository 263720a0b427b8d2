"""Tilery: a tensor kernel compiler in pure Python.

Each name is imported on first use, so that `import tilery` costs next to nothing.
"""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilery import abi, ir, language, layout, ops, ptxsim, schedules, sparse
    from tilery.arrays.device import DeviceArray
    from tilery.autotuner import autotune
    from tilery.compat import env, math, set_log_level, tvm
    from tilery.compat.math import cdiv, next_power_of_2
    from tilery.dtypes import DType as DataType
    from tilery.errors import (
        ArgumentError,
        CompileError,
        FormatError,
        KernelError,
        TargetError,
        TileryError,
        TileryWarning,
    )
    from tilery.jit import jit
    from tilery.kernel import IRModule, JITKernel, Kernel, PassConfigKey, compile, par_compile
    from tilery.kernel.export.loading import load
    from tilery.kernel.transfer import to_device
    from tilery.language.script import from_source
    from tilery.layout import Fragment, Layout
    from tilery.profiler import Profiler, TensorSupplyType
    from tilery.settings import disable_cache, enable_cache, is_cache_enabled
    from tilery.sparse.evaluation import evaluate
    from tilery.sparse.subscripts import einsum
    from tilery.targets import Target

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "CompileError",
    "DataType",
    "DeviceArray",
    "FormatError",
    "Fragment",
    "IRModule",
    "JITKernel",
    "Kernel",
    "KernelError",
    "Layout",
    "PassConfigKey",
    "Profiler",
    "Target",
    "TargetError",
    "TensorSupplyType",
    "TileryError",
    "TileryWarning",
    "abi",
    "autotune",
    "cdiv",
    "compile",
    "disable_cache",
    "einsum",
    "enable_cache",
    "env",
    "evaluate",
    "from_source",
    "ir",
    "is_cache_enabled",
    "jit",
    "language",
    "layout",
    "load",
    "math",
    "next_power_of_2",
    "ops",
    "par_compile",
    "ptxsim",
    "schedules",
    "set_log_level",
    "sparse",
    "to_device",
    "tvm",
]

# TileLang's module paths, such as `tilery.utils.tensor`, are kept together in one folder.
__path__.append(os.path.join(os.path.dirname(__file__), "compat"))

_HOMES = {
    name: module
    for module, names in {
        "arrays.device": "DeviceArray",
        "autotuner": "autotune",
        "compat": "set_log_level",
        "dtypes": "DataType",
        "errors": "ArgumentError CompileError FormatError KernelError TargetError TileryError TileryWarning",
        "jit": "jit",
        "kernel": "IRModule JITKernel Kernel PassConfigKey compile par_compile",
        "kernel.export.loading": "load",
        "kernel.transfer": "to_device",
        "language.script": "from_source",
        "layout": "Fragment Layout",
        "math": "cdiv next_power_of_2",
        "profiler": "Profiler TensorSupplyType",
        "settings": "disable_cache enable_cache is_cache_enabled",
        "sparse.evaluation": "evaluate",
        "sparse.subscripts": "einsum",
        "targets": "Target",
    }.items()
    for name in names.split()
}


def _resolve(name: str) -> Any:
    if name in _HOMES:
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        globals()[name] = getattr(home, "DType" if name == "DataType" else name)
        return globals()[name]
    if name.isidentifier() and not name.startswith("_"):
        try:
            return importlib.import_module(f"{__name__}.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"{__name__}.{name}":
                raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return _resolve(name)

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the package `tilery.jit` would otherwise hide the function of that name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*globals(), *__all__})


sys.modules[__name__].__class__ = _Package
