"""Finds a C compiler (GCC, Clang or the `ziglang` wheel) and runs it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from tilery import settings
from tilery.drivers.processor import host_arch
from tilery.errors import TargetError, TileryError

if TYPE_CHECKING:
    import subprocess  # A cache hit runs nothing, and would spend a tenth of its time on this import.

Family = Literal["gcc", "clang", "zig"]

_INSTALL = "install GCC or Clang, or run: pip install ziglang"
_PROBE_SECONDS = 60
_LARGEST_SCRIPT_BYTES = 8192


class Diagnostic(NamedTuple):
    """An error that the compiler or linker reported. One with no position has an empty `file`."""

    file: str
    line: int
    message: str


class BuildError(TileryError):
    """The C compiler's own words. A caller turns them into an error in the user's terms."""

    @property
    def first(self) -> Diagnostic:
        located = re.search(r"^(.+?):(\d+):(?:\d+:)? (?:fatal )?error: (.*)$", self.message, re.MULTILINE)
        if located:
            return Diagnostic(located[1], int(located[2]), located[3])
        other = re.search(r"(undefined reference.*)|error: (.*)|(\S.*)\s*\Z", self.message)
        return Diagnostic("", 0, next(filter(None, other.groups()), "") if other else "it printed nothing")


@dataclass(frozen=True, slots=True)
class CCompiler:
    command: tuple[str, ...]
    family: Family
    version: str  # the first line that `--version` prints
    arch: str

    def __str__(self) -> str:
        return f"{shlex.join(self.command)} ({self.version})"

    def feature_flags(self, features: Iterable[str]) -> list[str]:
        """Allow these instructions beyond the architecture's baseline, and no others."""
        extra = sorted(features) if self.arch == "x86_64" else []
        if self.family == "zig":  # which would otherwise build for this very processor
            return ["-mcpu=" + "+".join(["baseline", *(name.replace(".", "_") for name in extra)])]
        return [f"-m{name}" for name in extra]

    def build(self, files: Mapping[str, str | bytes], arguments: Sequence[str]) -> bytes:
        """Run the compiler once, on `files` in a directory of their own, and give what it made."""
        try:
            with tempfile.TemporaryDirectory(prefix="tilery-") as directory:
                for name, text in files.items():
                    data = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
                    Path(directory, name).write_bytes(data)
                # Zig adds debug information by default, and once it has seen -g0 it ignores a -g.
                own = ["-g0"] * ("-g" not in arguments) if self.family == "zig" else ["-pipe"]
                done = _run([*self.command, *own, *arguments, "-o", "output"], directory)
                output = Path(directory, "output")
                if done.returncode != 0 or not output.exists():
                    raise BuildError(done.stdout.replace(directory + os.sep, ""))
                return output.read_bytes()
        except OSError as error:
            raise TargetError(
                f"cannot run the C compiler {self}: {error}",
                hint="check that it is still installed, and that TMPDIR names a writable directory with room",
            ) from None

    def check_works(self) -> None:
        """Raise a `TargetError` unless a trivial library builds."""
        source = "#include <math.h>\n#include <pthread.h>\nint probe(void) { return 0; }\n"
        try:
            self.build({"probe.c": source}, ["-shared", "-fPIC", "probe.c", "-lm"])
        except BuildError as error:
            raise TargetError(
                f"the C compiler {self} cannot build even an empty library: {error.first.message}",
                hint="install the C library's headers, or set TILERY_CC to another compiler "
                "(TILERY_CC=ziglang after: pip install ziglang)",
            ) from None


def find_c_compiler(arch: str | None = None) -> CCompiler:
    """TILERY_CC, else the system's GCC or Clang, else the `ziglang` wheel, for this or another `arch`."""
    return _find(arch or host_arch(), settings.c_compiler(), os.environ.get("PATH"))


def system_c_compilers() -> list[CCompiler]:
    """Every compiler that is found for this machine, whatever TILERY_CC says."""
    return [found for command in _candidates(host_arch()) if (found := _probe(command, host_arch()))]


