"""The driver for an NVIDIA GPU."""

from __future__ import annotations

import functools
import re

from tilery.backends.gpu.host.driver import TensorMapArgument
from tilery.backends.gpu.host.program import Program
from tilery.backends.gpu.host.streams import StreamDriver
from tilery.backends.gpu.host.views import Place
from tilery.drivers import cuda
from tilery.errors import TargetError

# A copy moves bits, so only the types that TMA can add need names of their own.
_MAPPED_TYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")


def cuda_driver(place: Place | None) -> CudaDriver:
    """On the arrays' device and their library's current stream; for host arrays, on the current device."""
    api = cuda.api()
    return _driver(api, place.ordinal, place.stream()) if place else _driver(api, api.current_ordinal(), 0)


class CudaDriver(StreamDriver):
    api: cuda.CudaApi

    def image(self, program: Program) -> bytes:
        """The cubin where it fits, since a driver that is older than NVRTC refuses its PTX."""
        built = re.search(rb"^\.target\s+sm_(\d+)([af]?)", program.parts["ptx"], re.MULTILINE)
        assert built is not None and self.info.arch is not None
        ours, suffix, theirs = int(built[1]), built[2].decode(), int(self.info.arch[3:].rstrip("a"))
        if ours == theirs or (suffix != "a" and ours // 10 == theirs // 10 and ours < theirs):
            return program.parts["cubin"]
        if ours < theirs and not suffix:
            return program.parts["ptx"]
        raise TargetError(
            f"this kernel was compiled for sm_{ours}{suffix}, which {self.name} (sm_{theirs}) cannot run",
            hint=f'compile it with target="cuda -arch={self.info.arch}"',
        )

    def by_value(self, argument: TensorMapArgument) -> bytes:
        view, box, swizzle = argument
        dtype = view.dtype.name if view.dtype.name in _MAPPED_TYPES else f"uint{8 * view.itemsize}"
        return _encoded(self.api, dtype, view.address, view.shape, view.strides, box, swizzle)


_driver = functools.lru_cache(256)(CudaDriver)
# A map holds no more than its arguments, and allocators give the same addresses again and again.
_encoded = functools.lru_cache(1024)(cuda.CudaApi.tensor_map)
