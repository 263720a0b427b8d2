"""Tuning records: one JSON file for each problem and kind of machine, which no eviction touches."""

from __future__ import annotations

import contextlib
import json
import math
import re
import typing
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tilery import settings
from tilery.autotuner.identity import digest
from tilery.autotuner.measuring.trial import Outcome, Status
from tilery.cache import make_private_directory, read_private, write_atomically
from tilery.cache.directory import TUNING
from tilery.errors import TileryWarning

# Every later release reads this version. Fields may be added without raising it.
RECORD_VERSION = 1


class Row(NamedTuple):
    config: str  # for people
    program: str | None  # the digest of what was traced
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Record:
    machine: str
    # The rows' program digests can be compared only with those of an equal basis: one release, one size.
    basis: str
    rows: Mapping[str, Row]  # by candidate
    winner: str | None = None  # None while the search is unfinished
    ref_latency_ms: float | None = None

    @property
    def outcomes(self) -> dict[str, Outcome]:
        return {name: row.outcome for name, row in self.rows.items()}


class Records:
    """Those of one problem. An unfinished search has a file of its own, so it never replaces a winner."""

    def __init__(self, key: Mapping[str, Any]) -> None:
        self._key = key
        self._is_enabled = settings.are_tuning_records_enabled()

    def _path(self, machine: str, is_finished: bool) -> Path:
        name = re.sub(r"\W", "_", self._key["kernel"], flags=re.ASCII)[:60]
        suffix = "json" if is_finished else "unfinished.json"
        return settings.cache_dir() / TUNING / f"{name}-{digest([self._key, machine])}.{suffix}"

    def load(self, machine: str, *, is_finished: bool) -> Record | None:
        """A damaged record counts as none."""
        if not self._is_enabled:
            return None
        try:
            record = _parse(json.loads(read_private(self._path(machine, is_finished))))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        return record if record.machine == machine and is_finished == (record.winner is not None) else None

    def save(self, record: Record) -> None:
        if not self._is_enabled:
            return
        rows = {
            name: {"config": row.config, "program": row.program, **row.outcome._asdict()}
            for name, row in record.rows.items()
        }
        document = {
            "version": RECORD_VERSION,
            "key": self._key,
            "machine": record.machine,
            "basis": record.basis,
            "winner": record.winner,
            "ref_latency_ms": record.ref_latency_ms,
            "candidates": rows,
        }
        path = self._path(record.machine, record.winner is not None)
        try:
            make_private_directory(path.parent)
            write_atomically(path, json.dumps(document, indent=1).encode() + b"\n")
        except OSError as error:
            self._is_enabled = False
            message = f"cannot keep tuning records in {path.parent}: {error.strerror}"
            warnings.warn(message, TileryWarning, stacklevel=1)

    def discard_unfinished(self, machine: str) -> None:
        if self._is_enabled:
            with contextlib.suppress(OSError):
                self._path(machine, is_finished=False).unlink()


def _parse(document: Any) -> Record:
    rows = {
        name: Row(row["config"], row["program"], Outcome(row["status"], row["latency_ms"], row["reason"]))
        for name, row in document["candidates"].items()
    }
    winner, ref_latency_ms = document["winner"], document["ref_latency_ms"]
    if not (
        document["version"] == RECORD_VERSION
        and all(_is_sound(row.outcome) for row in rows.values())
        and (winner is None or _is_time(rows[winner].outcome.latency_ms))
        and (ref_latency_ms is None or _is_time(ref_latency_ms))
    ):
        raise ValueError
    return Record(document["machine"], document["basis"], rows, winner, ref_latency_ms)


def _is_sound(outcome: Outcome) -> bool:
    if outcome.status in ("timed", "dropped"):
        return _is_time(outcome.latency_ms)
    is_failure = outcome.status in typing.get_args(Status) and outcome.latency_ms is None
    return is_failure and isinstance(outcome.reason, str)


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf
