"""Calls an exported library through the two functions that every release's exports have."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from tilery import settings
from tilery.abi import Artifact, Plan
from tilery.abi.dlpack import DLDataType, DLTensor, type_code
from tilery.backends import Executable, ForeignArrays, NewArray
from tilery.backends.cfamily.text import prints
from tilery.backends.cpu.runtime.library import has_runtime_library, source
from tilery.backends.cpu.runtime.shim import LoadedKernel, PrintingKernel, raise_fault
from tilery.drivers.shared_library import SharedLibrary
from tilery.errors import TargetError
from tilery.ir import Buffer

_CPU_DEVICE = 1


class _Fault(ctypes.Structure):
    _fields_ = (
        ("status", ctypes.c_int32),
        ("line", ctypes.c_int32),
        ("file", ctypes.c_char_p),
        ("message", ctypes.c_char_p),
    )


_Allocator = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.POINTER(DLTensor))
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, _Allocator, ctypes.c_int32, ctypes.POINTER(_Fault))


def load_export(artifact: Artifact) -> Executable:
    name = artifact.plan.name
    library = _library(artifact.binary, name, artifact.options.settings.debug_symbols)
    if missing := ctypes.CFUNCTYPE(ctypes.c_char_p)(library.address_of("tilery_export_missing_features"))():
        raise TargetError(
            f"{name} was compiled for {missing.decode()}, which this processor lacks",
            hint='export it again for an older processor, such as target="cpu -isa=sse2"',
        )
    is_printing = prints(artifact.kernel_source)
    # The call shim is far quicker than ctypes, but is not worth a compiler, and knows only today's entry.
    if artifact.host_source.startswith(source("entry.h")) and has_runtime_library():
        return (PrintingKernel if is_printing else LoadedKernel)(artifact.plan, library)
    return _ExportedKernel(artifact.plan, library, is_printing)


@functools.cache
def _library(binary: bytes, name: str, is_debugged: bool) -> SharedLibrary:
    """An export has threads of its own and is never unloaded, so each is loaded once."""
    return SharedLibrary(binary, name, keep_file=is_debugged)


class _ExportedKernel:
    def __init__(self, plan: Plan, library: SharedLibrary, is_printing: bool) -> None:
        self._plan = plan
        self._run = _Run(library.address_of("tilery_export_run"))
        self._is_printing = is_printing
        self._threads = 1 if is_printing else settings.num_threads()

    def run(self, inputs: Sequence[NDArray[Any]], new_array: NewArray) -> list[NDArray[Any]]:
        outputs: dict[int, NDArray[Any]] = {}
        errors: list[BaseException] = []

        def allocate(_: None, position: int, pointer: Any) -> int | None:
            wanted = pointer.contents
            strides = tuple(wanted.strides[: wanted.ndim]) if wanted.strides else None
            try:
                dtype = self._plan.params[position].dtype.numpy
                outputs[position] = new_array(tuple(wanted.shape[: wanted.ndim]), dtype, strides)
            except BaseException as error:  # ctypes would print it, and go on.
                errors.append(error)
                return None
            return outputs[position].ctypes.data

        params = [self._plan.params[position] for position in self._plan.inputs]
        held = [
            _as_tensor(param, array) if isinstance(param, Buffer) else array
            for param, array in zip(params, inputs, strict=True)
        ]
        addresses = [ctypes.addressof(it) if isinstance(it, DLTensor) else it.ctypes.data for it in held]
        fault = _Fault()
        if self._is_printing and sys.stdout is not None:
            sys.stdout.flush()
        self._run((ctypes.c_void_p * len(held))(*addresses), _Allocator(allocate), self._threads, fault)
        if self._is_printing:
            ctypes.CDLL(None).fflush(None)
        if errors:
            raise errors[0]
        if fault.status:
            raise_fault(fault.status, fault.file, fault.line, fault.message)
        return [outputs[position] for position in self._plan.outputs]

    def direct_call(self, foreign: ForeignArrays) -> None:
        return None


def _as_tensor(param: Buffer, array: NDArray[Any]) -> DLTensor:
    sizes = ctypes.c_int64 * array.ndim
    strides = sizes(*[stride // array.itemsize for stride in array.strides])
    dtype = DLDataType(type_code(param.dtype), param.dtype.bits, 1)
    return DLTensor(array.ctypes.data, _CPU_DEVICE, 0, array.ndim, dtype, sizes(*array.shape), strides, 0)
