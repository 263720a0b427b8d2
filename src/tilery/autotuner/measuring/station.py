"""The worker that a search has in this process, which may be the caller's or one of an executor's."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError

from tilery.autotuner.measuring.snapshot import Snapshot
from tilery.autotuner.measuring.trial import Outcome, Results, Trial
from tilery.autotuner.measuring.worker import Worker

# An executor gives no way to tell each of its processes that a search is over.
_IDLE_SECONDS = 5

_stations: dict[str, Station] = {}


class Station:
    """Keeps one worker between trials, and replaces it when it dies."""

    def __init__(self, search: str, *, is_remote: bool) -> None:
        self._search = search
        self._is_remote = is_remote
        self._turn = threading.RLock()
        self._worker: Worker | None = None
        self._idle_timer: threading.Timer | None = None
        self._is_closed = False

    def start(self) -> Worker:
        with self._turn:
            if self._worker is not None and not self._worker.is_alive:
                self._dismiss()
            if self._worker is None and not self._is_closed:
                self._worker = Worker()
            if self._worker is None or self._is_closed:
                raise CancelledError
            return self._worker

    def run(self, trial: Trial, inputs: Snapshot) -> tuple[Outcome, Results | None]:
        with self._turn:
            if self._idle_timer is not None:
                self._idle_timer.cancel()
            try:
                return self.start().run(trial, inputs)
            finally:
                if self._is_remote:
                    self._idle_timer = threading.Timer(_IDLE_SECONDS, self._retire)
                    self._idle_timer.daemon = True
                    self._idle_timer.start()

    def close(self) -> None:
        """End the running trial, and refuse those that wait."""
        self._is_closed = True
        if (worker := self._worker) is not None:
            worker.kill()
        self._dismiss()

    def _retire(self) -> None:
        with self._turn:
            if self._idle_timer is threading.current_thread():
                self._dismiss()
                if _stations.get(self._search) is self:
                    del _stations[self._search]

    def _dismiss(self) -> None:
        with self._turn:
            if self._worker is not None:
                self._worker.close()
                self._worker = None


def station_for(search: str) -> Station:
    return _stations.setdefault(search, Station(search, is_remote=True))


@contextlib.contextmanager
def home_station(search: str) -> Iterator[Station]:
    """The station of the process that searches. Nothing of it runs on after the block."""
    station = _stations[search] = Station(search, is_remote=False)
    try:
        yield station
    finally:
        station.close()
        del _stations[search]


os.register_at_fork(after_in_child=_stations.clear)
