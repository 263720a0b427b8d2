"""The adapters that `wgpu` finds: Vulkan's, Metal's, Direct3D's and OpenGL's."""

from __future__ import annotations

import functools
import importlib
import os
import threading
from collections.abc import Sequence
from typing import Any

from tilery.drivers.devices import DeviceInfo, DeviceLimits
from tilery.errors import TargetError

_TYPES = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_LOOP_STEPS = 70_000
_LOOP_PROBE = """
@group(0) @binding(0) var<storage, read_write> cell: array<u32>;
@compute @workgroup_size(1) fn main() { while (cell[0] < cell[1]) { cell[0] += 1u; } }
"""
_opening = threading.RLock()


class Adapter:
    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter
        self._device: Any = None
        self._process = os.getpid()
        about, limits = adapter.info, adapter.limits
        self.api: str = about["backend_type"]
        self.type: str = about["adapter_type"]
        self.name = f"{about['device']} on {self.api}"
        self.driver: str = about["description"]
        self.max_dispatch: int = limits["max-compute-workgroups-per-dimension"]
        self.limits = DeviceLimits(
            max_shared_memory_per_block=limits["max-compute-workgroup-storage-size"],
            max_threads_per_block=limits["max-compute-invocations-per-workgroup"],
            max_block_dim=tuple(limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz"),
            max_grid_dim=(2**31 - 1,) * 3,  # A larger grid than `max_dispatch` runs in parts.
            max_bindings=limits["max-storage-buffers-per-shader-stage"],
            max_buffer_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]) & -4,
        )

    def check_process(self) -> None:
        """A driver's threads do not survive a fork, and a child would wait for them for ever."""
        if os.getpid() != self._process:
            raise TargetError(
                f"{self.name} was opened before this process was forked",
                hint='start processes with multiprocessing.get_context("spawn")',
            )

    def device(self) -> Any:
        """The one `GPUDevice`, with the adapter's full limits."""
        self.check_process()
        with _opening:
            if self._device is None:
                self._device = self._adapter.request_device_sync(label="tilery")
            return self._device

    @functools.cached_property
    def cuts_loops(self) -> bool:
        """Old versions of Mesa's software driver leave any loop after 65,535 steps, and say nothing."""
        if "llvmpipe" not in self.name:
            return False
        device = self.device()
        data = b"".join(value.to_bytes(4, "little") for value in (0, _LOOP_STEPS))
        cell = device.create_buffer_with_data(data=data, usage="STORAGE|COPY_SRC")
        stage = {"module": device.create_shader_module(code=_LOOP_PROBE), "entry_point": "main"}
        pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        dispatch(device, pipeline, pipeline.get_bind_group_layout(0), [cell], (1, 1, 1))
        return bytes(device.queue.read_buffer(cell))[:4] != data[4:]


def dispatch(device: Any, pipeline: Any, layout: Any, buffers: Sequence[Any], groups: Sequence[int]) -> None:
    """Queue one dispatch, with `buffers` bound in order."""
    entries = [{"binding": at, "resource": {"buffer": buffer}} for at, buffer in enumerate(buffers)]
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
    compute.dispatch_workgroups(*groups)
    compute.end()
    device.queue.submit([encoder.finish()])


@functools.cache
def _all_adapters() -> tuple[Adapter, ...]:
    try:
        wgpu = importlib.import_module("wgpu")
        found = [Adapter(each) for each in wgpu.gpu.enumerate_adapters_sync()]
    except (ImportError, OSError, RuntimeError):
        return ()

    def rank(adapter: Adapter) -> tuple[bool, bool, int]:
        kind = adapter.type if adapter.type in _TYPES else "Unknown"
        return kind == "CPU", adapter.api.startswith("OpenGL"), _TYPES.index(kind)

    return tuple(sorted(found, key=rank))


def _adapters(kind: str) -> list[Adapter]:
    with _opening:
        return [each for each in _all_adapters() if kind != "vulkan" or each.api == "Vulkan"]


def _best(kind: str) -> Adapter | None:
    with _opening:
        return next((each for each in _adapters(kind) if not each.cuts_loops), None)


def find_adapter(kind: str) -> Adapter:
    """The best adapter that the target `kind` can use."""
    if adapter := _best(kind):
        return adapter
    if refused := _adapters(kind):
        raise TargetError(
            f"the {kind} target will not run on {refused[0].name} ({refused[0].driver}), "
            "which silently stops loops after 65,535 steps",
            hint="install a newer Mesa; version 26 is right",
        )
    try:
        importlib.import_module("wgpu")
    except ImportError:
        raise TargetError(
            f"running on the {kind} target needs the package wgpu", hint="pip install 'tilery[webgpu]'"
        ) from None
    raise TargetError(
        f"the {kind} target finds no device",
        hint="install your GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU",
    )


def devices(kind: str) -> list[DeviceInfo]:
    """Only the first is put to the test, since that opens it."""
    adapters, best = _adapters(kind), _best(kind)
    usable = (
        [each for each in adapters[adapters.index(best) :] if each is best or each.type != "CPU"]
        if best
        else []
    )
    return [DeviceInfo(each.name, each.limits) for each in usable]
