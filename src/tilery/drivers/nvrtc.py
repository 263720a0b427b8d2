"""CUDA C++ to PTX and cubins through NVRTC, which needs no GPU, no driver and no toolkit."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilery.drivers.supervision import interruptibly
from tilery.errors import CompileError, Span, TargetError

_INSTALL_HINT = 'pip install "tilery[cuda]"'


class Built(NamedTuple):
    ptx: str
    cubin: bytes
    log: str


def _load() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # The library itself is loaded by the first call.
    except (ImportError, RuntimeError, OSError) as error:
        raise TargetError(f"compiling CUDA needs NVRTC: {error}", hint=_INSTALL_HINT) from None
    return nvrtc


def _wheel_folders() -> list[Path]:
    package = importlib.util.find_spec("nvidia")
    return [Path(folder) for folder in (package and package.submodule_search_locations) or ()]


@functools.cache
def identity() -> str:
    """Its version, without loading the library if it comes from a wheel."""
    for folder in _wheel_folders():
        for record in folder.parent.glob("nvidia_cuda_nvrtc-*.dist-info"):
            return record.name
    return str(_load().nvrtcVersion()[1:])


def header_options() -> list[str]:
    """The options that find `cuda_fp16.h` and its like, if a toolkit or a wheel on this machine has them."""
    _load()
    folder = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    return [f"-I{folder}", f"-I{folder}/cccl"] if folder else []


def compile_to_ptx(source: str, file: str, arch: str = "sm_80", options: Sequence[str] = ()) -> str:
    """PTX for `arch`, with line information that calls the source `file`."""
    return compile_source(source, file, arch.replace("sm_", "compute_"), options).ptx


def compile_source(source: str, file: str, arch: str, options: Sequence[str] = ()) -> Built:
    """An architecture such as "compute_80" gives PTX alone, and one such as "sm_80" a cubin too."""
    if "\0" in source:  # NVRTC would take it for the end.
        raise CompileError(
            f"{file} holds a NUL character",
            hint="remove it, or save the file as UTF-8",
            span=Span(file, source.count("\n", 0, source.index("\0")) + 1),
        )
    return interruptibly(lambda: _compile(source, file, arch, options))


def _compile(source: str, file: str, arch: str, options: Sequence[str]) -> Built:
    nvrtc = _load()

    def checked(outcome: tuple[Any, ...]) -> Any:
        if outcome[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise TargetError(f"NVRTC failed with {outcome[0].name}")
        return outcome[-1]

    def fetch(get_size: Any, get: Any) -> bytes:
        if buffer := bytearray(checked(get_size(program))):
            checked(get(program, buffer))
        return bytes(buffer)

    def text(get_size: Any, get: Any) -> str:
        return fetch(get_size, get).rstrip(b"\0").decode(errors="replace")

    known = checked(nvrtc.nvrtcGetSupportedArchs())
    if int(re.sub(r"\D", "", arch)) not in known:
        raise TargetError(
            f"this NVRTC cannot compile for {arch}", hint=f"use one of {', '.join(f'sm_{n}' for n in known)}"
        )
    flags = [f"-arch={arch}", "-lineinfo", *["--ptxas-options=-v"] * arch.startswith("sm_"), *options]
    encoded = [each.encode(errors="backslashreplace") for each in (source, file, *flags)]
    program = checked(nvrtc.nvrtcCreateProgram(*encoded[:2], 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), encoded[2:])
        log = text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).strip()
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            raise CompileError(f"NVRTC refuses its options: {log}", hint="pass only flags that NVRTC knows")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            place = re.search(r"^(.+)\((\d+)\): (?:catastrophic )?error", log, re.MULTILINE)
            raise CompileError(
                f"NVRTC cannot compile {file}:\n{log or status.name}",
                hint="for CUDA's headers, pip install nvidia-cuda-runtime"
                if "open source file" in log
                else "correct the source, which may hold device code only",
                span=Span(place[1], int(place[2])) if place else None,
            )
        ptx = text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return Built(ptx, fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def disassemble(cubin: bytes) -> str:
    """The SASS of a cubin."""
    with tempfile.TemporaryDirectory(prefix="tilery-") as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(cubin)
        done = subprocess.run([_find_nvdisasm(), "-c", file], capture_output=True, text=True, check=False)
    if done.returncode:
        raise TargetError(f"nvdisasm failed: {done.stderr.strip()}", hint=f"{_INSTALL_HINT} --upgrade")
    return done.stdout


def _find_nvdisasm() -> str:
    """The wheel's, which is as new as the wheel of NVRTC, else a toolkit's."""
    found = [str(path) for folder in _wheel_folders() for path in sorted(folder.glob("cu*/bin/nvdisasm"))]
    if tool := found[-1] if found else shutil.which("nvdisasm"):
        return tool
    raise TargetError("showing SASS needs nvdisasm, which was not found", hint=_INSTALL_HINT)
