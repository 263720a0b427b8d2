"""`tilery cache info|clear` and `tilery export`."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path

from tilery import settings
from tilery.cache import directory
from tilery.cache.directory import DEBUG, KERNELS, RUNTIME, TUNING, StoredFile
from tilery.cli.arguments import run_time_names
from tilery.cli.assignments import as_words
from tilery.cli.programs import prepare
from tilery.cli.reporting import Report
from tilery.errors import TileryError

_LABELS = {
    KERNELS: "kernels",
    RUNTIME: "runtime libraries",
    DEBUG: "debug libraries",
    TUNING: "tuning records",
}


class CacheAction(StrEnum):
    INFO = "info"
    CLEAR = "clear"


def cache(action: CacheAction, with_tuning: bool) -> Report:
    try:
        return _info() if action is CacheAction.INFO else _clear(with_tuning)
    except OSError as error:
        raise TileryError(f"cannot use {error.filename or settings.cache_dir()}: {error.strerror}") from None


def _info() -> Report:
    root, is_enabled, cap = settings.cache_dir(), settings.is_cache_enabled(), settings.cache_max_bytes()
    found = {
        folder: [file for file in directory.stored_files(folder) if not file.is_draft] for folder in _LABELS
    }
    heading = f"{root}{'' if is_enabled else ' (turned off)'}, for up to {_size(cap)} of kernels"
    data = {"directory": str(root), "enabled": is_enabled, "max_size_bytes": cap}
    return _report(heading, data, found)


def _clear(with_tuning: bool) -> Report:
    root = settings.cache_dir()
    removed = {folder: directory.clear(folder) for folder in _LABELS if with_tuning or folder != TUNING}
    report = _report(f"Removed from {root}", {"directory": str(root)}, removed)
    if directory.stored_files(TUNING) and not with_tuning:
        return report._replace(text=f"{report.text}\nTuning records are kept; --tuning removes them too.")
    return report


def _report(heading: str, data: dict[str, object], files: dict[str, list[StoredFile]]) -> Report:
    lines = [heading]
    for folder, found in files.items():
        size_bytes = sum(file.size_bytes for file in found)
        lines.append(f"  {_LABELS[folder]:18}{len(found):7}{_size(size_bytes):>12}")
        data[folder] = {"count": len(found), "size_bytes": size_bytes}
    return Report("\n".join(lines), data)


def _size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size_bytes} B"


def export(reference: str, assignments: Sequence[str], folder: Path, target: str | None) -> Report:
    program = prepare(reference, assignments, (), target)
    kernel = program.compile(program.target)
    kernel.export(folder)
    names = sorted(path.name + "/" * path.is_dir() for path in folder.iterdir())
    data = {"kernel": program.name, "target": str(kernel.target), "directory": str(folder), "files": names}
    lines = [f"Exported {program.name} to {folder}: {', '.join(names)}"]
    dynamic = run_time_names(kernel.params)
    fixed = {name: value for name, value in program.assumed.items() if name not in dynamic}
    if fixed:
        lines.append(f"It is compiled for {as_words(fixed)}.")
    return Report("\n".join(lines), {**data, "assumed": fixed})
