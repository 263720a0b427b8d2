"""Files that only their owner can have written, and that appear whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
import time
from pathlib import Path

DRAFT_NAME = re.compile(r"\.draft-[0-9a-f]{16}")

# A draft lives for milliseconds, so the writer of one this old has been killed.
_ABANDONED_SECONDS = 600


def make_private_directory(path: Path) -> Path:
    """Create `path` if need be, and then `check_private_directory`."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    return check_private_directory(path)


def check_private_directory(path: Path) -> Path:
    """Raise an `OSError` unless `path` is a directory that no other user can write to or replace."""
    own, parent = path.lstat(), path.parent.stat()
    if not (stat.S_ISDIR(own.st_mode) and _is_ours_alone(own)):
        raise PermissionError(errno.EPERM, f"{path} is a link, or another user can write to it")
    # With a group for each user, the usual umask lets that group write.
    strangers = stat.S_IWOTH | (stat.S_IWGRP if parent.st_gid != os.getegid() else 0)
    is_open = parent.st_mode & strangers and not parent.st_mode & stat.S_ISVTX
    if is_open or parent.st_uid not in (0, os.geteuid()):
        raise PermissionError(errno.EPERM, f"another user can write to {path.parent}")
    return path


def read_private(path: Path) -> bytes:
    """The contents of a regular file that no other user can have written. Else an `OSError`."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not (stat.S_ISREG(status.st_mode) and _is_ours_alone(status)):
            raise PermissionError(errno.EPERM, f"{path} is not a private file")
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            return file.readall()
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o600) -> None:
    """Replace `path` in one step. Nothing is synced, so a reader must be able to tell damage."""
    draft = path.with_name(f".draft-{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def remove_abandoned_drafts(directory: Path) -> None:
    for name in filter(DRAFT_NAME.fullmatch, os.listdir(directory)):
        with contextlib.suppress(OSError):  # Its writer has finished.
            if time.time() - (directory / name).lstat().st_mtime > _ABANDONED_SECONDS:
                (directory / name).unlink()


def _is_ours_alone(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
