"""Lets one thread end the tools, such as a C compiler, that another is waiting for."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.1


class Supervisor:
    """Runs each tool in a process group of its own, since a compiler's driver starts further processes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[str]] = set()
        self._is_stopped = False

    def run(
        self, command: Sequence[str], timeout: float | None = None, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        with self._lock:
            if self._is_stopped:
                raise SystemExit
            process = subprocess.Popen(command, process_group=0, **options)
            self._running.add(process)
        with process:
            try:
                output, errors = process.communicate(timeout=timeout)
            finally:
                kill_group(process)
                self._running.discard(process)
        if self._is_stopped:  # What a killed tool printed must not be taken for its answer.
            raise SystemExit
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def stop(self) -> None:
        """Kill the tools, and end each thread that waits for one or starts one."""
        with self._lock:
            self._is_stopped = True
            for process in tuple(self._running):
                kill_group(process)


supervisor: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


def run_tool(command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[str]:
    """`subprocess.run`, under this thread's supervisor if it has one."""
    if chosen := supervisor.get():
        return chosen.run(command, **options)
    if not _takes_interrupts():
        return subprocess.run(command, **options)
    # On this thread, an interrupt could come after the tool has started and before it is known.
    own = Supervisor()
    try:
        return interruptibly(lambda: own.run(command, **options))
    finally:
        own.stop()


def interruptibly(work: Callable[[], _Result]) -> _Result:
    """Call into a library that does not return to Python for long, and still answer Ctrl-C at once."""
    if not _takes_interrupts():
        return work()
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="tilery-build", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(_POLL_SECONDS)  # The signal may have woken another thread than this one.
    return outcome.result()


def _takes_interrupts() -> bool:
    return threading.current_thread() is threading.main_thread()


def kill_group(leader: subprocess.Popen[Any]) -> None:
    if leader.returncode is None:  # Once it is reaped, its number may be another's.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader.pid, signal.SIGKILL)
