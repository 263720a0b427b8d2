"""Builds the runtime library once per machine, and loads it once per process."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from tilery import settings
from tilery.drivers.c_compiler import BuildError, CCompiler, find_c_compiler
from tilery.drivers.processor import host_arch
from tilery.drivers.shared_library import SharedLibrary
from tilery.errors import TargetError, TileryError

_SERVICES = ("entry.h", "runtime.h", "pool.c", "call.c")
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
            _library = SharedLibrary(_stored_or_built(), "runtime")
        return _library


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


def _stored_or_built() -> bytes:
    """A file is named for what it was built from and for its contents, so damage shows."""
    recipe = repr((_all_sources(), _ARGUMENTS, sys.platform, host_arch(), _libc_version()))
    stem = f"runtime-{_digest(recipe.encode())}"
    for directory in _directories():
        for path in directory.glob(f"{stem}-*.so"):
            with contextlib.suppress(OSError):
                binary = path.read_bytes()
                if path.name == f"{stem}-{_digest(binary)}.so":
                    return binary
        if os.access(directory, os.W_OK | os.X_OK):
            binary = build_runtime_library(find_c_compiler())
            with contextlib.suppress(OSError):  # On a full disk, the next process builds it again.
                _publish(directory / f"{stem}-{_digest(binary)}.so", binary)
            return binary
    return build_runtime_library(find_c_compiler())


def _directories() -> Iterator[Path]:
    """The cache, and then a private temporary directory, for when the cache is off or cannot be written."""
    if settings.is_cache_enabled():
        with contextlib.suppress(OSError):
            settings.cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
            directory = settings.cache_dir() / "runtime"
            directory.mkdir(mode=0o700, exist_ok=True)
            yield directory
    with contextlib.suppress(OSError):
        directory = Path(tempfile.gettempdir(), f"tilery-runtime-{os.getuid()}")
        directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022:
            yield directory


def _publish(path: Path, binary: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            file.write(binary)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _libc_version() -> str | None:
    # Machines that share a home directory may differ in it.
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        return None


def _replace_lock() -> None:
    global _lock
    _lock = threading.Lock()


# The thread that held it does not exist in a forked child.
os.register_at_fork(after_in_child=_replace_lock)
