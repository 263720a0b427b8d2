"""The cache's folder of kernels: a file for each entry, whose modification time is its last use.

There is no index and no lock, so nothing can go stale when a process is killed.
"""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from tilery import settings
from tilery.drivers import private_files
from tilery.drivers.shared_library import DEBUG_LIBRARY_NAME
from tilery.errors import TileryWarning

KERNELS, RUNTIME, DEBUG, TUNING = "kernels", "runtime", "debug", "tuning"

# The names of what Tilery writes in each folder. Nothing else is ever counted or removed.
_OUR_NAMES = {
    KERNELS: re.compile(r"[0-9a-f]{64}\.kernel"),
    RUNTIME: re.compile(r"runtime-[0-9a-f]{24}-[0-9a-f]{24}\.so"),
    DEBUG: DEBUG_LIBRARY_NAME,
    TUNING: re.compile(r"(\w+-)?[0-9a-f]{16,64}(\.unfinished)?\.json"),
}

# A write trims the folder with a probability in proportion to its size, so that trims come this often
# while one cap's worth is written. Each leaves a tenth of the cap free. The chance that this tenth
# fills before the next trim is e**-20.
_TRIMS_PER_CAP = 200
_KEPT_SHARE = 0.9

_warned: dict[Path, object] = {}


class StoredFile(NamedTuple):
    last_used_ns: int
    size_bytes: int
    path: Path

    @property
    def is_draft(self) -> bool:
        return bool(private_files.DRAFT_NAME.fullmatch(self.path.name))


def read(key: str) -> bytes | None:
    path = _path_of(key)
    try:
        private_files.check_private_directory(path.parent)
        contents = private_files.read_private(path)
    except OSError:
        return None
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    return contents


def write(key: str, contents: bytes) -> None:
    """A cache that cannot be written gives one warning in each process."""
    path, cap = _path_of(key), settings.cache_max_bytes()
    try:
        private_files.make_private_directory(path.parent)
        if len(contents) <= cap:
            private_files.write_atomically(path, contents)
        if int(key[:8], 16) / 16**8 * cap <= len(contents) * _TRIMS_PER_CAP:
            _trim(path, cap)
    except OSError as error:
        if _warned.setdefault(path.parent, first := object()) is first:
            warnings.warn(
                f"kernels are not being cached, since {path.parent.parent} cannot be used: "
                f"{error.strerror or error}; set TILERY_CACHE_DIR to a private directory with room",
                TileryWarning,
                stacklevel=1,
            )


def stored_files(folder: str) -> list[StoredFile]:
    """What Tilery wrote in one of the cache's folders. No link is followed or listed."""
    directory = settings.cache_dir() / folder
    if directory.is_symlink() or not directory.is_dir():
        return []
    found = []
    for entry in list(os.scandir(directory)):
        is_ours = _OUR_NAMES[folder].fullmatch(entry.name) or private_files.DRAFT_NAME.fullmatch(entry.name)
        with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
            if is_ours and entry.is_file(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                found.append(StoredFile(status.st_mtime_ns, status.st_size, directory / entry.name))
    return found


def clear(folder: str) -> list[StoredFile]:
    """Remove what Tilery wrote in one of the cache's folders, but for what is being written."""
    files = stored_files(folder)
    finished = [file for file in files if not file.is_draft]
    for file in finished:
        file.path.unlink(missing_ok=True)
    if files:
        private_files.remove_abandoned_drafts(settings.cache_dir() / folder)
    return finished


def _path_of(key: str) -> Path:
    return settings.cache_dir() / KERNELS / f"{key}.kernel"


def _trim(newest: Path, cap: int) -> None:
    private_files.remove_abandoned_drafts(newest.parent)
    files = sorted(file for file in stored_files(KERNELS) if not file.is_draft)
    total = sum(file.size_bytes for file in files)
    for file in files:
        if total > cap * _KEPT_SHARE and file.path != newest:
            file.path.unlink(missing_ok=True)
            total -= file.size_bytes
