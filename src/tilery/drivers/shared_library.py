"""Loads a shared library from its bytes."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import hashlib
import os
import re
import tempfile
import weakref
from pathlib import Path

from tilery import settings
from tilery.drivers import private_files
from tilery.errors import TargetError

DEBUG_LIBRARY_NAME = re.compile(r"tilery-\w*-[0-9a-f]{24}\.so")
_KEPT_DEBUG_LIBRARIES = 100


class SharedLibrary:
    """Unloaded once nothing refers to it. Its file is removed at once, unless a debugger will need it."""

    def __init__(self, binary: bytes, name: str, *, keep_file: bool = False) -> None:
        if keep_file and (lasting := _load_from_cache(binary, name)):
            self._library = lasting
        else:
            self._load_temporary(binary, name, keep_file)
        # At exit, a daemon thread may still be running the code.
        weakref.finalize(self, _ctypes.dlclose, self._library._handle).atexit = False

    def _load_temporary(self, binary: bytes, name: str, keep_file: bool) -> None:
        try:
            self._library, path = _load(binary, name, None)
        except OSError as error:
            try:  # The temporary directory may be mounted noexec.
                settings.cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
                self._library, path = _load(binary, name, settings.cache_dir())
            except OSError:
                raise TargetError(
                    f"cannot load the compiled code of {name}: {error}",
                    hint="set TMPDIR to a writable directory whose files may be executed",
                ) from None
        if keep_file:
            weakref.finalize(self, _remove, path, os.getpid())
        else:
            os.unlink(path)

    def address_of(self, symbol: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))


def _load_from_cache(binary: bytes, name: str) -> ctypes.CDLL | None:
    """From a file that outlives the process, since a profiler reads its symbols afterwards."""
    if not settings.is_cache_enabled():
        return None
    try:
        directory = private_files.make_private_directory(settings.cache_dir() / "debug")
        stem = re.sub(r"\W", "_", name[:40], flags=re.ASCII)
        path = directory / f"tilery-{stem}-{hashlib.sha256(binary).hexdigest()[:24]}.so"
        if not path.exists() or private_files.read_private(path) != binary:
            private_files.write_atomically(path, binary)
        os.utime(path)
        ours = [file for file in directory.iterdir() if DEBUG_LIBRARY_NAME.fullmatch(file.name)]
        for file in sorted(ours, key=os.path.getmtime)[:-_KEPT_DEBUG_LIBRARIES]:
            file.unlink(missing_ok=True)
        return ctypes.CDLL(str(path))
    except OSError:
        return None


def _load(binary: bytes, name: str, directory: Path | None) -> tuple[ctypes.CDLL, str]:
    descriptor, path = tempfile.mkstemp(prefix=f"tilery-{name[:40]}-", suffix=".so", dir=directory)
    try:
        with open(descriptor, "wb") as file:
            file.write(binary)
        return ctypes.CDLL(path), path
    except BaseException:
        os.unlink(path)
        raise


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's file alone.
        with contextlib.suppress(OSError):
            os.unlink(path)
