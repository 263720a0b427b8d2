"""Runs tracing and compiling on several threads, each under a time limit."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from tilery.drivers.supervision import Supervisor, supervisor
from tilery.errors import TileryError
from tilery.settings import usable_cores

Item = TypeVar("Item")
Guard = Callable[[], contextlib.AbstractContextManager[None]]

_POLL_SECONDS = 0.05
_UNWIND_SECONDS = 1


class _Attempt(threading.Thread, Generic[Item]):
    """A daemon, since one that is stuck in foreign code can only be left behind."""

    def __init__(
        self, work: Callable[[Item], Any], item: Item, guard: Guard, done: queue.SimpleQueue[_Attempt[Item]]
    ) -> None:
        super().__init__(name="tilery-tune", daemon=True)
        self.item = item
        self.result: Any = None
        self.started_at: float | None = None
        self._work, self._guard, self._done = work, guard, done
        self._caller_context = contextvars.copy_context()
        self._supervisor = Supervisor()
        self._held = contextlib.ExitStack()

    def run(self) -> None:
        self._caller_context.run(supervisor.set, self._supervisor)
        try:
            with self._held:
                self._held.enter_context(self._guard())
                self.started_at = time.monotonic()
                self.result = self._caller_context.run(self._work, self.item)
        except BaseException as error:
            self.result = error
        self._done.put(self)

    def abandon(self) -> None:
        self._supervisor.stop()
        if self.is_alive():
            # It ends the thread at its next line of Python, and silently.
            raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in(ctypes.c_ulong(self.ident or 0), ctypes.py_object(SystemExit))
            self.join(_UNWIND_SECONDS)
        self._held.close()


def attempt_each(
    work: Callable[[Item], Any],
    items: Iterable[Item],
    doing: str,
    timeout_s: float,
    guard: Guard = contextlib.nullcontext,
) -> Generator[tuple[Item, Any], None, None]:
    """Each item with what `work` returned or raised, as they finish. Closing it stops the work.

    The time that `guard` takes to enter does not count.
    """
    waiting, width = deque(items), usable_cores()
    running: set[_Attempt[Item]] = set()
    done: queue.SimpleQueue[_Attempt[Item]] = queue.SimpleQueue()
    try:
        while waiting or running:
            while waiting and len(running) < width:
                attempt = _Attempt(work, waiting.popleft(), guard, done)
                running.add(attempt)
                attempt.start()
            try:
                attempt = done.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                now = time.monotonic()
                for attempt in [each for each in running if now - (each.started_at or now) > timeout_s]:
                    attempt.abandon()
                    running.remove(attempt)
                    yield (
                        attempt.item,
                        TileryError(f"timed out: still {doing} at the timeout of {timeout_s:g} s"),
                    )
                continue
            if attempt in running:
                running.remove(attempt)
                if isinstance(attempt.result, BaseException) and not isinstance(attempt.result, Exception):
                    raise attempt.result
                yield attempt.item, attempt.result
    finally:
        for attempt in running:
            attempt.abandon()
