"""The machine and the libraries that figures come from."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import tilery
from tilery.drivers.c_compiler import find_c_compiler

LIBRARIES = ("tilery", "numpy", "scipy", "torch", "transformers", "mkl", "numba", "triton", "tilelang")
# Variables that choose a library's threads or its code.
_SPEED_VARIABLES = re.compile(
    r"(TILERY|NUMBA)_NUM_THREADS|(OMP|GOMP|KMP|MKL|OPENBLAS)_\w+|ATEN_CPU_CAPABILITY"
)


def describe():
    target = tilery.Target("cpu")
    return {
        "processor": _processor(),
        "architecture": target.cpu.arch,
        "vector_bytes": target.cpu.vector_bytes,
        "threads": target.num_processors,
        "last_level_cache_bytes": last_level_cache_bytes(),
        "system": platform.system(),
    }


def _processor():
    with contextlib.suppress(OSError):
        if name := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return " ".join(re.sub(r"\((R|TM)\)| Processor", "", name[1]).split())
    return platform.processor() or platform.machine()


def last_level_cache_bytes(cpus=Path("/sys/devices/system/cpu")):
    """Of all the machine's caches of that level together, or None if Linux does not say."""
    caches = set()
    for folder in cpus.glob("cpu*/cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            level, sharers, size = (
                (folder / name).read_text() for name in ("level", "shared_cpu_list", "size")
            )
            caches.add((int(level), sharers, int(size.strip().removesuffix("K")) << 10))
    last = max((level for level, _, _ in caches), default=None)
    return sum(size for level, _, size in caches if level == last) or None


def versions():
    found = {"python": platform.python_version(), "C compiler": find_c_compiler().version}
    for library in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


def speed_variables():
    return {
        name: Path(value).name
        for name, value in sorted(os.environ.items())
        if _SPEED_VARIABLES.fullmatch(name)
    }
