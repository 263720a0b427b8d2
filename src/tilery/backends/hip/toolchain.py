"""HIP source to a code object, and what that takes of a GPU."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tilery.backends.gpu.host.diagnostics import rejection
from tilery.drivers import hiprtc
from tilery.drivers.supervision import run_tool
from tilery.errors import TargetError

_OPTIONS = ("-O3", "-std=c++17", "-fno-strict-aliasing", "-w")


def build_code(library: Path, source: str, arch: str, flags: Sequence[str], edited_file: str | None) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tilery-") as folder:
        given, made = Path(folder, "kernel.hip"), Path(folder, "kernel.co")
        given.write_bytes(source.encode(errors="backslashreplace"))
        command = [
            sys.executable,
            "-I",
            "-S",
            hiprtc.__file__,
            library,
            given,
            made,
            f"--offload-arch={arch}",
        ]
        done = run_tool(
            [*map(str, command), *_OPTIONS, *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode < 0:
            raise TargetError(
                f"hipRTC ({library}) crashed while compiling for {arch}",
                hint="it may not know that architecture: check -arch, or install a newer ROCm",
            )
        if done.returncode:
            raise rejection("hipRTC", done.stdout, source, edited_file)
        return made.read_bytes()


def largest(code: bytes, key: str) -> int:
    """The most that any kernel has of a number in the code object's metadata, which is MessagePack."""

    def number(at: int) -> int:
        return code[at] if code[at] < 0x80 else int.from_bytes(code[at + 1 :][: 1 << code[at] - 0xCC], "big")

    pattern = re.escape(bytes([0xA0 + len(key)]) + key.encode())
    return max((number(found.end()) for found in re.finditer(pattern, code)), default=0)


def has_kernel(code: bytes, symbol: str) -> bool:
    return f"\0{symbol}.kd\0".encode() in code
