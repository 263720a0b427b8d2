"""Which back end serves which kind of target. Each is imported on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from tilery.abi import CompileOptions
from tilery.backends import Backend
from tilery.errors import TargetError
from tilery.targets import Target

if TYPE_CHECKING:
    from tilery.backends.gpu.host.driver import Driver
    from tilery.backends.gpu.host.views import Place

# The package, and the class in its `backend` module.
BACKENDS = {
    "cpu": ("cpu", "CpuBackend"),
    "interpreter": ("interpreter", "InterpreterBackend"),
    "cuda": ("cuda", "CudaBackend"),
    "cuda-sim": ("cuda", "CudaBackend"),
    "hip": ("hip", "HipBackend"),
    "metal": ("metal", "MetalBackend"),
    "opencl": ("opencl", "OpenClBackend"),
    "vulkan": ("wgsl", "WgslBackend"),
    "webgpu": ("wgsl", "WgslBackend"),
}


def backend_for(options: CompileOptions) -> Backend:
    kind = options.target.kind
    if kind not in BACKENDS:
        raise TargetError(
            f"Tilery has no back end for the {kind} target", hint=f"compile for one of {', '.join(BACKENDS)}"
        )
    package, name = BACKENDS[kind]
    backend: Backend = getattr(importlib.import_module(f"tilery.backends.{package}.backend"), name)(options)
    return backend


def gpu_driver(target: Target | str, place: Place | None = None) -> Driver:
    from tilery.backends.gpu.host.backend import GpuBackend

    backend = backend_for(CompileOptions(Target(target)))
    assert isinstance(backend, GpuBackend)
    return backend.driver(place)
