"""What a search shows on standard error: a progress bar, and then a table."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from tilery.autotuner.measuring.tasks import ranking
from tilery.autotuner.records import Record

# Takes what is going on, how many steps of it are done, and how many there are.
ShowProgress = Callable[[str, int, int], None]


@contextlib.contextmanager
def progress_bar(name: str) -> Iterator[ShowProgress]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    # Without a thread that redraws it, which would take a core from the candidate being timed.
    with progress.Progress(
        *columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task(f"tuning {name}")
        yield lambda doing, done, total: bar.update(
            task, description=f"tuning {name}: {doing}", completed=done, total=total, refresh=True
        )


def table_text(record: Record) -> str:
    """The fastest first, and then each failure with its reason."""
    ranked = ranking(record.outcomes)
    best_ms = record.rows[ranked[0]].outcome.latency_ms or 0
    lines = [("config", "time (ms)", "")]
    for name in dict.fromkeys([*ranked, *record.rows]):
        config, _, (status, latency_ms, reason) = record.rows[name]
        if latency_ms is None:
            lines.append((config, "-", f"failed: {' '.join((reason or '').split())}"))
        else:
            ratio = f"{latency_ms / best_ms:.2f}x" if best_ms else ""
            note = "best" if name == record.winner else ratio + ", dropped early" * (status == "dropped")
            lines.append((config, time_text(latency_ms), note))
    if record.ref_latency_ms is not None:
        lines.append(("(the reference)", time_text(record.ref_latency_ms), ""))
    left, right = (max(len(line[column]) for line in lines) for column in (0, 1))
    return "\n".join(f"{config:<{left}}  {time:>{right}}  {note}".rstrip() for config, time, note in lines)


def time_text(time_ms: float) -> str:
    return np.format_float_positional(time_ms, precision=4, unique=False, fractional=False, trim="-")
