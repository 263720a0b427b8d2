"""Describes a loaded kernel to `shim.c`, which then calls it with no Python in between."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tilery import settings
from tilery.abi import Plan
from tilery.abi.dlpack import DLDataType, type_code
from tilery.backends import ForeignArrays, NewArray
from tilery.backends.cpu.runtime.library import runtime_library
from tilery.backends.executor import assertion_error
from tilery.drivers.shared_library import SharedLibrary
from tilery.errors import ArgumentError, KernelError, Span
from tilery.ir import Buffer

ENTRY_SYMBOL = "tl_entry"

# By status, as in entry.h.
_FAULT_KINDS = {1: "out_of_bounds", 2: "assertion", 3: "out_of_memory", 6: "deadlock"}
_NUMBER_TYPES = (int, np.integer, float, np.float32, np.float16)


class _Param(ctypes.Structure):
    _fields_ = (
        ("tilery_dtype", ctypes.py_object),
        ("numpy_dtype", ctypes.c_void_p),
        ("dtype", DLDataType),
        *((name, ctypes.c_int32) for name in ("position", "rank", "is_written")),
    )


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        *((name, ctypes.POINTER(_Param)) for name in ("inputs", "outputs")),
        *((name, ctypes.c_int32) for name in ("input_count", "output_count", "total_rank", "threads")),
        ("header_bytes", ctypes.c_int64),
        *((name, ctypes.py_object) for name in ("ndarray", "none", "declined")),
        ("number_types", ctypes.py_object * len(_NUMBER_TYPES)),
        *(
            (name, ctypes.py_object)
            for name in ("raise_fault", "new_ndarray", "new_foreign", "export_foreign")
        ),
    )


class LoadedKernel:
    """The `Executable` of the CPU. It uses as many threads as the settings gave when it was loaded."""

    def __init__(self, plan: Plan, library: SharedLibrary, threads: int | None = None) -> None:
        self._plan = plan
        self._library = library
        self._threads = threads or settings.num_threads()
        self._call_checked = self._bind(None)

    def run(self, inputs: Sequence[NDArray[Any]], new_array: NewArray) -> list[NDArray[Any]]:
        result = self._call_checked(new_array, *inputs)
        assert result is not NotImplemented
        return [result] if len(self._plan.outputs) == 1 else result or []

    def direct_call(self, foreign: ForeignArrays) -> Callable[..., Any] | None:
        outputs = [self._plan.params[position] for position in self._plan.outputs]
        if any(isinstance(output, Buffer) and output.strides is not None for output in outputs):
            return None
        return self._bind(foreign)

    def _bind(self, foreign: ForeignArrays | None) -> Callable[..., Any]:
        inputs, outputs = self._describe(self._plan.inputs), self._describe(self._plan.outputs)
        kernel = _Kernel(
            entry=self._library.address_of(ENTRY_SYMBOL),
            inputs=inputs,
            outputs=outputs,
            input_count=len(inputs),
            output_count=len(outputs),
            total_rank=sum(max(param.rank, 0) for param in inputs),
            threads=self._threads,
            header_bytes=object.__basicsize__,
            ndarray=np.ndarray,
            none=None,
            declined=NotImplemented,
            number_types=_NUMBER_TYPES,
            raise_fault=raise_fault,
            new_ndarray=np.empty,
            new_foreign=foreign and foreign.new,
            export_foreign=foreign and foreign.export,
        )
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_int)
        bind = signature(runtime_library().address_of("tl_bind"))
        function: Callable[..., Any] = bind(
            (ctypes.addressof(kernel), kernel, self._library), foreign is None
        )
        return function

    def _describe(self, positions: Sequence[int]) -> ctypes.Array[_Param]:
        described = (_Param * len(positions))()
        for slot, position in enumerate(positions):
            param = self._plan.params[position]
            rank = len(param.shape) if isinstance(param, Buffer) else -1
            dtype = DLDataType(type_code(param.dtype), param.dtype.bits, 1)
            described[slot] = _Param(param.dtype, None, dtype, position, rank, position in self._plan.written)
        return described


class PrintingKernel(LoadedKernel):
    """Runs its blocks in order on one thread, and keeps C's buffered output in step with Python's."""

    def __init__(self, plan: Plan, library: SharedLibrary) -> None:
        super().__init__(plan, library, threads=1)

    def _bind(self, foreign: ForeignArrays | None) -> Callable[..., Any]:
        function, flush_c_streams = super()._bind(foreign), ctypes.CDLL(None).fflush

        def call(*arguments: Any) -> Any:
            if sys.stdout is not None and not getattr(sys.stdout, "closed", False):
                sys.stdout.flush()
            try:
                return function(*arguments)
            finally:
                flush_c_streams(None)

        return call


def raise_fault(status: int, file: bytes | None, line: int, message: bytes | None) -> NoReturn:
    """Word what an entry point reported."""
    text = (message or b"").decode(errors="replace")
    if status not in _FAULT_KINDS:
        raise ArgumentError(text)
    span = Span(os.fsdecode(file), line) if file and line else None
    if _FAULT_KINDS[status] == "assertion":
        raise assertion_error(text, span)
    raise KernelError(text, kind=_FAULT_KINDS[status], span=span)
