"""Keeps one user's tuners on a host out of one another's way: many may compile, or one may time."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator

_POLL_SECONDS = 0.005
# A holder may have been suspended. Noisy times are better than none.
_PATIENCE_SECONDS = 300


@contextlib.contextmanager
def timing() -> Iterator[None]:
    # Holding the gate keeps new compilers out, which could otherwise overlap for ever.
    with _locked("gate", fcntl.LOCK_EX), _locked("cores", fcntl.LOCK_EX):
        yield


@contextlib.contextmanager
def working() -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with _locked("gate", fcntl.LOCK_EX):
            held.enter_context(_locked("cores", fcntl.LOCK_SH))
        yield


@contextlib.contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    """Where the file cannot be had, there is no lock."""
    path = os.path.join(tempfile.gettempdir(), f"tilery-tuning-{os.getuid()}-{name}.lock")
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            held.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.geteuid() and _acquire(descriptor, mode):
                # Closing would not do, if a forked child has the file open too.
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _acquire(descriptor: int, mode: int) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        time.sleep(_POLL_SECONDS)
    return False
