"""This machine's architecture and instruction sets, in the spellings that C compilers use."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

# The compilers' name for each x86 feature that the back end uses: Linux's name, then macOS's.
_X86_FEATURES = {
    "sse4.1": ("sse4_1", "sse4_1"),
    "avx2": ("avx2", "avx2_0"),
    "fma": ("fma", "fma"),
    "f16c": ("f16c", "f16c"),
    **{name: (name, name) for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl")},
    "avx512vnni": ("avx512_vnni", "avx512vnni"),
}


def host_arch() -> str:
    machine = os.uname().machine.lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def host_features() -> frozenset[str]:
    """What the processor has and the operating system has enabled."""
    if host_arch() == "aarch64":
        return frozenset({"neon"})
    if host_arch() != "x86_64":
        return frozenset()
    if sys.platform == "darwin":
        return frozenset(name for name, (_, key) in _X86_FEATURES.items() if _sysctl(f"hw.optional.{key}"))
    else:
        flags = _cpuinfo_flags()
        return frozenset(name for name, (flag, _) in _X86_FEATURES.items() if flag in flags)


@functools.cache
def host_model() -> str:
    """The processor's make and model, as far as the system tells."""
    if sys.platform == "darwin":
        return _sysctl_bytes("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
    wanted = ("model", "cpu family", "CPU implementer", "CPU part")
    try:
        with open("/proc/cpuinfo", errors="replace") as lines:
            return "; ".join(sorted({" ".join(line.split()) for line in lines if line.startswith(wanted)}))
    except OSError:
        return ""


def host_system() -> str:
    """The operating system and its C library, which a binary is linked against."""
    try:
        return f"{sys.platform} {os.confstr('CS_GNU_LIBC_VERSION')}"
    except (ValueError, OSError):
        return sys.platform


def _cpuinfo_flags() -> list[str]:
    try:
        with open("/proc/cpuinfo", errors="replace") as lines:
            return next((line.split() for line in lines if line.startswith("flags")), [])
    except OSError:
        return []


def _sysctl(name: str) -> bool:
    return any(_sysctl_bytes(name))


def _sysctl_bytes(name: str) -> bytes:
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw
