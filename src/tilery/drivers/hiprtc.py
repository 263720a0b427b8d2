"""HIP to a code object through hipRTC, which needs no GPU.

It runs in a process of its own, with this file as the script, since it crashes on an architecture that it
does not know. So this file imports nothing of Tilery.
"""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path


def main(library: str, source: str, output: str, *options: str) -> int:
    """Writes the code object to `output`, and the log to the standard error."""
    rtc, program = ctypes.CDLL(library), ctypes.c_void_p()
    rtc.hiprtcGetErrorString.restype = ctypes.c_char_p

    def call(name: str, *arguments: object) -> None:
        if status := getattr(rtc, name)(*arguments):
            sys.exit(f"{name} failed with {rtc.hiprtcGetErrorString(status).decode()}")

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        call(f"hiprtcGet{what}Size", program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            call(f"hiprtcGet{what}", program, data)
        return data.raw[: size.value]

    call(
        "hiprtcCreateProgram", ctypes.byref(program), Path(source).read_bytes(), b"kernel.hip", 0, None, None
    )
    flags = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    if rtc.hiprtcCompileProgram(program, len(options), flags):
        sys.exit(fetch("ProgramLog").rstrip(b"\0").decode(errors="replace"))
    Path(output).write_bytes(fetch("Code"))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
