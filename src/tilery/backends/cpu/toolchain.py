"""The one run of the C compiler that builds a kernel, and what a failure of it means to the user."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence

from tilery.abi import KernelDefinition
from tilery.backends import Sources
from tilery.backends.cpu import edited
from tilery.drivers.c_compiler import BuildError, CCompiler
from tilery.errors import CompileError
from tilery.ir import Launch
from tilery.passes.remarks import remark
from tilery.targets import CpuModel

_FLAGS = (
    *("-O2", "-std=gnu11", "-w", "-fPIC", "-fvisibility=hidden"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
)
# GCC would otherwise split the FMAs of an accumulation, and turn short copies into library calls.
_GCC_FLAGS = ("--param=avoid-fma-max-bits=0", "-fno-tree-loop-distribute-patterns")

_C_FLAG = re.compile(r"-[DUI].+|-O[0-3sgz]?|-g\w*|-[fmW].+|--param=.+")
# nvcc's flags that look like a C compiler's, and those that would break the rules for floats.
_REFUSED_FLAG = re.compile(
    r"-(ftz|fmad|maxrregcount|gencode|forward-unknown|fatbin|m32|mllvm|munsafe-fp|fgpu-|Wno-deprecated-gpu|Werror).*"
    r"|-f(fast-math|unsafe-math-optimizations|finite-math-only|associative-math|no-signed-zeros|fp-model=.*)"
)
_TAKES_A_VALUE = re.compile(r"-X\w+|--(ptxas|compiler|linker)-options|-mllvm|-gencode|-arch|-code")


def kernel_files(sources: Sources) -> dict[str, str]:
    """The files of a kernel, of which only unit.c is compiled."""
    if sources.edited_file is not None:
        return kernel_files(sources._replace(edited_file=None)) | {
            "edited.c": edited.buildable(sources.kernel, sources.edited_file),
            "unit.c": '#include "edited.c"\n#include "host.c"\n',
        }
    return {
        "kernel.c": sources.kernel,
        "host.c": sources.host,
        "unit.c": '#include "kernel.c"\n#include "host.c"\n',
    }


def kernel_flags(compiler: CCompiler, cpu: CpuModel) -> list[str]:
    return [*_FLAGS, *compiler.feature_flags(cpu.features), *(_GCC_FLAGS if compiler.family == "gcc" else ())]


def build_kernel(
    compiler: CCompiler,
    cpu: CpuModel,
    sources: Sources,
    definitions: Sequence[KernelDefinition],
    user_flags: Sequence[str],
) -> bytes:
    own = [*kernel_flags(compiler, cpu), "-shared"]
    if any(definition.options.debug_symbols for definition in definitions):
        # At -O1 functions keep their names and parameters. GCC needs the last flag to form FMAs there.
        own += [
            "-g",
            "-O1",
            "-fno-omit-frame-pointer",
            *["-fexpensive-optimizations"] * (compiler.family == "gcc"),
        ]
    extra = list(usable_flags(user_flags))
    if sources.edited_file is not None:
        return _build_edited(compiler, sources, definitions, own, extra)
    try:
        return compiler.build(kernel_files(sources), [*own, *extra, "unit.c", "-lm"])
    except BuildError as error:
        failure = error
    compiler.check_works()
    launches = [node for each in definitions for node in each.body.body if isinstance(node, Launch)]
    _blame_flags(compiler, own, extra)
    for launch in launches:
        _blame_prelude(compiler, [*own, *extra], launch, failure)
    raise CompileError(
        f"the C compiler {compiler} refused the code that Tilery generated",
        hint="try without compile_flags"
        if extra
        else "this is a bug in Tilery: please report it with the kernel",
        span=launches[0].span,
    ) from failure


def _build_edited(
    compiler: CCompiler,
    sources: Sources,
    definitions: Sequence[KernelDefinition],
    own: list[str],
    extra: list[str],
) -> bytes:
    assert sources.edited_file is not None
    strict = [*(flag for flag in own if flag != "-w"), *edited.STRICT_FLAGS]
    # An undefined function must fail here, and not when the library is loaded.
    strict += ["-Wl,-z,defs"] * (sys.platform != "darwin")
    arguments = [*strict, *extra, *neighbouring_headers(sources), "unit.c", "-lm"]
    files = kernel_files(sources)
    try:
        return compiler.build(files, arguments)
    except BuildError as error:
        failure = error
    compiler.check_works()
    try:
        plain = edited.buildable(sources.kernel, edited.DIAGNOSED_FILE, keeps_python_lines=False)
        compiler.build(files | {"edited.c": plain}, arguments)
    except BuildError as error:
        failure = error
    raise edited.explain(failure, sources, definitions) from None


def neighbouring_headers(sources: Sources) -> list[str]:
    """Flags that let an edited file include the headers beside it."""
    directory = os.path.dirname(sources.edited_file or "")
    return ["-iquote", directory] if directory else []


def usable_flags(flags: Sequence[str]) -> Iterator[str]:
    """The flags that are meant for a C compiler. TileLang programs pass nvcc's."""
    words = iter(flags)
    for word in words:
        if word in ("-D", "-U", "-I"):
            word += next(words, "")
        elif _TAKES_A_VALUE.fullmatch(word):
            word += f" {next(words, '')}"
        if not _C_FLAG.fullmatch(word) or _REFUSED_FLAG.fullmatch(word):
            remark(f"the compile flag {word} does not apply to the CPU, and is ignored")
        else:
            # The compiler runs in another directory.
            yield f"-I{os.path.abspath(word[2:])}" if word.startswith("-I") else word


def _blame_flags(compiler: CCompiler, own: list[str], extra: list[str]) -> None:
    for flag in extra:
        try:
            compiler.build({"empty.c": "int tl_empty;\n"}, [*own, flag, "empty.c"])
        except BuildError:
            raise CompileError(
                f"the C compiler {compiler} does not accept the flag {flag}",
                hint="remove it from compile_flags",
            ) from None


def _blame_prelude(compiler: CCompiler, flags: list[str], launch: Launch, failure: BuildError) -> None:
    if not launch.prelude.strip():
        return
    hint = "on the CPU a prelude is C11, placed ahead of the kernel; correct it, or leave it out"
    files = {"prelude.c": f"{launch.prelude}\n", "unit.c": '#include <stdint.h>\n#include "prelude.c"\n'}
    try:
        compiler.build(files, [*flags, "unit.c", "-lm"])
    except BuildError as error:
        file, line, message = error.first
        lines = launch.prelude.split("\n")
        where = (
            f" in its line {line} ({lines[line - 1].strip()})"
            if file.endswith("prelude.c") and line <= len(lines)
            else ""
        )
        raise CompileError(
            f"the prelude has a mistake{where}: {message}", hint=hint, span=launch.span
        ) from None
    raise CompileError(
        f"the prelude conflicts with the kernel's own code: {failure.first.message}",
        hint="rename what the prelude defines, or the kernel's name that it collides with",
        span=launch.span,
    ) from None
