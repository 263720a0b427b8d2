"""CUDA source to the parts of a program: the PTX, the cubin, and what the assembler said."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tilery.backends.cfamily.text import string_literal
from tilery.drivers import nvrtc
from tilery.errors import CompileError, Span
from tilery.passes.remarks import remark

# Stands for the generated source in the PTX's lines.
GENERATED_FILE = "<kernel_source>"

_HELPER = re.compile(r"^__device__ __forceinline__ .*\btl_\w+\((?:.*\}$|(?s:.*?)^\}$)", re.MULTILINE)
_HELPERS_SUFFIX = " (helpers)"
_INCLUDE = re.compile(r"^\s*#\s*include", re.MULTILINE)


def build_parts(source: str, file: str, arch: str, flags: Sequence[str]) -> dict[str, bytes]:
    # What NVRTC leaves out with --minimal, such as textures, takes it longer to read than a small kernel.
    options = nvrtc.header_options() if _INCLUDE.search(source) else ["--minimal"]
    # It would take any other name to be of a file in the working directory.
    path = file if os.path.isabs(file) else f"/{file}"

    def renamed(text: str) -> str:
        return text.replace(path + _HELPERS_SUFFIX, path).replace(path, file)

    try:
        built = nvrtc.compile_source(_with_helpers_apart(source, path), path, arch, [*options, *flags])
    except CompileError as error:
        span = error.span and Span(renamed(error.span.file), error.span.line)
        raise CompileError(renamed(error.message), hint=error.hint or "", span=span) from None
    _remark_on(built.log)
    ptx = built.ptx.replace(f'"{path}', f'"{file}')
    return {"ptx": ptx.encode(), "cubin": built.cubin, "log": built.log.encode()}


def _remark_on(log: str) -> None:
    for name, size in re.findall(r"Function properties for (\w+)\n.* ([1-9]\d*) bytes spill stores", log):
        remark(f"{name} spills {size} bytes of each thread's registers; use smaller tiles or more threads")
    for note in re.findall(r"Potential Performance Loss: (.*)", log):
        remark(f"the assembler says: {note}")


def _with_helpers_apart(source: str, file: str) -> str:
    """Tools put code that was inlined from another file down to the line that called it."""

    def apart(found: re.Match[str]) -> str:
        first = source.count("\n", 0, found.start()) + 1
        following = first + found[0].count("\n") + 1
        opening = f"#line {first} {string_literal(file + _HELPERS_SUFFIX)}"
        return f"{opening}\n{found[0]}\n#line {following} {string_literal(file)}"

    return _HELPER.sub(apart, source)
