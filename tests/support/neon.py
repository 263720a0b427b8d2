"""Runs kernels that are compiled for NEON under qemu-aarch64, through their plain C entry and the real pool.

`compile_for_neon(program, out_idx)` gives a `Kernel` that does so. Within `with emulating():`, so does
every kernel that is compiled for `NEON`, by `tilery.jit` too.
"""

import contextlib
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import tilery
from support.toolchains import require
from tilery import settings
from tilery.abi.dlpack import type_code
from tilery.backends import Sources
from tilery.backends.cpu.backend import CpuBackend
from tilery.backends.cpu.runtime.library import service_sources
from tilery.backends.cpu.runtime.shim import raise_fault
from tilery.backends.cpu.toolchain import kernel_files, kernel_flags
from tilery.drivers.c_compiler import find_c_compiler
from tilery.drivers.processor import host_arch
from tilery.ir import Buffer

NEON = "cpu -isa=neon"

_LARGEST_ARGUMENT_BYTES = 1 << 28


def require_neon():
    if host_arch() != "aarch64":
        for program in ("aarch64-linux-gnu-gcc", "qemu-aarch64"):
            require(shutil.which(program) is not None, program)


def compile_for_neon(program, out_idx=None, **options):
    require_neon()
    return _EmulatedKernel(tilery.compile(program, out_idx, target=NEON, **options).artifact)


@contextlib.contextmanager
def emulating():
    require_neon()
    native_load = CpuBackend.load

    def load(backend, artifact):
        is_foreign = artifact.cpu.arch == "aarch64" and not artifact.cpu.runs_here
        return Emulated(artifact) if is_foreign else native_load(backend, artifact)

    with mock.patch.object(CpuBackend, "load", load):
        yield


class _EmulatedKernel(tilery.Kernel):
    def _load(self, artifact):
        with emulating():
            return super()._load(artifact)


@functools.cache
def _support_directory():
    """Holds support.o: the runtime and `main`, built once."""
    files = service_sources() | {"main.c": Path(__file__).with_name("emulator_main.c").read_text()}
    arguments = ["-O1", "-w", "-r", "-nostdlib", "main.c", "pool.c", "call.c"]
    directory = tempfile.TemporaryDirectory(prefix="tilery-neon-")
    Path(directory.name, "support.o").write_bytes(find_c_compiler("aarch64").build(files, arguments))
    return directory


class Emulated:
    """An `Executable` that copies the arguments to another process and back."""

    command = ("qemu-aarch64", "./kernel")

    def __init__(self, artifact):
        self._artifact = artifact
        self._plan = artifact.plan

    @functools.cached_property
    def _program(self):
        artifact, compiler = self._artifact, find_c_compiler("aarch64")
        support = str(Path(_support_directory().name, "support.o"))
        arguments = [*kernel_flags(compiler, artifact.cpu), "-static", "-pthread", "unit.c", support, "-lm"]
        return compiler.build(kernel_files(Sources(artifact.kernel_source, artifact.host_source)), arguments)

    def thread_count(self):
        return settings.num_threads()

    def direct_call(self, foreign):
        return None

    def run(self, inputs, new_array):
        with tempfile.TemporaryDirectory(prefix="tilery-neon-") as name:
            directory = Path(name)
            (directory / "kernel").write_bytes(self._program)
            (directory / "kernel").chmod(0o700)
            numbers = [self.thread_count(), len(inputs)]
            for slot, array in enumerate(inputs):
                numbers += self._send(directory / f"input{slot}", self._plan.inputs[slot], array)
            done = subprocess.run(
                self.command,
                input=" ".join(map(str, numbers)).encode(),
                cwd=directory,
                capture_output=True,
                timeout=300,
            )
            assert done.returncode == 0, (done.returncode, done.stderr)
            for slot, array in enumerate(inputs):
                if self._plan.inputs[slot] in self._plan.written:
                    array[...] = _stored(directory / f"input{slot}", array)
            announced, _, fault = done.stdout.partition(b"status\n")
            status, file, line, message = fault.split(b"\n", 3)
            if int(status):
                raise_fault(int(status), file, int(line), message)
            outputs = dict(self._receive(directory, row, new_array) for row in announced.splitlines())
            return [outputs[position] for position in self._plan.outputs]

    def _send(self, path, position, array):
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        if high - low > _LARGEST_ARGUMENT_BYTES:
            pytest.skip("the argument is too large to copy to the emulator")
        memory = np.zeros(high - low, np.uint8)
        _laid_out_like(array, memory)[...] = array
        memory.tofile(path)
        param = self._plan.params[position]
        rank = array.ndim if isinstance(param, Buffer) else -1
        strides = [stride // array.itemsize for stride in array.strides]
        return [
            array.ctypes.data - low,
            rank,
            type_code(param.dtype),
            param.dtype.bits,
            *array.shape,
            *strides,
        ]

    def _receive(self, directory, row, new_array):
        position, *sizes = map(int, row.split())
        param = self._plan.params[position]
        rank = len(param.shape)
        array = new_array(tuple(sizes[:rank]), param.dtype.numpy, tuple(sizes[rank:]) or None)
        array[...] = _stored(directory / f"output{position}", array)
        return position, array


def _stored(path, like):
    return _laid_out_like(like, np.fromfile(path, np.uint8))


def _laid_out_like(array, memory):
    if array.size == 0:
        return np.empty_like(array)
    return np.ndarray(
        array.shape, array.dtype, memory, array.ctypes.data - byte_bounds(array)[0], array.strides
    )
