"""Makes TileLang's and TVM's names import Tilery, and "cuda" mean this machine where it has no such GPU."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from tilery.errors import TileryError, TileryWarning

_ALIASES = {"tilelang": "tilery", "tvm": "tilery.tvm"}


def install() -> None:
    """From now on `tilelang` and `tvm` import Tilery, and with no GPU, "cuda" means the CPU."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    for name, ours in _ALIASES.items():
        if name in sys.modules and sys.modules[name] is not sys.modules.get(ours):
            raise TileryError(
                f"{name} has been imported already, so Tilery cannot take its name",
                hint=f"call tilery.compat.install() before the first import of {name}",
            )
    from tilery.drivers.devices import attached
    from tilery.targets import target

    sys.meta_path.insert(0, _Finder())
    if not attached("cuda"):
        target.absent_kinds["cuda"] = _announce
    if "torch" in sys.modules:
        _redirect_tensors()


@functools.cache
def _announce() -> None:
    from tilery.targets import Target

    message = f'no CUDA device is available: "cuda" tensors are on the CPU, and kernels run on "{Target()}"'
    warnings.warn_explicit(message, TileryWarning, "tilery.compat", 0)


def _redirect_tensors() -> None:
    if not sys.modules["torch"].cuda.is_available():
        from tilery.compat.cpu_tensors import redirect

        redirect(_announce)


def _our_name(name: str) -> str | None:
    top, dot, rest = name.partition(".")
    return _ALIASES[top] + dot + rest if top in _ALIASES else None


class _Finder:
    """An alias is the very same module, so that classes and settings are shared between the two names."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name == "torch":
            return _followed_by_redirection(PathFinder.find_spec(name))
        ours = _our_name(name)
        if ours is None or importlib.util.find_spec(ours) is None:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = _our_name(module.__name__)
        assert ours is not None
        sys.modules[module.__name__] = importlib.import_module(ours)


def _followed_by_redirection(spec: ModuleSpec | None) -> ModuleSpec | None:
    """PyTorch is left for the script to import."""
    if spec is not None and spec.loader is not None:
        load = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            load(module)
            _redirect_tensors()

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
    return spec
