"""Runs CPU kernels in a process of their own, under a sanitiser. A report fails the call.

Within `with sanitizing("address"):` every tensor and tile is an allocation of its exact size, and undefined
behaviour is checked too. Within `with sanitizing("thread"):` the blocks run on the real pool.
"""

import contextlib
import functools
from pathlib import Path
from unittest import mock

from support.neon import Emulated
from tilery.backends import Sources
from tilery.backends.cpu.backend import CpuBackend
from tilery.backends.cpu.runtime.library import service_sources
from tilery.backends.cpu.sanitizer import building, running
from tilery.backends.cpu.toolchain import kernel_files, kernel_flags
from tilery.drivers.c_compiler import system_c_compilers

_UNDEFINED = ("-fsanitize=undefined,float-cast-overflow", "-fno-sanitize-recover=all")


@contextlib.contextmanager
def sanitizing(what):
    executable = {"address": _AddressChecked, "thread": _ThreadChecked}[what]
    with mock.patch.object(CpuBackend, "load", lambda backend, artifact: executable(artifact)):
        yield


class _AddressChecked:
    def __init__(self, artifact):
        self._artifact = artifact

    @functools.cached_property
    def _built(self):
        with mock.patch.object(building, "_FLAGS", building._FLAGS + _UNDEFINED):
            return building.build_program(self._artifact)

    def direct_call(self, foreign):
        return None

    def run(self, inputs, new_array):
        with mock.patch.object(running, "build_program", lambda artifact: self._built):
            results = running.run_sanitized(self._artifact, inputs)
        outputs = [new_array(each.shape, each.dtype, None) for each in results]
        for output, result in zip(outputs, results, strict=True):
            output[...] = result
        return outputs


class _ThreadChecked(Emulated):
    # An older ThreadSanitizer cannot start under a recent Linux's address randomisation.
    command = ("setarch", "-R", "./kernel")

    def thread_count(self):
        return 4

    @functools.cached_property
    def _program(self):
        artifact, compiler = self._artifact, system_c_compilers()[0]
        files = service_sources() | {"main.c": Path(__file__).with_name("emulator_main.c").read_text()}
        files |= kernel_files(Sources(artifact.kernel_source, artifact.host_source))
        flags = [*kernel_flags(compiler, artifact.cpu), "-O1", "-g", "-w", "-fsanitize=thread", "-pthread"]
        return compiler.build(files, [*flags, "unit.c", "main.c", "pool.c", "call.c", "-lm"])
