"""The environment variables. Each is read when it is needed, and an empty one counts as unset."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

from tilery.errors import TileryError

MAX_THREADS = 1024
DEFAULT_CACHE_MAX_SIZE = "1G"

_SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)

# What `enable_cache` or `disable_cache` last chose. It overrides the environment.
_cache_switch: bool | None = None


def _read(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def default_target() -> str | None:
    return _read("TILERY_TARGET") or _read("TILELANG_DEFAULT_TARGET")


def c_compiler() -> str | None:
    return _read("TILERY_CC")


def dump_dir() -> Path | None:
    return _directory("TILERY_DUMP_DIR")


def override_dir() -> Path | None:
    return _directory("TILERY_OVERRIDE_DIR")


def _directory(name: str) -> Path | None:
    chosen = _read(name)
    return None if chosen is None else Path(os.path.abspath(os.path.expanduser(chosen)))


def num_threads() -> int:
    """How many threads share a CPU kernel's blocks, the caller included."""
    text = _read("TILERY_NUM_THREADS")
    if text is None:
        return min(usable_cores(), MAX_THREADS)
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_THREADS):
        raise TileryError(
            f"TILERY_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, but is {text!r}",
            hint="unset it to use every core that this process may use",
        )
    return int(text)


def usable_cores() -> int:
    """The cores in this process's affinity mask, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no control group, or a quota of "max"
        return cores


def cache_dir() -> Path:
    chosen = _read("TILERY_CACHE_DIR") or _read("TILELANG_CACHE_DIR")
    if chosen is not None:
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    import platformdirs

    return platformdirs.user_cache_path("tilery")


def cache_max_bytes() -> int:
    text = _read("TILERY_CACHE_MAX_SIZE") or DEFAULT_CACHE_MAX_SIZE
    size = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", text.upper())
    if size is None:
        raise TileryError(f"TILERY_CACHE_MAX_SIZE must be a size such as 500M or 2G, but is {text!r}")
    return int(float(size[1]) * (1 << 10 * " KMGT".index(size[2] or " ")))


def is_cache_enabled() -> bool:
    """Whether Tilery may use its cache directory."""
    if _cache_switch is not None:
        return _cache_switch
    name = "TILERY_DISABLE_CACHE" if _read("TILERY_DISABLE_CACHE") else "TILELANG_DISABLE_CACHE"
    return not _is_on(name)


def are_tuning_records_enabled() -> bool:
    return is_cache_enabled() and not _is_on("TILELANG_AUTO_TUNING_DISABLE_CACHE")


def _is_on(name: str) -> bool:
    text = _read(name) or "0"
    if text.lower() not in _SWITCH_WORDS:
        raise TileryError(f"{name} must be 0 or 1, but is {text!r}")
    return _SWITCH_WORDS[text.lower()]


def enable_cache() -> None:
    """Use the cache directory, whatever TILERY_DISABLE_CACHE says."""
    global _cache_switch
    _cache_switch = True


def disable_cache() -> None:
    """Neither read nor write the cache directory."""
    global _cache_switch
    _cache_switch = False
