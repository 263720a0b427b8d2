"""NVIDIA's driver API, through cuda-bindings. Work happens in primary contexts, as PyTorch's does."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

from tilery.drivers.devices import DeviceInfo, DeviceLimits, required
from tilery.drivers.streams import Dim3
from tilery.errors import KernelError, TargetError, TileryError

_SIMULATE = 'to run the same code with no GPU, compile with target="cuda-sim"'
_UNASKED_SHARED_BYTES = 48 * 1024  # a function must opt in to more
_PORTABLE_CLUSTER_BLOCKS = 8
_TENSOR_MAP_BYTES = 128
# What a kernel's own fault comes back as, from whichever call follows it.
_FAULTS = {
    "CUDA_ERROR_ASSERT": "assertion",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "out_of_bounds",
    "CUDA_ERROR_MISALIGNED_ADDRESS": "misaligned",
    "CUDA_ERROR_LAUNCH_FAILED": "fault",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": "fault",
}


def devices(kind: str = "cuda") -> list[DeviceInfo]:
    found = _opened()
    return [] if isinstance(found, str) else found.devices


def api() -> CudaApi:
    return required(_opened(), "CUDA", _SIMULATE)


@functools.cache
def _opened() -> CudaApi | str:
    """The API, or why there is none."""
    try:
        ctypes.CDLL("libcuda.so.1")  # Fails a thousand times sooner than the import would.
    except OSError:
        return "NVIDIA's driver is not installed"
    try:
        return CudaApi(importlib.import_module("cuda.bindings.driver"))
    except ImportError:
        return 'cuda-bindings is not installed (pip install "tilery[cuda]")'
    except (RuntimeError, TargetError) as error:
        return str(error)


class CudaApi:
    def __init__(self, cu: Any) -> None:
        self._cu = cu
        self._call("cuInit", 0)
        self._handles = [self._call("cuDeviceGet", n) for n in range(self._call("cuDeviceGetCount"))]
        if not self._handles:
            raise TargetError("the driver lists none")
        self.devices = [self._describe(handle) for handle in self._handles]
        self._has_pools = [bool(self._attribute(each, "MEMORY_POOLS_SUPPORTED")) for each in self._handles]
        self._contexts: dict[int, int] = {}

    def _call(self, name: str, *arguments: Any) -> Any:
        outcome = getattr(self._cu, name)(*arguments)
        if outcome[0]:
            raise self._failure(name, outcome[0])
        return outcome[-1]

    def _failure(self, call: str, status: Any) -> Exception:
        text = self._cu.cuGetErrorString(status)[1]
        message = f"{call} failed with {status.name}" + (f" ({text.decode()})" if text else "")
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            return MemoryError(message)
        if status.name in _FAULTS:
            return KernelError(
                f"a kernel faulted, and this process cannot use the device again: {message}",
                kind=_FAULTS[status.name],
                hint='to find the line, run the kernel with target="cuda-sim"',
            )
        return TargetError(message)

    def _attribute(self, handle: Any, name: str) -> int:
        attribute = getattr(self._cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, handle))

    def _describe(self, handle: Any) -> DeviceInfo:
        get = functools.partial(self._attribute, handle)
        limits = DeviceLimits(
            max(get("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), get("MAX_SHARED_MEMORY_PER_BLOCK")),
            get("MAX_THREADS_PER_BLOCK"),
            get("WARP_SIZE"),
            tuple(get(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"),
            tuple(get(f"MAX_GRID_DIM_{axis}") for axis in "XYZ"),
        )
        arch = f"sm_{get('COMPUTE_CAPABILITY_MAJOR')}{get('COMPUTE_CAPABILITY_MINOR')}"
        name = self._call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(errors="replace")
        # Only sm_90a has Hopper's matrix instructions.
        return DeviceInfo(name, limits, arch + "a" * (arch == "sm_90"), get("MULTIPROCESSOR_COUNT"))

    # Devices

    def current_ordinal(self) -> int:
        if not int(self._call("cuCtxGetCurrent")):
            return 0
        return list(map(int, self._handles)).index(int(self._call("cuCtxGetDevice")))

    def ordinal_of(self, address: int) -> int:
        attribute = self._cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self._call("cuPointerGetAttribute", attribute, address))

    def enter(self, ordinal: int) -> bool:
        if ordinal not in self._contexts:
            self._contexts[ordinal] = int(self._call("cuDevicePrimaryCtxRetain", self._handles[ordinal]))
        if is_other := int(self._call("cuCtxGetCurrent")) != self._contexts[ordinal]:
            self._call("cuCtxPushCurrent", self._contexts[ordinal])
        return is_other

    def leave(self, token: bool) -> None:
        if token:
            self._call("cuCtxPopCurrent")

    # Memory

    def allocate(self, ordinal: int, size_bytes: int, stream: int) -> int:
        if self._has_pools[ordinal]:
            return int(self._call("cuMemAllocAsync", size_bytes, stream))
        return int(self._call("cuMemAlloc", size_bytes))

    def free(self, ordinal: int, address: int, stream: int) -> None:
        if self._has_pools[ordinal]:
            self._call("cuMemFreeAsync", address, stream)
        else:
            self._call("cuMemFree", address)

    def clear(self, address: int, size_bytes: int, stream: int) -> None:
        self._call("cuMemsetD8Async", address, 0, size_bytes, stream)

    def copy_to_device(self, address: int, source: int, size_bytes: int, stream: int) -> None:
        self._call("cuMemcpyHtoDAsync", address, source, size_bytes, stream)

    def copy_to_host(self, destination: int, address: int, size_bytes: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", destination, address, size_bytes, stream)

    # Streams and events

    def synchronize(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def record(self, stream: int, *, is_timed: bool) -> Any:
        flags = self._cu.CUevent_flags
        event = self._call(
            "cuEventCreate", int(flags.CU_EVENT_DEFAULT if is_timed else flags.CU_EVENT_DISABLE_TIMING)
        )
        self._call("cuEventRecord", event, stream)
        return event

    def wait(self, stream: int, event: Any) -> None:
        self._call("cuStreamWaitEvent", stream, event, 0)

    def elapsed_ms(self, start: Any, end: Any) -> float:
        self._call("cuEventSynchronize", end)
        return float(self._call("cuEventElapsedTime", start, end))

    def destroy(self, event: Any) -> None:
        self._call("cuEventDestroy", event)

    # Kernels

    def load(self, image: bytes) -> Any:
        return self._call("cuModuleLoadData", image + b"\0")  # PTX is read as a C string.

    def function(self, module: Any, symbol: str, shared_bytes: int, cluster: Dim3 | None) -> Any:
        function = self._call("cuModuleGetFunction", module, symbol.encode())
        attributes = self._cu.CUfunction_attribute
        # An edited kernel may have static shared memory too, which counts towards the 48 KiB.
        static = self._call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        if static + shared_bytes > _UNASKED_SHARED_BYTES:
            dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, dynamic, shared_bytes)
        if cluster and math.prod(cluster) > _PORTABLE_CLUSTER_BLOCKS:
            allowed = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            self._call("cuFuncSetAttribute", function, allowed, 1)
        return function

    def launch(
        self,
        function: Any,
        grid: Dim3,
        block: Dim3,
        shared_bytes: int,
        cluster: Dim3 | None,
        stream: int,
        parameters: int,
    ) -> None:
        cu = self._cu
        if cluster is None or cluster == (1, 1, 1):
            self._call("cuLaunchKernel", function, *grid, *block, shared_bytes, stream, parameters, 0)
            return
        attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sizes = attribute.value.clusterDim
        sizes.x, sizes.y, sizes.z = cluster
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes, config.hStream = shared_bytes, stream
        config.attrs, config.numAttrs = [attribute], 1
        self._call("cuLaunchKernelEx", config, function, parameters, 0)

    def launch_cooperatively(
        self,
        function: Any,
        grid: Dim3,
        block: Dim3,
        shared_bytes: int,
        cluster: Dim3 | None,
        stream: int,
        parameters: int,
    ) -> None:
        """All blocks run at once. The kernel itself declares its clusters."""
        try:
            self._call("cuLaunchCooperativeKernel", function, *grid, *block, shared_bytes, stream, parameters)
        except TileryError as error:
            if "TOO_LARGE" in error.message:
                error.hint = (
                    f"T.sync_grid needs all {math.prod(grid)} blocks to fit at once: launch get_num_sms()"
                )
            raise

    def tensor_map(
        self,
        dtype: str,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        swizzle: int,
    ) -> bytes:
        """The 128 bytes that describe an array to TMA. Axes are in NumPy's order, and strides in bytes."""
        cu, rank = self._cu, len(shape)
        room = ctypes.create_string_buffer(_TENSOR_MAP_BYTES + 64)
        start = -ctypes.addressof(room) % 64
        status = self._encode_tiled(
            ctypes.byref(room, start),
            int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype.upper()}")),
            rank,
            ctypes.c_void_p(address),
            (ctypes.c_uint64 * rank)(*reversed(shape)),
            (ctypes.c_uint64 * rank)(*reversed(strides[:-1])),
            (ctypes.c_uint32 * rank)(*reversed(box)),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(
                getattr(
                    cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"
                )
            ),
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        if status:
            raise self._failure("cuTensorMapEncodeTiled", cu.CUresult(status))
        return room.raw[start : start + _TENSOR_MAP_BYTES]

    @functools.cached_property
    def _encode_tiled(self) -> Any:
        """The driver wants the map aligned to 64 bytes, which the one that cuda-bindings makes is not."""
        status, address, _ = self._cu.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)
        if status or not address:
            raise TargetError(
                "this NVIDIA driver cannot encode tensor maps", hint="install one for CUDA 12 or later"
            )
        return ctypes.CFUNCTYPE(ctypes.c_int)(address)
