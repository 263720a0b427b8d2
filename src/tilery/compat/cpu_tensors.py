"""Puts on the CPU what a script asks PyTorch to put on a CUDA device, and answers its questions about one.

PyTorch and Tilery themselves go on getting the true answers.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from tilery.targets import Target
from tilery.targets.limits import ARCHITECTURES

torch: Any = sys.modules["torch"]  # The script has imported it.
_FunctionMode: Any = torch.overrides.TorchFunctionMode
_AnyGenerator: Any = torch.Generator
_CUDA = re.compile(r"cuda(:\d+)?")
_SHARED_BYTES_WITHOUT_OPTING_IN = 48 * 1024


def redirect(announce: Callable[[], None]) -> None:
    """It lasts for the life of the process. PyTorch applies it to this thread's tensors."""
    _OnTheCpu(announce).__enter__()
    torch.__class__, torch.cuda.__class__ = _TorchModule, _CudaModule


def _is_script(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "tilery", "triton")


def _is_cuda(value: object) -> bool:
    """Of a value that names a device. A bare number is an accelerator's."""
    return type(value) is int or (isinstance(value, str | torch.device) and bool(_CUDA.fullmatch(str(value))))


class _OnTheCpu(_FunctionMode):  # type: ignore[misc]
    def __init__(self, announce: Callable[[], None]) -> None:
        super().__init__()
        self._announce = announce

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda and _is_script(sys._getframe(1)):
            return True
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.cuda:
            self._announce()
            return args[0]
        if func is torch.device and args and _is_cuda(args[0]):
            self._announce()
            return torch.device("cpu")
        if _is_cuda(kwargs.get("device")):
            self._announce()
            kwargs = {**kwargs, "device": "cpu"}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if func is torch.Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            self._announce()
            args = (args[0], "cpu", *args[2:])
        return func(*args, **kwargs)


def _capability(device: object = None) -> tuple[int, int]:
    """The simulator's architecture, and else that of the oldest GPU with all that kernels usually ask for."""
    found = re.fullmatch(r"sm_(\d+)(\d)\w?", Target().arch or "")
    return (int(found[1]), int(found[2])) if found else (8, 0)


def _properties(device: object = None) -> SimpleNamespace:
    major, minor = _capability()
    limits = ARCHITECTURES.get(f"sm_{major}{minor}", ARCHITECTURES["sm_80"])
    return SimpleNamespace(
        name=str(Target()),
        major=major,
        minor=minor,
        multi_processor_count=Target().num_processors,
        total_memory=_memory_bytes(),
        shared_memory_per_block=_SHARED_BYTES_WITHOUT_OPTING_IN,
        shared_memory_per_block_optin=limits.max_shared_memory_per_block,
        max_threads_per_block=limits.max_threads_per_block,
        warp_size=limits.warp_size,
    )


def _memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _nothing(*arguments: object, **options: object) -> None:
    pass


def _no_context(*arguments: object, **options: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


class _Stream:
    """All work is done when its call returns, so there is nothing to wait for."""

    __init__ = synchronize = wait_stream = wait_event = _nothing
    cuda_stream = 0


class _Event:
    __init__ = synchronize = wait = _nothing

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return (end.seconds - self.seconds) * 1000


_ANSWERS: dict[str, Any] = {
    **dict.fromkeys(
        ("synchronize", "init", "set_device", "empty_cache", "reset_peak_memory_stats"), _nothing
    ),
    **dict.fromkeys(("current_device", "memory_allocated", "max_memory_allocated"), lambda device=None: 0),
    **dict.fromkeys(("Stream", "current_stream", "default_stream"), _Stream),
    **dict.fromkeys(("stream", "device"), _no_context),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), torch.manual_seed),
    **dict.fromkeys(("is_available", "is_bf16_supported"), lambda: True),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
    "mem_get_info": lambda device=None: (_memory_bytes(), _memory_bytes()),
    "device_count": lambda: 1,
    "get_device_capability": _capability,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: str(Target()),
    "Event": _Event,
    "nvtx": SimpleNamespace(range=_no_context, range_push=_nothing, range_pop=_nothing, mark=_nothing),
    "profiler": SimpleNamespace(start=_nothing, stop=_nothing, profile=_no_context),
}


class _CudaModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        if name in _ANSWERS and _is_script(sys._getframe(1)):
            return _ANSWERS[name]
        return super().__getattribute__(name)


class _Generator(_AnyGenerator):  # type: ignore[misc]
    def __new__(cls, device: object = "cpu") -> Any:
        return super().__new__(cls, "cpu" if _is_cuda(device) else device)


class _TorchModule(ModuleType):
    @property
    def Generator(self) -> Any:
        """Making one does not go through `__torch_function__`."""
        return _Generator if _is_script(sys._getframe(1)) else vars(self)["Generator"]

    @Generator.setter
    def Generator(self, value: Any) -> None:
        vars(self)["Generator"] = value
