"""A `libcuda.so.1` with two devices, whose memory is the host's and whose kernels run in the simulator.

The real cuda-bindings calls it, so what arrives here is what NVIDIA's driver would be given. Each function
checks the rules that NVIDIA documents for it. Without a `FakeCuda` in place, it reports no device.
"""

import contextlib
import ctypes
import functools
import math
import re
import subprocess
import tempfile
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np
import pytest

from support.toolchains import require_module
from tilery import ptxsim
from tilery.arrays import places
from tilery.backends.gpu.host.program import Program
from tilery.drivers import cuda

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, ILLEGAL_ADDRESS = 1, 2, 100, 201, 700

_LIBRARY = """
#include <string.h>
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *found) {
    *function = strcmp(name, "cuGetProcAddress") ? lookup(name) : (void *)cuGetProcAddress_v2;
    if (found) *found = !*function;
    return 0;
}
"""
# By C type: p is a pointer or a handle, z a size_t, u an unsigned, i an int, and s a string.
_TYPES = {"p": c_uint64, "z": c_size_t, "u": c_uint, "i": c_int, "s": c_char_p}
_SIGNATURES = """
    cuInit:u cuGetErrorString:ip cuDeviceGetCount:p cuDeviceGet:pi cuDeviceGetName:pii
    cuDeviceGetAttribute:pii cuDevicePrimaryCtxRetain:pi cuCtxGetCurrent:p cuCtxGetDevice:p
    cuCtxPushCurrent:p cuCtxPopCurrent:p cuPointerGetAttribute:pip cuMemAllocAsync:pzp cuMemFreeAsync:pp
    cuMemsetD8Async:pizp cuMemcpyHtoDAsync:ppzp cuMemcpyDtoHAsync:ppzp cuStreamSynchronize:p
    cuStreamWaitEvent:ppu cuEventCreate:pu cuEventRecord:pp cuEventSynchronize:p cuEventElapsedTime:ppp
    cuEventDestroy:p cuModuleLoadData:pp cuModuleGetFunction:pps cuFuncGetAttribute:pip
    cuFuncSetAttribute:pii cuLaunchKernel:puuuuuuuppp cuLaunchKernelEx:pppp
    cuLaunchCooperativeKernel:puuuuuuupp
    cuTensorMapEncodeTiled:piupppppiiii
"""
_NEEDS_NO_CONTEXT = re.compile(r"cu(Init|GetError|Device|CtxGetCurrent|CtxPush|Pointer)")
_TEXT = ctypes.create_string_buffer(b"as the fake driver words it")
_current = [None]


class Launch(NamedTuple):
    symbol: str
    ordinal: int
    stream: int
    grid: tuple
    shared_bytes: int
    cluster: tuple | None


@functools.cache
def _install():
    def callback(name, letters):
        def call(*arguments):
            return _current[0].dispatch(name, arguments) if _current[0] else NO_DEVICE

        return ctypes.CFUNCTYPE(c_int, *map(_TYPES.get, letters))(call)

    functions = {name: callback(name, letters) for name, letters in re.findall(r"(\w+):(\w+)", _SIGNATURES)}
    addresses = {name.encode(): ctypes.cast(each, c_void_p).value for name, each in functions.items()}
    lookup = ctypes.CFUNCTYPE(c_void_p, c_char_p)(addresses.get)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-Wl,-soname,libcuda.so.1",
            "-xc",
            "-",
            "-o",
            f"{folder}/libcuda.so.1",
        ]
        subprocess.run(command, input=_LIBRARY, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/libcuda.so.1")
    c_void_p.in_dll(library, "lookup").value = ctypes.cast(lookup, c_void_p).value
    return library, lookup, functions


@contextlib.contextmanager
def attached(capability=80):
    require_module("cuda")
    if not _install.cache_info().currsize:
        with contextlib.suppress(OSError):
            ctypes.CDLL("libcuda.so.1")
            pytest.skip("NVIDIA's own driver is installed")
    _install()
    _current[0] = fake = FakeCuda(capability)
    original = Program.of

    def remembering(artifact):
        program = original(artifact)
        fake.ptx_of[program.parts.get("cubin")] = program.parts.get("ptx")
        return program

    cuda._opened.cache_clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Program, "of", staticmethod(remembering))
            yield fake
    finally:
        _current[0] = None
        cuda._opened.cache_clear()
        if fake.errors:
            raise fake.errors[0]


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _get(address, kind=c_uint64, count=None):
    return kind.from_address(address).value if count is None else tuple((kind * count).from_address(address))


