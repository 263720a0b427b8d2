"""CUDA C++ to PTX through NVRTC, which needs no GPU, no driver and no toolkit."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from typing import Any

from tilery.errors import CompileError, Span, TargetError

_INSTALL_HINT = 'pip install "tilery[cuda]"'


def _load() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # The library itself is loaded by the first call.
    except (ImportError, RuntimeError, OSError) as error:
        raise TargetError(f"compiling CUDA needs NVRTC: {error}", hint=_INSTALL_HINT) from None
    return nvrtc


def header_options() -> list[str]:
    """The options that find `cuda_fp16.h` and its like, if a toolkit or a wheel on this machine has them."""
    _load()
    folder = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    return [f"-I{folder}", f"-I{folder}/cccl"] if folder else []


def compile_to_ptx(source: str, file: str, arch: str = "sm_80", options: Sequence[str] = ()) -> str:
    """PTX for `arch`, with line information that calls the source `file`."""
    nvrtc = _load()

    def checked(outcome: tuple[Any, ...]) -> Any:
        if outcome[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise TargetError(f"NVRTC failed with {outcome[0].name}")
        return outcome[-1]

    def text(get_size: Any, get: Any) -> str:
        buffer = bytearray(checked(get_size(program)))
        checked(get(program, buffer))
        return buffer.rstrip(b"\0").decode(errors="replace")

    flags = [f"-arch={arch.replace('sm_', 'compute_')}", "-lineinfo", *options]
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), file.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).strip()
            place = re.search(r"^(.+)\((\d+)\): (?:catastrophic )?error", log, re.MULTILINE)
            raise CompileError(
                f"NVRTC cannot compile {file}:\n{log or status.name}",
                hint="NVRTC takes device code only; for CUDA's headers, pip install nvidia-cuda-runtime",
                span=Span(place[1], int(place[2])) if place else None,
            )
        return text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
