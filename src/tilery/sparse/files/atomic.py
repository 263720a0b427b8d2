"""Replacing a file in one step."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, or of what it links to, only once it is complete."""
    real = Path(os.path.realpath(path))
    if real.exists() and not real.is_file():
        raise OSError(errno.EISDIR if real.is_dir() else errno.EINVAL, "Not a regular file", str(path))
    partial = real.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if real.exists():
                partial.chmod(real.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(real)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
