"""Sends a kernel to another process, which may be on another kind of machine."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.abi import Artifact, CompileOptions
from tilery.cache import code_digest
from tilery.compiler import compile_cached
from tilery.compiler.editing import Edit, with_edit
from tilery.drivers.processor import host_system
from tilery.errors import CompileError
from tilery.kernel.kernel import Kernel
from tilery.targets import Target

TUNED_ATTRIBUTES = ("config", "latency", "ref_latency")


def reduce_kernel(kernel: Kernel) -> tuple[Any, ...]:
    tuned = {name: getattr(kernel, name) for name in TUNED_ATTRIBUTES}
    return _arrive, (kernel.artifact, _origin()), tuned


def _origin() -> tuple[str, str]:
    return host_system(), code_digest()


def _arrive(artifact: Artifact, origin: tuple[str, str]) -> Kernel:
    options = _for_this_cpu(artifact.options)
    if _is_usable(artifact, origin, options.target):
        return Kernel(artifact, from_cache=True)
    if artifact.edited_file is not None:
        # The edit was made for this plan, whose scratch memory another CPU's would lay out differently.
        edit = Edit(artifact.kernel_source, artifact.edited_file)
        try:
            return Kernel(with_edit(replace(artifact, options=options), edit))
        except CompileError as error:
            error.hint = "the edit was made on another kind of machine; make it again on this one"
            raise
    rebuilt, from_cache = compile_cached(artifact.func, options)
    return Kernel(rebuilt, from_cache=from_cache)


def _is_usable(artifact: Artifact, origin: tuple[str, str], target: Target) -> bool:
    # An export needs no compiler, and an edit keeps its vector width, so neither gains from a rebuild.
    if artifact.cpu is not None and (artifact.is_exported or (artifact.edited_file and origin == _origin())):
        return origin[0] == host_system() and artifact.cpu.runs_here
    if artifact.cpu is None and artifact.is_exported:
        return True
    return origin == _origin() and (artifact.cpu is None or artifact.cpu == target.cpu)


def _for_this_cpu(options: CompileOptions) -> CompileOptions:
    if options.target.kind == "cpu" and not options.target.cpu.runs_here:
        return replace(options, target=Target("cpu"))
    return options