class FakeCuda:
    def __init__(self, capability):
        self.capability = capability
        self.calls, self.launches, self.waits, self.errors = [], [], [], []
        self.failures = {}  # the status that a function is to give
        self.ptx_of = {}
        self.loaded = []  # "cubin" or "ptx"
        self.memories = {}  # by address: the array, and its device
        self.own = set()  # the addresses that the driver allocated
        self.contexts = []
        self.runs_kernels = True
        self._objects = [None]
        self._clock_ms = 0.0

    def dispatch(self, name, arguments):
        self.calls.append(name)
        try:
            assert self.contexts or _NEEDS_NO_CONTEXT.match(name), f"{name} has no context"
            return self.failures.get(name) or getattr(self, name)(*arguments) or 0
        except BaseException as error:
            self.errors.append(error)
            return INVALID_VALUE

    @property
    def ordinal(self):
        return self.contexts[-1] - 0x100

    def _new(self, at, **fields):
        self._objects.append(fields)
        _put(at, len(self._objects) - 1)

    def adopt(self, address, size_bytes, ordinal, owner):
        """Make host memory a device's."""
        data = np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(address))
        self.memories[address] = data, ordinal, owner

    def _holder(self, address, size_bytes=1):
        for start, (data, ordinal, _) in self.memories.items():
            if start <= address <= start + len(data) - size_bytes:
                return data[address - start :], ordinal
        raise AssertionError(f"{size_bytes} bytes at {address:#x} are not a device's")

    # Devices and contexts

    def cuInit(self, flags):
        assert flags == 0

    def cuGetErrorString(self, status, text):
        _put(text, ctypes.addressof(_TEXT))

    def cuDeviceGetCount(self, count):
        _put(count, 2, c_int)

    def cuDeviceGet(self, device, ordinal):
        _put(device, ordinal, c_int)

    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Fake GPU\0", 9)

    def cuDeviceGetAttribute(self, value, attribute, device):
        sizes = [1024, 1024, 1024, 64, 2**31 - 1, 65535, 65535, 49152]
        known = {**dict(enumerate(sizes, 1)), 10: 32, 16: 108, 97: 101376, 115: 1}
        _put(value, {**known, 75: self.capability // 10, 76: self.capability % 10}[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        _put(context, 0x100 + device)

    def cuCtxGetCurrent(self, context):
        _put(context, self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self, device):
        _put(device, self.ordinal, c_int)

    def cuCtxPushCurrent(self, context):
        assert context in (0x100, 0x101)
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        _put(context, self.contexts.pop())

    # Memory

    def cuPointerGetAttribute(self, value, attribute, address):
        assert attribute == 9
        _put(value, self._holder(address)[1], c_int)

    def cuMemAllocAsync(self, at, size_bytes, stream):
        assert size_bytes > 0
        if size_bytes > 1 << 30:
            return OUT_OF_MEMORY
        room = np.empty(size_bytes + 256, np.uint8)
        address = room.ctypes.data + -room.ctypes.data % 256
        self.adopt(address, size_bytes, self.ordinal, room)
        self.own.add(address)
        return _put(at, address)

    def cuMemFreeAsync(self, address, stream):
        if address in self.own:  # and not an earlier test's
            self.own.remove(address)
            del self.memories[address]

    def cuMemsetD8Async(self, address, value, size_bytes, stream):
        self._holder(address, size_bytes)
        self._clock_ms += 100

    def cuMemcpyHtoDAsync(self, address, source, size_bytes, stream):
        self._holder(address, size_bytes)
        ctypes.memmove(address, source, size_bytes)
        self._clock_ms += 100

    def cuMemcpyDtoHAsync(self, destination, address, size_bytes, stream):
        self._holder(address, size_bytes)
        ctypes.memmove(destination, address, size_bytes)
        self._clock_ms += 100

    # Streams and events. A block takes one millisecond.

    def cuStreamSynchronize(self, stream):
        pass

    def cuEventCreate(self, at, flags):
        self._new(at, is_timed=not flags & 2)

    def cuEventRecord(self, event, stream):
        self._objects[event] |= {"stream": stream, "ms": self._clock_ms}

    def cuStreamWaitEvent(self, stream, event, flags):
        self.waits.append((self._objects[event]["stream"], stream))

    def cuEventSynchronize(self, event):
        self._objects[event]["is_done"] = True

    def cuEventElapsedTime(self, ms, start, end):
        start, end = self._objects[start], self._objects[end]
        assert start["is_timed"] and end["is_timed"] and end["is_done"]
        _put(ms, end["ms"] - start["ms"], ctypes.c_float)

    def cuEventDestroy(self, event):
        self._objects[event] = None

    # Kernels

    def cuModuleLoadData(self, at, image):
        is_cubin = ctypes.string_at(image, 4) == b"\x7fELF"
        self.loaded.append("cubin" if is_cubin else "ptx")
        known = (ptx for cubin, ptx in self.ptx_of.items() if cubin and _starts_with(image, cubin))
        self._new(
            at, ptx=(next(known) if is_cubin else ctypes.string_at(image)).decode(), ordinal=self.ordinal
        )

    def cuModuleGetFunction(self, at, module, name):
        self._new(at, **self._objects[module], symbol=name.decode(), attributes={8: 49152})

    def cuFuncGetAttribute(self, value, attribute, function):
        _put(value, {1: 0}[attribute], c_int)

    def cuFuncSetAttribute(self, function, attribute, value):
        self._objects[function]["attributes"][attribute] = value

    def cuLaunchKernel(self, function, *rest):
        assert not rest[9]
        self._launch(self._objects[function], rest[:3], rest[3:6], rest[6], rest[7], rest[8], None)

    def cuLaunchCooperativeKernel(self, function, *rest):
        self.cuLaunchKernel(function, *rest, None)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        sizes, attribute = _get(config, c_uint, 7), _get(config + 40)
        assert not extra and _get(config + 48, c_uint) == 1 and _get(attribute, c_int) == 4
        cluster = _get(attribute + 8, c_uint, 3)
        self._launch(
            self._objects[function], sizes[:3], sizes[3:6], sizes[6], _get(config + 32), parameters, cluster
        )

    def _launch(self, function, grid, block, shared_bytes, stream, parameters, cluster):
        ptx, symbol = function["ptx"], function["symbol"]
        assert (
            function["ordinal"] == self.ordinal
            and shared_bytes <= function["attributes"][8]
            and min(grid) > 0
        )
        self.launches.append(Launch(symbol, self.ordinal, stream, grid, shared_bytes, cluster))
        self._clock_ms += math.prod(grid)
        if self.runs_kernels:
            declared = re.findall(r"\.param [^,]*", re.search(rf"\.entry {symbol}\(([^)]*)\)", ptx)[1])
            arguments = [self._argument(text, _get(parameters + 8 * at)) for at, text in enumerate(declared)]
            ptxsim.run(ptx, symbol, grid, block, arguments, shared_bytes, cluster)

    def _argument(self, declared, address):
        if "[128]" in declared:
            return self._objects[_get(address)]["map"]
        kind, bits = re.search(r"\.([usbf])(\d+)", declared).groups()
        value = np.frombuffer(
            ctypes.string_at(address, int(bits) // 8), f"{'f' if kind == 'f' else 'u'}{int(bits) // 8}"
        )[0]
        if bits != "64" or kind == "f" or not 1 << 20 < value < 1 << 48:  # PTX does not mark pointers.
            return value
        data, ordinal = self._holder(int(value))
        assert ordinal == self.ordinal
        return data

    def cuTensorMapEncodeTiled(
        self, at, dtype, rank, address, shape, strides, box, steps, interleave, swizzle, l2, fill
    ):
        assert at % 64 == 0 and _get(steps, c_uint, rank) == (1,) * rank and not interleave and not fill
        element = np.dtype(["u1", "u2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "u2"][dtype])
        byte_strides = (*_get(strides, count=rank - 1)[::-1], element.itemsize)
        array = np.ndarray(_get(shape, count=rank)[::-1], element, self._holder(address)[0], 0, byte_strides)
        self._new(at, map=ptxsim.TensorMap(array, _get(box, c_uint, rank)[::-1], [0, 32, 64, 128][swizzle]))


def _starts_with(address, data):
    """Reads no further than the first difference."""
    return all(
        ctypes.string_at(address + at, len(data[at : at + 64])) == data[at : at + 64]
        for at in range(0, len(data), 64)
    )


def pretend_pytorch_has_cuda(torch, fake, patch):
    """Gives a function that makes a "CUDA" tensor, which is a CPU tensor whose memory `fake` knows."""
    streams = {0: 0, 1: 0}
    real_empty, real_clone = torch.empty_strided, torch.Tensor.clone

    def ordinal_of(tensor):
        return fake.memories.get(tensor.untyped_storage().data_ptr(), (None, None))[1]

    def device_of(tensor):
        return (
            torch.device("cpu") if (ordinal := ordinal_of(tensor)) is None else torch.device("cuda", ordinal)
        )

    def placed(tensor, ordinal):
        if ordinal is not None and (storage := tensor.untyped_storage()).nbytes():
            fake.adopt(storage.data_ptr(), storage.nbytes(), ordinal, tensor)
        return tensor

    def empty_strided(shape, strides, dtype, device):
        return placed(real_empty(shape, strides, dtype=dtype), device.index)

    patch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: ordinal_of(tensor) is None), raising=False)
    patch.setattr(torch.Tensor, "device", property(device_of), raising=False)
    patch.setattr(
        torch.Tensor,
        "clone",
        lambda tensor, **how: placed(real_clone(tensor, **how), ordinal_of(tensor)),
        raising=False,
    )
    patch.setattr(torch, "empty_strided", empty_strided)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", streams.get, raising=False)
    places._torch_place.cache_clear()

    def tensor(values, ordinal=0):
        return placed(torch.tensor(values), ordinal)

    tensor.streams = streams
    return tensor
