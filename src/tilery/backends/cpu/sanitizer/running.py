"""Sends the arguments to the sanitised program, and words what it reports. `main.c` has the file formats."""

from __future__ import annotations

import io
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tilery.abi import Artifact, Plan
from tilery.abi.dlpack import type_code
from tilery.backends.cpu.edited import DIAGNOSED_FILE
from tilery.backends.cpu.runtime.shim import raise_fault
from tilery.backends.cpu.sanitizer.building import Tile, build_program
from tilery.errors import KernelError, Span, TargetError, remember_lines
from tilery.ir import Buffer

# Leak detection needs ptrace, which containers often forbid. The redzone is the widest that there is.
_OPTIONS = (
    "detect_leaks=0:redzone=2048:allocator_may_return_null=1:handle_abort=1:handle_sigill=1:color=never"
)
_FRAME = re.compile(rf"#\d+ 0x\w+ in (\w+).*?{re.escape(DIAGNOSED_FILE)}:(\d+)")
# Such as tl_store_float32x8: the line that matters is the one that calls it.
_HELPER = re.compile(r"tl_\w+_(bool|u?int\d+|b?float\d+)(x\d+)?")


def run_sanitized(artifact: Artifact, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Like `Executable.run`. A memory error, or any other crash, is a `KernelError` at its line."""
    if artifact.cpu is None or not artifact.cpu.runs_here:
        raise TargetError(
            f"AddressSanitizer runs kernels for this CPU, not for the target {artifact.options.target}",
            hint='use the target "cpu"',
        )
    file = artifact.edited_file or f"<generated {artifact.func.name}>"
    remember_lines(file, artifact.kernel_source)
    program, tiles = build_program(artifact)
    with tempfile.TemporaryDirectory(prefix="tilery-") as name:
        directory = Path(name)
        (directory / "request").write_bytes(b"".join(_request(artifact.plan, inputs)))
        done = _run(program, directory)
        if (directory / "fault").exists():
            status, where, line, message = (directory / "fault").read_bytes().split(b"\0", 3)
            raise_fault(
                int(status),
                os.fsencode(file) if where == DIAGNOSED_FILE.encode() else where,
                int(line),
                message,
            )
        if not (directory / "finished").exists():
            log = directory / "memory"
            allocations = list(_allocations(log.read_text() if log.exists() else "", artifact.plan, tiles))
            raise _crash(done, file, allocations)
        print(done.stderr, end="", file=sys.stderr)
        results = dict(_reply(artifact.plan, io.BytesIO((directory / "reply").read_bytes())))
    for position, array in zip(artifact.plan.inputs, inputs, strict=True):
        if position in artifact.plan.written:
            array[...] = results[position]
    return [results[position] for position in artifact.plan.outputs]


def _run(program: bytes, directory: Path) -> subprocess.CompletedProcess[str]:
    path = directory / "kernel"
    try:
        path.write_bytes(program)
        path.chmod(0o700)
        environment = {**os.environ, "ASAN_OPTIONS": _OPTIONS}
        environment.pop("LD_PRELOAD", None)  # The sanitiser's library must come first.
        return subprocess.run(
            [path],
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        raise TargetError(
            f"cannot run the sanitised program: {error.strerror}",
            hint="set TMPDIR to a writable directory whose files may be executed",
        ) from None


def _request(plan: Plan, inputs: Sequence[NDArray[Any]]) -> Iterator[bytes]:
    yield np.int64(len(inputs)).tobytes()
    for position, array in zip(plan.inputs, inputs, strict=True):
        param = plan.params[position]
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        memory, offset = np.zeros(high - low, np.uint8), array.ctypes.data - low
        if array.size:
            np.ndarray(array.shape, array.dtype, memory, offset, array.strides)[...] = array
        rank = array.ndim if isinstance(param, Buffer) else -1
        header = [position, rank, type_code(param.dtype), param.dtype.bits, memory.size, offset]
        strides = [stride // array.itemsize for stride in array.strides]
        yield np.array([*header, *array.shape, *strides], np.int64).tobytes()
        yield memory.tobytes()


def _reply(plan: Plan, stream: io.BytesIO) -> Iterator[tuple[int, NDArray[Any]]]:
    def numbers(count: int) -> list[int]:
        return list(map(int, np.frombuffer(stream.read(8 * max(count, 0)), np.int64)))

    while header := numbers(6):
        position, rank, _, _, size_bytes, offset = header
        shape, strides, dtype = numbers(rank), numbers(rank), plan.params[position].dtype.numpy
        memory = bytearray(stream.read(size_bytes))
        steps = [stride * dtype.itemsize for stride in strides]
        yield position, np.ndarray(shape, dtype, memory, offset, steps) if memory else np.empty(shape, dtype)


def _allocations(log: str, plan: Plan, tiles: Sequence[Tile]) -> Iterator[tuple[str, int, int]]:
    """The name, the address and the size in bytes of each."""
    for kind, number, address, size_bytes in map(str.split, log.splitlines()):
        if kind == "tensor":
            name = plan.params[int(number)].name
        elif kind == "tile":
            name = f"the tile {tiles[int(number)].name}"
        else:
            name = "the block's scratch memory" if kind == "scratch" else "a tensor from T.alloc_global"
        yield name, int(address, 16), int(size_bytes)


def _crash(
    done: subprocess.CompletedProcess[str], file: str, allocations: Sequence[tuple[str, int, int]]
) -> KernelError:
    before, _, report = done.stderr.partition("ERROR: AddressSanitizer: ")
    print(re.sub(r"(=+\n)?==\d+==$|AddressSanitizer:DEADLYSIGNAL\n", "", before), end="", file=sys.stderr)
    if not report:
        return KernelError(
            f"the sanitised kernel ended its process, with status {done.returncode}", kind="crash"
        )
    frames = _FRAME.findall(report.partition("\n\n")[0])
    lines = [int(line) for function, line in frames if not _HELPER.fullmatch(function)]
    problem = report.split()[0]
    message = f"AddressSanitizer: {problem}"
    if access := re.search(r"(READ|WRITE) of size (\d+) at (0x\w+)", report):
        message += f": a {access[1].lower()} of {access[2]} bytes"
        if problem in ("heap-buffer-overflow", "unknown-crash") and allocations:
            address = int(access[3], 16)
            name, start, size = min(allocations, key=lambda it: max(it[1] - address, address - it[1] - it[2]))
            message += f" at byte {address - start} of {name}, which has {size} bytes"
    return KernelError(
        message,
        kind="out_of_bounds" if access or problem == "SEGV" else "crash",
        hint=f"called from line {', then from line '.join(map(str, lines[1:]))}" if lines[1:] else None,
        span=Span(file, lines[0]) if lines else None,
    )
