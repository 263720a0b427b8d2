"""An `Artifact` from the disk cache if it is there, else from the compiler."""

from __future__ import annotations

import re
from typing import NamedTuple

from tilery import settings
from tilery.abi import Artifact, CompileOptions
from tilery.backends.registry import backend_for
from tilery.cache import Entry
from tilery.ir import PrimFunc
from tilery.passes import runner

# What makes a binary depend on more than the key holds: the user's headers, or this very processor.
_OUTSIDE_FLAG = re.compile(r"-I.*|-fp(rofile-use|lugin).*|-W[apl],.*|-m\w+=native")
_OUTSIDE_HEADER = re.compile(r'^\s*#\s*include\s*("|</)', re.MULTILINE)


class Compiled(NamedTuple):
    artifact: Artifact
    from_cache: bool  # whether no compiler ran, or will run to load it


def compile_cached(func: PrimFunc, options: CompileOptions) -> Compiled:
    backend = backend_for(options)
    entry = None
    if settings.is_cache_enabled() and not any(map(_OUTSIDE_FLAG.fullmatch, options.compile_flags)):
        # Passes that were not verified must not stand in for passes that are.
        entry = Entry(func, options, backend.toolchain(), runner.verify_by_default)
        if (stored := entry.load()) is not None:
            return Compiled(stored, backend.loads_without_compiling())

    from tilery.compiler.driver import compile_artifact

    artifact = compile_artifact(func, options)
    if entry is not None and not _OUTSIDE_HEADER.search(artifact.kernel_source):
        entry.store(artifact)
    return Compiled(artifact, False)
