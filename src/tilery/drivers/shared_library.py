"""Loads a shared library from its bytes."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import os
import tempfile
import weakref
from pathlib import Path

from tilery import settings
from tilery.errors import TargetError


class SharedLibrary:
    """Unloaded once nothing refers to it. Its file is removed at once, unless a debugger will need it."""

    def __init__(self, binary: bytes, name: str, *, keep_file: bool = False) -> None:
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
        # At exit, a daemon thread may still be running the code.
        weakref.finalize(self, _ctypes.dlclose, self._library._handle).atexit = False

    def address_of(self, symbol: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))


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
