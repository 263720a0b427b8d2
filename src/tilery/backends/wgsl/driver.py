"""Runs WGSL through `wgpu`."""

from __future__ import annotations

import functools
import itertools
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu

from tilery.abi import KernelDefinition
from tilery.backends.gpu.host.driver import Bytes, Call, Driver
from tilery.backends.gpu.host.program import Entry, Program
from tilery.backends.gpu.host.signature import Parameter
from tilery.backends.wgsl.names import entry_point
from tilery.drivers.webgpu import Adapter, dispatch
from tilery.errors import ArgumentError, CompileError, Span, TargetError, TileryError

_Pipeline = tuple[Any, Any]  # the layout of its bind group, and itself
_BINDING_TYPES = {"read": "read-only-storage", "read_write": "storage"}


@functools.cache
def driver_of(adapter: Adapter) -> WgpuDriver:
    return WgpuDriver(adapter)


class WgpuDriver(Driver):
    """Its memories are `GPUBuffer`s, of whole words."""

    def __init__(self, adapter: Adapter) -> None:
        self.name, self.limits = adapter.name, adapter.limits
        self.max_dispatch = adapter.max_dispatch
        self.gpu = adapter.device()
        self._adapter = adapter
        self._marker = self.allocate(4)

    @property
    def device(self) -> Adapter:
        return self._adapter

    def __enter__(self) -> None:
        self._adapter.check_process()

    def load(self, program: Program) -> _Module:
        definitions = [entry.definition for entry in program.entries]
        return _Module(self.pipelines(program.source, definitions, program.edited_file))

    def pipelines(
        self, source: str, definitions: Sequence[KernelDefinition], edited_file: str | None
    ) -> dict[str, _Pipeline]:
        """By the name of each kernel."""
        try:
            shader = self.gpu.create_shader_module(code=source)
            return {each.options.kernel_name: _pipeline(self.gpu, shader, each) for each in definitions}
        except wgpu.GPUError as error:
            raise _shader_error(error, edited_file, self) from None

    def allocate(self, size_bytes: int) -> Any:
        try:
            return self.gpu.create_buffer(size=_whole_words(size_bytes), usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:
            raise MemoryError(_last_line(error)) from None

    def upload(self, memory: Any, data: Bytes) -> None:
        whole = len(data) & -4
        if whole:
            self.gpu.queue.write_buffer(memory, 0, np.ascontiguousarray(data[:whole]))
        if whole < len(data):
            self.gpu.queue.write_buffer(memory, whole, data[whole:].tobytes().ljust(4, b"\0"))

    def download(self, memory: Any, offset: int, size_bytes: int) -> Bytes:
        start = offset & -4
        words = self.gpu.queue.read_buffer(memory, start, _whole_words(offset + size_bytes) - start)
        return np.frombuffer(words, np.uint8, size_bytes, offset - start)

    def synchronize(self) -> None:
        self.gpu.queue.read_buffer(self._marker)


def _whole_words(size_bytes: int) -> int:
    return (size_bytes + 3) & -4


class _Module:
    def __init__(self, pipelines: dict[str, _Pipeline]) -> None:
        self._pipelines = pipelines

    def launch(self, driver: WgpuDriver, call: Call) -> None:
        layout, pipeline = self._pipelines[call.entry.definition.options.kernel_name]
        count = len(call.entry.definition.buffers)
        passed = zip(call.entry.parameters[count:], call.arguments[count:], strict=True)
        values = b"".join(_word(call.entry, parameter, value) for parameter, value in passed)
        values += bytes(-len(values) % 16)
        step = driver.max_dispatch
        for first in itertools.product(*(range(0, extent, step) for extent in call.grid)):
            arguments = driver.gpu.create_buffer_with_data(
                data=struct.pack("<4i", *first, 0) + values, usage="UNIFORM"
            )
            groups = [min(step, extent - start) for start, extent in zip(first, call.grid, strict=True)]
            dispatch(driver.gpu, pipeline, layout, [*call.arguments[:count], arguments], groups)


def _pipeline(gpu: Any, shader: Any, definition: KernelDefinition) -> _Pipeline:
    types = [*(_BINDING_TYPES[binding.visibility] for binding in definition.buffers), "uniform"]
    layout = gpu.create_bind_group_layout(
        entries=[
            {"binding": at, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for at, kind in enumerate(types)
        ]
    )
    return layout, gpu.create_compute_pipeline(
        layout=gpu.create_pipeline_layout(bind_group_layouts=[layout]),
        compute={"module": shader, "entry_point": entry_point(definition.options.kernel_name)},
    )


def _word(entry: Entry, parameter: Parameter, value: Any) -> bytes:
    """A scalar as its register holds it."""
    if parameter.dtype.is_float:
        return bytes(value.tobytes()).ljust(4, b"\0")
    try:
        return int(value).to_bytes(4, "little", signed=parameter.dtype.kind == "int")
    except OverflowError:
        name = entry.definition.options.kernel_name
        raise ArgumentError(f"{name}: {parameter.name} is {int(value)}, but WGSL has no int64") from None


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1].strip()


def _shader_error(error: Exception, edited_file: str | None, driver: WgpuDriver) -> TileryError:
    text = re.sub(r"\A.*?In wgpu\w+[^\n]*\n+|Shader '' ", "", str(error), flags=re.DOTALL).strip()
    if edited_file is None:
        return TargetError(
            f"{driver.name} refuses the generated WGSL: {text}", hint="please report this as a bug"
        )
    place = re.search(r"┌─ \w*:(\d+):\d+", text)
    return CompileError(
        f"the edited WGSL does not compile: {text}",
        hint="correct it, and keep the entry points and bindings of kernel.kernel_source",
        span=Span(edited_file, int(place[1])) if place else None,
    )
