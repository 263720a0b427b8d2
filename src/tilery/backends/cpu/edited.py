"""What edited C needs in order to build, and its compiler's complaints at the edited file's own lines."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilery.abi import KernelDefinition
from tilery.backends import Sources
from tilery.backends.cfamily.text import without_comments
from tilery.backends.cpu.device import BLOCK_DECLARATION, symbol
from tilery.backends.cpu.printer import CpuPrinter
from tilery.drivers.c_compiler import BuildError
from tilery.errors import CompileError, Span

# The name under which diagnostics are asked for, since compilers differ in how they quote a path.
DIAGNOSED_FILE = "tl-edited.c"

# Warnings that mean wrong code, where C has no prototype or converts a pointer.
STRICT_FLAGS = tuple(
    f"-Werror={name}"
    for name in (
        "implicit-function-declaration",
        "implicit-int",
        "int-conversion",
        "incompatible-pointer-types",
    )
)

# host.c calls `tl_enter_edit` before each block, so that `assert` works where there is no `block`.
_SUPPORT = """\
#define TL_EDITED
typedef void tl_edit_failure(__INT32_TYPE__, const char *, __INT32_TYPE__, const char *);
static tl_edit_failure *tl_edit_fail;
#define tl_enter_edit(block) \\
    if (!__atomic_load_n(&tl_edit_fail, __ATOMIC_RELAXED)) \\
        __atomic_store_n(&tl_edit_fail, block->fail, __ATOMIC_RELAXED)
#define static_assert _Static_assert
#define assert(...) ((__VA_ARGS__) ? (void)0 : tl_edit_fail(2, __FILE__, __LINE__, #__VA_ARGS__))
"""
# Each line is flushed, so that a crash loses none.
_STDIO = """\
#include <stdio.h>
#undef printf
#define printf(...) ({ const int tl_count = printf(__VA_ARGS__); fflush(stdout); tl_count; })
"""
# A header comes in only when it is used, since its names might be the kernel's too.
_STDIO_USE = re.compile(r"\b(s?n?printf|fprintf|f?puts|putchar|fflush)\s*\(")
_MATH_USE = re.compile(
    r"\b(NAN|INFINITY|M_PI)\b|(?<!void )\b(isnan|isinf|isfinite|(fabs|fm[ai][xn]|fma|fmod|sqrt|pow|exp2?"
    r"|expm1|log(2|10|1p)?|erf|a?(sin|cos|tan)h?|floor|ceil|round|rint|trunc|copysign)f?)\s*\("
)
_LINE_DIRECTIVE = re.compile(r'\s*#\s*line\s+\d+\s+".*"\s*')
_ASSERT_HEADER = re.compile(r'\s*#\s*include\s*[<"]assert\.h[>"].*')
_UNDEFINED = re.compile(
    r"undefined (?:reference to [`']|(?:hidden )?symbol: _?)(\w+)|\"_(\w+)\", referenced from"
)


def buildable(source: str, file: str, *, keeps_python_lines: bool = True) -> str:
    """`source` with what it may use without including it. Its lines count as those of `file`.

    A generated `#line` is for the next line alone, and an `assert` must report the line that it is on.
    """
    code = without_comments(source)
    parts = [_SUPPORT]
    parts += [_STDIO] * bool(_STDIO_USE.search(code))
    parts += ["#include <math.h>\n"] * bool(_MATH_USE.search(code))
    if not re.search(r"struct\s+tl_block\s*\{|\}\s*tl_block\s*;", code):
        parts.append(BLOCK_DECLARATION)
    else:
        parts.append("#include <stdint.h>\n")
    lines = source.split("\n")
    has_strayed = True
    for index, line in enumerate(lines):
        if _LINE_DIRECTIVE.fullmatch(line):
            continue
        previous = lines[index - 1] if index else ""
        is_python = keeps_python_lines and _LINE_DIRECTIVE.fullmatch(previous) and "assert" not in line
        if is_python:
            parts.append(f"{previous}\n")
        elif (has_strayed or _LINE_DIRECTIVE.fullmatch(previous)) and not previous.endswith("\\"):
            parts.append(f"{CpuPrinter.line_directive(Span(file, index + 1))}\n")
        has_strayed = bool(is_python)
        parts.append("\n" if _ASSERT_HEADER.fullmatch(line) else f"{line}\n")
    # host.c declares the structure too, unless it is told not to.
    return "".join(parts) + "\n#ifndef TL_BLOCK\n#define TL_BLOCK\n#endif\n"


def explain(failure: BuildError, sources: Sources, definitions: Sequence[KernelDefinition]) -> CompileError:
    """`failure` is that of building the source as `DIAGNOSED_FILE`."""
    assert sources.edited_file is not None
    file, line, message = failure.first
    hint = "correct the edit; it is C11 with GCC's extensions"
    undefined = _UNDEFINED.search(failure.message)
    missing = undefined and (undefined[1] or undefined[2])
    for name in map(symbol, definitions):
        if missing == name or (file.endswith("host.c") and f"'{name}'" in message):
            problem = f"does not define {name}" if missing else f"defines {name} with another signature"
            declared = re.search(rf"^void {name}\(.*\)(?=;)", sources.host, re.MULTILINE)
            return CompileError(
                f"this source {problem}; the kernel calls {declared[0] if declared else name}",
                hint="start from this kernel's own source, and keep the function's name and parameters",
                span=Span(sources.edited_file, _line_of(rf"\b{name}\s*\(", sources.kernel)),
            )
    if missing:
        use = rf"^[ \t]+(?!(?!return)\w[\w *]*[ *]{missing}\b)(?=\S).*\b{missing}\b"
        line = _line_of(use, sources.kernel, otherwise=rf"\b{missing}\b")
        message, hint = f"{missing} is declared, but nothing defines it", "define it in this source"
    elif file != DIAGNOSED_FILE:
        # The error is in a macro or a header, or follows from a brace that was left open.
        places = re.findall(
            rf"{re.escape(DIAGNOSED_FILE)}:(\d+)", failure.message.partition("error")[2][:2000]
        )
        is_after = file.endswith(("host.c", "unit.c"))
        line = int(places[0]) if places and not is_after else sources.kernel.rstrip().count("\n") + 1
        hint = (
            "look for a brace or a comment that is not closed, or a name that starts with tl_"
            if is_after
            else hint
        )
    if "implicit" in message and "function" in message:
        hint = "define the function ahead of its use, or include its header"
    message = re.sub(r" \[-W[^]]*\]$", "", message)
    return CompileError(
        f"the edited source does not compile: {message}", hint=hint, span=Span(sources.edited_file, line)
    )


def _line_of(pattern: str, source: str, otherwise: str = "") -> int:
    code = without_comments(source)
    found = re.search(pattern, code, re.MULTILINE) or re.search(otherwise, code)
    return code.count("\n", 0, found.start() if found else 0) + 1
