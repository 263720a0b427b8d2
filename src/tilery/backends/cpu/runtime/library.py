"""Builds the runtime library once per machine, and loads it once per process."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from tilery import settings
from tilery.drivers import private_files
from tilery.drivers.c_compiler import BuildError, CCompiler, find_c_compiler
from tilery.drivers.processor import host_arch, host_system
from tilery.drivers.shared_library import SharedLibrary
from tilery.errors import TargetError, TileryError

_SERVICES = ("entry.h", "checks.h", "runtime.h", "pool.c", "call.c")
_ARGUMENTS = (
    *(
        "-O1",
        "-std=gnu11",
        "-fno-strict-aliasing",
        "-w",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-pthread",
    ),
    # CPython's symbols come from the running interpreter.
    *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
    *("pool.c", "call.c", "shim.c", "-lm"),
)

_library: SharedLibrary | None = None
_lock = threading.Lock()


def source(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def service_sources() -> dict[str, str]:
    """The files of the runtime that need no Python."""
    return {name: source(name) for name in _SERVICES}


def runtime_library() -> SharedLibrary:
    global _library
    with _lock:
        if _library is None:
            _library = SharedLibrary(_stored() or _built(), "runtime")
        return _library


def has_runtime_library() -> bool:
    """Whether `runtime_library` would run no compiler."""
    global _library
    with _lock:
        if _library is None and (binary := _stored()):
            _library = SharedLibrary(binary, "runtime")
        return _library is not None


def prepare_runtime_library() -> None:
    """Start on the library in the background, so that a first build overlaps the first kernel's."""

    def prepare() -> None:
        with contextlib.suppress(TileryError):  # It is raised again where the library is needed.
            runtime_library()

    if _library is None and not _lock.locked():
        with contextlib.suppress(RuntimeError):  # no thread can be started
            threading.Thread(target=prepare, name="tilery-runtime").start()


def build_runtime_library(compiler: CCompiler) -> bytes:
    try:
        return compiler.build(_all_sources(), [*compiler.feature_flags(()), *_ARGUMENTS])
    except BuildError as error:
        compiler.check_works()
        raise TargetError(
            f"the C compiler {compiler} cannot build Tilery's runtime: {error.first.message}",
            hint="set TILERY_CC to GCC 9, Clang 10 or later, or to ziglang after: pip install ziglang",
        ) from None


def _all_sources() -> dict[str, str]:
    return service_sources() | {"shim.c": source("shim.c")}


def _stem() -> str:
    # Machines that share a home directory may differ in their C library.
    recipe = repr((_all_sources(), _ARGUMENTS, host_arch(), host_system()))
    return f"runtime-{_digest(recipe.encode())}"


def _stored() -> bytes | None:
    """A file is named for what it was built from and for its contents, so damage shows."""
    stem = _stem()
    for directory in _directories():
        try:
            names = os.listdir(private_files.make_private_directory(directory))
        except OSError:
            continue
        for name in names:
            with contextlib.suppress(OSError):
                binary = private_files.read_private(directory / name) if name.startswith(stem) else b""
                if name == f"{stem}-{_digest(binary)}.so":
                    return binary
        # A cache that can hold a library of its own gets one, so that it is complete.
        if os.access(directory, os.W_OK) and os.statvfs(directory).f_bavail:
            break
    return None


def _built() -> bytes:
    binary = build_runtime_library(find_c_compiler())
    for directory in _directories():
        with contextlib.suppress(OSError):  # If none can be written, the next process builds it again.
            private_files.remove_abandoned_drafts(private_files.make_private_directory(directory))
            private_files.write_atomically(directory / f"{_stem()}-{_digest(binary)}.so", binary)
            break
    return binary


def _directories() -> Iterator[Path]:
    """The cache, and then a private temporary directory, for when the cache is off or cannot be written."""
    if settings.is_cache_enabled():
        yield settings.cache_dir() / "runtime"
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir(), f"tilery-runtime-{os.getuid()}")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _replace_lock() -> None:
    global _lock
    _lock = threading.Lock()


# The thread that held it does not exist in a forked child.
os.register_at_fork(after_in_child=_replace_lock)