def compiler_identity(arch: str) -> list[object]:
    """Changes when `find_c_compiler` may give another compiler or another version. It runs none."""
    chosen = settings.c_compiler()
    commands = [] if chosen is None else [_split_command(chosen)]
    if chosen is None or arch != host_arch():
        commands += _candidates(arch)
    programs = [(shutil.which(command[0]), command) for command in commands if command]
    return [(_stamp(program), Path(program).name, command[1:]) for program, command in programs if program]


def _stamp(program: str) -> object:
    path = Path(program).resolve()
    status = path.stat()
    if status.st_size <= _LARGEST_SCRIPT_BYTES and os.access(path, os.R_OK):
        return path.read_bytes()
    return str(path), status.st_size, status.st_mtime_ns


@functools.cache
def _find(arch: str, chosen: str | None, search_path: str | None) -> CCompiler:
    if chosen is not None:
        compiler = _probe(_split_command(chosen), arch)
        if compiler is not None and (arch == host_arch() or _builds_for(compiler, arch)):
            return compiler
        if arch == host_arch():
            raise TargetError(
                f"TILERY_CC is {chosen!r}, which does not run as a C compiler",
                hint="set it to gcc, clang, ziglang or the path of one, or unset it",
            )
    for command in _candidates(arch):
        if compiler := _probe(command, arch):
            return compiler
    if arch == host_arch():
        raise TargetError("the cpu target needs a C compiler, and none was found", hint=_INSTALL)
    raise TargetError(
        f"no C compiler for {arch} was found",
        hint=f"install {arch}-linux-gnu-gcc, or run: pip install ziglang",
    )


def _candidates(arch: str) -> Iterator[list[str]]:
    native = ["cc", "clang", "gcc"] if sys.platform == "darwin" else ["gcc", "clang", "cc"]
    for name in native if arch == host_arch() else [f"{arch}-linux-gnu-gcc"]:
        yield [name]
    yield _zig_wheel()


def _zig_wheel() -> list[str]:
    spec = importlib.util.find_spec("ziglang")
    return [str(Path(spec.origin).with_name("zig")), "cc"] if spec and spec.origin else []


def _split_command(text: str) -> list[str]:
    try:
        words = [text] if os.path.isfile(text) else shlex.split(text)
    except ValueError:
        return []
    if words == ["ziglang"] or (words in (["zig"], ["zig", "cc"]) and not shutil.which("zig")):
        return _zig_wheel()
    return [*words, "cc"] if words and _is_zig(words[-1:]) else words


def _is_zig(command: Sequence[str]) -> bool:
    return any(Path(word).name in ("zig", "ziglang", "python-zig") for word in command)


def _probe(command: Sequence[str], arch: str) -> CCompiler | None:
    program = shutil.which(command[0]) if command else None
    if program is None:
        return None
    # Builds run in another directory.
    full = [os.path.abspath(program), *command[1:]]
    is_zig = _is_zig(full)
    text = _answer(
        [*full[: full.index("cc")], "version"] if is_zig and "cc" in full else [*full, "--version"]
    )
    if not text:
        return None
    if is_zig:
        target = [] if arch == host_arch() else ["-target", f"{arch}-linux-gnu"]
        return CCompiler((*full, *target), "zig", f"zig {text.splitlines()[0]}", arch)
    family: Family = "gcc" if "Free Software Foundation" in text else "clang"
    return CCompiler(tuple(full), family, text.splitlines()[0], arch)


def _builds_for(compiler: CCompiler, arch: str) -> bool:
    return compiler.family == "zig" or _answer([*compiler.command, "-dumpmachine"]).startswith(arch)


def _answer(command: Sequence[str]) -> str:
    """What `command` prints, or "" if it fails."""
    import subprocess

    try:
        done = _run(command, None, _PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def _run(
    command: Sequence[str], directory: str | None, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    import subprocess

    from tilery.drivers.supervision import run_tool

    environment = {**os.environ, "LC_ALL": "C"}
    if directory is not None:
        # Keeps what the compiler leaves behind where it will be removed.
        environment |= {"TMPDIR": directory, "ZIG_LOCAL_CACHE_DIR": directory}
        if not os.access(environment.get("XDG_CACHE_HOME") or environment.get("HOME", ""), os.W_OK):
            environment.setdefault("ZIG_GLOBAL_CACHE_DIR", directory)
    return run_tool(
        command,
        cwd=directory,
        env=environment,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
