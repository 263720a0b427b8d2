"""Finds ROCm's libraries."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

INSTALL_HINT = "install ROCm 6 or later, or conda-forge's hip-runtime-amd, and set ROCM_PATH to its folder"
_SYSTEM_FOLDERS = ("/opt/rocm/lib", "/usr/local/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib")


def find_library(name: str) -> Path | None:
    """The first `libNAME.so`, of any version."""
    for folder in _folders():
        if found := sorted(folder.glob(f"lib{name}.so*")):
            return found[0]
    return None


def loaded_library(name: str) -> str | None:
    """The copy that this process already uses, such as PyTorch's own."""
    try:
        mapped = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return None
    return next((line[line.index("/") :] for line in mapped if f"/lib{name}.so" in line), None)


def _folders() -> Iterator[Path]:
    for variable in ("ROCM_PATH", "HIP_PATH", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            yield Path(prefix, "lib")
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    yield from map(Path, (f"{sys.prefix}/lib", *_SYSTEM_FOLDERS))
    if (torch := sys.modules.get("torch")) and torch.__file__:
        yield Path(torch.__file__).with_name("lib")
