"""Runs HIP and Metal kernels on this CPU, built as C++ against headers that stand in for theirs.

Tilery's own drivers do the launching: only the HIP runtime and `torch.mps` are replaced.
This checks a kernel's logic. It does not show that Apple's compiler accepts the source.
"""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.toolchains import require, require_module
from tilery.backends.cfamily.text import without_comments
from tilery.backends.hip import backend as hip_backend
from tilery.backends.metal import driver as metal_driver
from tilery.drivers import hip, metal, rocm
from tilery.targets.limits import ARCHITECTURES

_HERE = Path(__file__).parent
_CXX = [
    "g++",
    "-std=c++17",
    "-O0",
    "-w",
    "-fwrapv",
    "-fsigned-char",
    "-fno-exceptions",
    "-fvisibility-inlines-hidden",
]
_LINK = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{_HERE}"]
_SHARED_ARRAY = re.compile(r"(?:extern __shared__|threadgroup) ([\w ]+) (\w+)\[(\d*)\].*;")
_lock = threading.RLock()  # There is one set of fibers.


@contextlib.contextmanager
def standing_in(target):
    require(shutil.which("g++") is not None, "g++")
    with pytest.MonkeyPatch.context() as patch:
        if target.kind == "hip":
            require(rocm.find_library("hiprtc") is not None, "hipRTC")
            api = _hip_api(target.arch or hip_backend.DEFAULT_ARCH)
            patch.setattr(hip, "_opened", lambda: api)
            patch.setattr(hip_backend, "_driver", _HipDriver)
        else:
            torch = require_module("torch")
            mps = SimpleNamespace(compile_shader=_MetalLibrary, synchronize=lambda: None)
            driver = metal_driver.MetalDriver(torch, mps, "cpu")
            patch.setattr(metal, "devices", lambda kind="metal": [metal.APPLE_GPU])
            patch.setattr(metal_driver, "metal_driver", lambda: driver)
        yield


@functools.cache
def _runtime():
    folder = Path(tempfile.mkdtemp(prefix="tilery-stand-ins-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    sources = [_HERE / "fibers.c", _HERE / "hip_runtime.c"]
    subprocess.run(["gcc", "-O1", *_LINK, *sources, "-o", folder / "runtime.so", "-ldl"], check=True)
    library = ctypes.CDLL(str(folder / "runtime.so"))
    library.fiber_launch.restype = ctypes.c_char_p
    return folder, library


def _build(source, symbols, *flags):
    """The path of a library with a `fiber_entry_NAME` for each kernel."""
    folder, _ = _runtime()
    source = _SHARED_ARRAY.sub(r"\1* \2 = (\1*)fiber_shared;", source)
    for symbol in symbols:
        source += (
            f'\nextern "C" void fiber_entry_{symbol}(void** tl_values) {{ fiber_call({symbol}, tl_values); }}'
        )
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    with _lock:
        if not path.exists():
            command = [*_CXX, *_LINK, *flags, "-xc++", "-", "-xnone", folder / "runtime.so", "-o", path]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise SyntaxError(done.stderr)
    return str(path)


def _hip_api(arch):
    _, library = _runtime()
    (ctypes.c_char * 32).in_dll(library, "stand_in_arch").value = arch.encode()
    ctypes.c_int.in_dll(library, "stand_in_warp_size").value = ARCHITECTURES[arch].warp_size
    return hip.HipApi(ctypes.PyDLL(library._name))  # which keeps the GIL, and so the fibers, to itself


class _HipDriver(hip_backend.HipDriver):
    def image(self, program):
        assert super().image(program).startswith((b"\x7fELF", b"__CLANG_OFFLOAD_BUNDLE__"))
        symbols = [entry.symbol for entry in program.entries]
        return _build(program.source, symbols, "-include", "hip.h", *program.compile_flags).encode()


class _MetalLibrary:
    """As `torch.mps.compile_shader` gives it."""

    def __init__(self, source):
        assert not re.search(r"long long|\b\d\w*ll\b", without_comments(source)), "Metal has no long long"
        symbols = re.findall(r"^kernel void (\w+)", source, re.MULTILINE)
        library = ctypes.CDLL(_build(source, symbols))
        for symbol in symbols:
            setattr(self, symbol, _MetalFunction(library[f"fiber_entry_{symbol}"]))


class _MetalFunction:
    max_threads_per_threadgroup = 1024
    thread_execution_width = 32

    def __init__(self, entry):
        self._entry = entry

    def __call__(self, *arguments, threads, group_size):
        assert len(arguments) <= 31
        runtime = _runtime()[1]
        lists = [
            (ctypes.c_int64 * len(each))(*each) if isinstance(each, list) else each for each in arguments
        ]
        pointers = [
            ctypes.c_void_p(each.data_ptr() if hasattr(each, "data_ptr") else ctypes.addressof(each))
            for each in lists
        ]
        pointers += [ctypes.c_int.in_dll(runtime, name) for name in ("fiber_block", "fiber_thread")]
        values = (ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
        grid = [total // size for total, size in zip(threads, group_size, strict=True)]
        sizes = ((ctypes.c_uint * 3)(*each) for each in (grid, group_size))
        with _lock:
            failure = runtime.fiber_launch(self._entry, values, *sizes, 32768, self.thread_execution_width)
        if failure:
            raise RuntimeError(failure.decode())
