"""CUDA source to the parts of a program: the PTX, the cubin, and what the assembler said."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence

from tilery.backends.cfamily.text import string_literal
from tilery.drivers import nvrtc
from tilery.errors import CompileError, Span
from tilery.passes.remarks import remark

# Stands for the generated source in the PTX's lines.
GENERATED_FILE = "<kernel_source>"

_HELPER = re.compile(r"^__device__ __forceinline__ .*\btl_\w+\((?:.*\}$|(?s:.*?)^\}$)", re.MULTILINE)
_INCLUDE = re.compile(r"^\s*#\s*include", re.MULTILINE)
_LINE_DIRECTIVE = re.compile(r'^(#line \d+) "(.*)"$', re.MULTILINE)
# What TileLang programs pass to nvcc, and what this back end decides itself.
_IGNORED_FLAG = re.compile(r"-O\d?|-g|-W.*|-fPIC|--expt-.*|--?extended-lambda")
_IGNORED_WITH_VALUE = re.compile(
    r"(-Xcompiler|--compiler-options|-gencode|-arch|--gpu-architecture|-ccbin)(=.*)?"
)
_PTXAS_FLAG = re.compile(r"(?:-Xptxas|--ptxas-options)(?:=(.*))?")


def build_parts(source: str, file: str, arch: str, flags: Sequence[str]) -> dict[str, bytes]:
    """The part "files" gives the true name of each file that the PTX mentions."""
    # What NVRTC leaves out with --minimal, such as textures, takes it longer to read than a small kernel.
    options = nvrtc.header_options() if _INCLUDE.search(source) else ["--minimal"]
    if os.path.isabs(file):
        options.append(f"-I{os.path.dirname(file)}")
    files: dict[str, str] = {}

    def stand_in(name: str, suffix: str = "") -> str:
        """NVRTC resolves a relative name, and writes PTX that cannot be read if one holds a quote."""
        plain = "/" + re.sub(r'[^ -~]|["\\]', "_", name).lstrip("/") + suffix
        files[plain] = name
        return plain

    def directive(found: re.Match[str]) -> str:
        escaped = re.sub(r"\\(.)", lambda each: each[1] if each[1] == "?" else each[0], found[2])
        name = escaped.encode().decode("unicode_escape", "replace").encode("latin-1", "replace")
        return f"{found[1]} {string_literal(stand_in(name.decode(errors='replace')))}"

    path = stand_in(file)
    text = _with_helpers_apart(_LINE_DIRECTIVE.sub(directive, source), path, stand_in(file, " (helpers)"))
    try:
        built = nvrtc.compile_source(text, path, arch, [*options, *_usable(flags)])
    except CompileError as error:
        names = re.compile("|".join(map(re.escape, sorted(files, reverse=True))))
        span = error.span and Span(files.get(error.span.file, error.span.file), error.span.line)
        message = names.sub(lambda found: files[found[0]], error.message)
        raise CompileError(message, hint=error.hint or "", span=span) from None
    _remark_on(built.log)
    texts = {"ptx": built.ptx, "log": built.log, "files": json.dumps(files)}
    return {"cubin": built.cubin, **{name: text.encode() for name, text in texts.items()}}


def check_entry(ptx: str, symbol: str, parameter_count: int, file: str) -> None:
    """A launch cannot tell that an edit took away a kernel or a parameter."""
    found = re.search(rf"\.entry {symbol}\((.*?)\)", ptx, re.DOTALL)
    if found is None:
        raise CompileError(
            f"{file} does not define the kernel {symbol}",
            hint=f'keep extern "C" __global__ void {symbol}(...)',
        )
    if (count := found[1].count(".param")) != parameter_count:
        raise CompileError(
            f"in {file}, {symbol} has {count} parameters, but a launch passes {parameter_count}",
            hint="keep the parameters of the generated source",
        )


def _usable(flags: Sequence[str]) -> Iterator[str]:
    words = iter(flags)
    for word in words:
        if found := _PTXAS_FLAG.fullmatch(word):
            yield from (f"--ptxas-options={each}" for each in (found[1] or next(words, "")).split(","))
        elif found := _IGNORED_WITH_VALUE.fullmatch(word) or _IGNORED_FLAG.fullmatch(word):
            value = next(words, "") if found.re is _IGNORED_WITH_VALUE and not found[2] else ""
            remark(f"the compile flag {word} {value}".rstrip() + " does not apply to NVRTC, and is ignored")
        else:
            yield word


def _remark_on(log: str) -> None:
    for name, size in re.findall(r"Function properties for (\w+)\n.* ([1-9]\d*) bytes spill stores", log):
        remark(f"{name} spills {size} bytes of each thread's registers; use smaller tiles or more threads")
    for note in re.findall(r"Potential Performance Loss: (.*)", log):
        remark(f"the assembler says: {note}")


def _with_helpers_apart(source: str, file: str, helpers_file: str) -> str:
    """Tools put code that was inlined from another file down to the line that called it."""

    def apart(found: re.Match[str]) -> str:
        first = source.count("\n", 0, found.start()) + 1
        following = first + found[0].count("\n") + 1
        opening = f"#line {first} {string_literal(helpers_file)}"
        return f"{opening}\n{found[0]}\n#line {following} {string_literal(file)}"

    return _HELPER.sub(apart, source)
