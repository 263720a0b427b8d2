"""`tilery doctor`: what works on this machine, and how to get the rest."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

import tilery.language as T
from tilery import settings
from tilery.backends.registry import gpu_driver
from tilery.cli.reporting import Report
from tilery.drivers import nvrtc, rocm
from tilery.drivers.c_compiler import find_c_compiler
from tilery.drivers.devices import devices
from tilery.errors import TargetError, TileryError
from tilery.kernel import compile
from tilery.targets import Target

_GPU_KINDS = ("cuda", "cuda-sim", "hip", "metal", "opencl", "vulkan", "webgpu")


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    ok: bool
    detail: str
    hint: str | None = None


def doctor() -> Report:
    probes: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "processor": _processor,
        "threads": lambda: str(settings.num_threads()),
        "C compiler": lambda: str(find_c_compiler()),
        "cache": _cache,
        "default target": lambda: str(Target()),
        "target cpu": lambda: _try_kernel("cpu"),
        "target interpreter": lambda: _try_kernel("interpreter"),
        "NVRTC": _nvrtc,
        "hipRTC": _hiprtc,
        **{f"target {kind}": functools.partial(_try_gpu, kind) for kind in _GPU_KINDS},
        "PyTorch": _pytorch,
    }
    findings = [_examine(name, probe) for name, probe in probes.items()]
    listed = {kind: [asdict(device) for device in devices(kind)] for kind in _GPU_KINDS if kind != "cuda-sim"}
    return Report(
        _as_table(findings), {"findings": [asdict(finding) for finding in findings], "devices": listed}
    )


def _examine(name: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, probe())
    except TileryError as error:
        return Finding(name, False, error.message, error.hint)


def _versions() -> str:
    ours = importlib.metadata.version("tilery")
    return f"Tilery {ours}, Python {platform.python_version()}, NumPy {np.__version__}"


def _processor() -> str:
    cpu = Target("cpu").cpu
    return f"{cpu.arch}, {cpu.vector_bytes}-byte vectors ({' '.join(sorted(cpu.features)) or 'baseline'})"


def _cache() -> str:
    if not settings.is_cache_enabled():
        return "disabled"
    directory = settings.cache_dir()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise TileryError(
            f"cannot write to {directory}: {error.strerror}",
            hint="set TILERY_CACHE_DIR to a writable directory",
        ) from None
    return str(directory)


def _pytorch() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise TileryError(
            "not installed, and not needed", hint="to pass its tensors: pip install torch"
        ) from None


def _nvrtc() -> str:
    return nvrtc.identity().removesuffix(".dist-info")


def _hiprtc() -> str:
    if (library := rocm.find_library("hiprtc")) is None:
        raise TargetError("not found, so the hip target gives only source", hint=rocm.INSTALL_HINT)
    return str(library.resolve())


def _try_gpu(kind: str) -> str:
    gpu_driver(kind)  # It says why there is no device.
    described = [
        f"{device.name}{f' ({device.arch})' if device.arch else ''}: "
        f"{device.limits.max_threads_per_block} threads and "
        f"{device.limits.max_shared_memory_per_block >> 10} KiB of shared memory in a block"
        for device in devices(kind)
    ]
    return "\n".join([_try_kernel(kind), *described])


def _try_kernel(target: str) -> str:
    vector = T.Tensor((64,), T.float32)

    def double(X: Any, Y: Any) -> None:
        with T.Kernel(4, threads=16) as block:
            place = block * 16 + T.get_thread_binding()
            Y[place] = X[place] * 2

    double.__annotations__ = {"X": vector, "Y": vector}
    x = np.arange(64, dtype=np.float32)
    if not np.array_equal(compile(T.prim_func(double), out_idx=[1], target=target)(x), 2 * x):
        hint = "set TILERY_CC to another compiler" if target == "cpu" else "update the device's driver"
        raise TileryError("a test kernel gave a wrong result", hint=hint)
    return "compiled and ran a test kernel"


def _as_table(findings: list[Finding]) -> str:
    table = Table(box=None, show_header=False, pad_edge=False)
    for _ in range(3):
        table.add_column(overflow="fold")
    for finding in findings:
        detail = finding.detail + (f"\nhint: {finding.hint}" if finding.hint else "")
        table.add_row(finding.name, "ok" if finding.ok else "no", Text(detail))
    console = Console(color_system=None)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
