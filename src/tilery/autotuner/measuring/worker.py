"""The process in which trials run, so that a crash or a hang costs one candidate.

It is a fresh interpreter and no `multiprocessing` child: it imports nothing of the user's, and a daemonic
process may start it.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tilery import settings
from tilery.autotuner.measuring import host_lock
from tilery.autotuner.measuring.snapshot import Snapshot
from tilery.autotuner.measuring.trial import Outcome, Results, Trial, run_trial
from tilery.drivers.supervision import kill_group
from tilery.errors import TileryError

_POLL_SECONDS = 0.1
_LAST_WORDS_BYTES = 2000
_BOOTSTRAP = f"""\
import sys
sys.path = [sys.argv[3], *sys.path, *sys.argv[4:]]
from {__name__} import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""


class Worker:
    """The parent's end. One thread at a time may run trials; any may `kill`."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._inputs_token: str | None = None
        self._is_ready = False
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            paths = [str(Path(__file__).parents[3]), *(path for path in sys.path if isinstance(path, str))]
            numbers = str(theirs.fileno()), str(os.getpid())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-Wignore", "-c", _BOOTSTRAP, *numbers, *paths],
                env={**os.environ, "TILERY_DISABLE_CACHE": str(int(not settings.is_cache_enabled()))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # A T.print would print thousands of times.
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            self._connection = Connection(ours.detach())

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, trial: Trial, inputs: Snapshot) -> tuple[Outcome, Results | None]:
        try:
            if not self._is_ready:
                with host_lock.working():  # Its imports would disturb another worker's timing.
                    self._is_ready = self._receive()
            self._errors.seek(0)
            self._errors.truncate()
            self._connection.send((trial, None if inputs.token == self._inputs_token else inputs))
            self._inputs_token = inputs.token
            return self._receive()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            reason = self._cause_of_death(trial.budget.timeout_s)
            if not self._is_ready:
                raise TileryError(f"the autotuner's worker process did not start: {reason}") from None
            return Outcome("failed", reason=reason), None
        except BaseException:
            self.kill()
            raise

    def _receive(self) -> Any:
        while not self._connection.poll(_POLL_SECONDS):
            if not self.is_alive:
                raise EOFError
        return self._connection.recv()

    def _cause_of_death(self, timeout_s: float) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self.kill()
        if status == -signal.SIGALRM:
            return f"timed out: still running at the timeout of {timeout_s:g} s"
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        last_words = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        if status >= 0:
            return ": ".join([f"crashed with exit status {status}", *last_words])
        name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
        return ": ".join([f"crashed with {name} ({signal.strsignal(-status)})", *last_words])

    def kill(self) -> int:
        kill_group(self._process)
        return self._process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._errors.close()


def serve(descriptor: int, parent: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    connection = Connection(descriptor)
    inputs = Snapshot((), ())
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send(True)
        while True:
            trial, new_inputs = connection.recv()
            inputs = new_inputs or inputs
            connection.send(run_trial(trial, inputs))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)
