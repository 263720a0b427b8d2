"""The interpreter as a back end: it lowers nothing, and the plan executor hands it each launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tilery.abi import Artifact, CompileOptions, KernelDefinition, Plan
from tilery.backends import Executable, ForeignArrays, NewArray, Sources
from tilery.backends.executor import Sizes, execute
from tilery.backends.interpreter.launch import run_launch
from tilery.backends.interpreter.memory import Memory
from tilery.backends.plan_text import print_plan
from tilery.errors import KernelError, TargetError
from tilery.ir import Buffer, PrimFunc
from tilery.passes.runner import Pass


class InterpreterBackend:
    source_suffix = ".py"

    def __init__(self, options: CompileOptions) -> None:
        pass

    def toolchain(self) -> None:
        return None

    def loads_without_compiling(self) -> bool:
        return True

    def pipeline(self, launch: PrimFunc) -> list[Pass]:
        return []

    def emit(self, plan: Plan, definitions: Sequence[KernelDefinition]) -> Sources:
        scripts = [replace(each.body, name=each.options.kernel_name).script() for each in definitions]
        return Sources("\n\n".join(scripts), print_plan(plan, definitions))

    def build(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> bytes:
        return b""

    def load(self, artifact: Artifact) -> Executable:
        return _Interpreted(artifact)

    def package(self, artifact: Artifact) -> NoReturn:
        raise TargetError(
            f"{artifact.func.name} is for the interpreter, which makes no library to export",
            hint='compile it with target="cpu"',
        )


class _Interpreted:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact

    def run(self, inputs: Sequence[NDArray[Any]], new_array: NewArray) -> list[NDArray[Any]]:
        return execute(self._artifact.plan, inputs, _NumpyDevice(self._artifact.definitions, new_array))

    def direct_call(self, foreign: ForeignArrays) -> None:
        return None


class _NumpyDevice:
    """The `Device` of one call."""

    def __init__(self, definitions: Sequence[KernelDefinition], new_array: NewArray) -> None:
        self._definitions = definitions
        self._new_array = new_array
        self._memory = Memory()

    def allocate(self, buffer: Buffer, shape: Sizes, strides: Sizes | None, *, is_output: bool) -> Any:
        try:
            array = self._new_array(shape, buffer.dtype.numpy, strides)
        except (MemoryError, ValueError):
            if is_output:
                raise
            message = "there is not enough memory for a scratch tensor"
            raise KernelError(message, kind="out_of_memory", span=buffer.span) from None
        self._memory.declare_undefined(array if array.base is None else array.base)
        return array

    def read(self, array: Any, buffer: Buffer, offset: int) -> NDArray[Any]:
        first_byte = array[(*[slice(1)] * array.ndim, None)].reshape(1).view(np.uint8)
        size = buffer.dtype.bytes
        moved = np.lib.stride_tricks.as_strided(first_byte, (2, size), (offset * size, 1))[1]
        return np.array(moved).view(buffer.dtype.numpy).reshape(())

    def launch(self, index: int, arguments: list[Any], grid: Sizes) -> None:
        run_launch(self._definitions[index].body, arguments, grid, self._memory)
