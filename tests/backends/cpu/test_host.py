"""The entry point is plain C that checks its own arguments, for callers that are not Python."""

import ctypes

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import programs
from tilery.abi.dlpack import DLDataType, DLTensor
from tilery.drivers.c_compiler import find_c_compiler
from tilery.drivers.shared_library import SharedLibrary

# Gives the entry the least that it needs: one thread, and no Python.
CALLER = """
#include "host.c"

static const char *reason;
static _Alignas(64) char scratch[1 << 16];

static int32_t fail(tl_services *services, int32_t status, const char *file, int32_t line, const char *text) {
    reason = text;
    return status;
}

static int32_t run(tl_services *services, tl_block_task *task, const void *data, const int64_t *grid,
                   int64_t scratch_bytes) {
    for (tl_block block = {{0}, scratch}; block.index[0] < grid[0]; block.index[0]++) task(data, &block);
    return TL_STATUS_OK;
}

const char *call(DLTensor *x, DLTensor *y) {
    tl_services services = {run, 0, 0, fail, tl_tensor_is, tl_tensors_may_overlap};
    return tl_entry((void *[]){x, y}, &services) == TL_STATUS_OK ? "" : reason;
}
"""


@pytest.fixture(scope="module")
def call():
    kernel = tilery.compile(programs.scale(T.dynamic("n")), target="cpu")
    compiler = find_c_compiler()
    files = {"kernel.c": kernel.kernel_source, "host.c": kernel.host_source, "caller.c": CALLER}
    flags = [*compiler.feature_flags(kernel.target.cpu.features), "-w", "-shared", "-fPIC"]
    library = SharedLibrary(compiler.build(files, [*flags, "kernel.c", "caller.c", "-lm"]), "caller")
    function = ctypes.CFUNCTYPE(ctypes.c_char_p, *[ctypes.POINTER(DLTensor)] * 2)(library.address_of("call"))
    yield lambda x, y: function(x, y).decode()


def tensor(array, count, **changes):
    fields = {"data": array.ctypes.data, "device_type": 1, "ndim": 1, "dtype": DLDataType(2, 32, 1)}
    return DLTensor(shape=(ctypes.c_int64 * 2)(count, 1), **fields | changes)


def test_it_runs_on_tensors_with_offsets_and_no_strides(call):
    memory = np.arange(200, dtype=np.float32)
    assert call(tensor(memory, 100), tensor(memory, 100, byte_offset=400)) == ""
    assert memory[100:].tolist() == list(range(0, 200, 2))


@pytest.mark.parametrize(
    "count, changes",
    [
        (5, {}),
        (-4, {}),
        (4, {"ndim": 2}),
        (4, {"device_type": 2}),
        (4, {"dtype": DLDataType(0, 32, 1)}),
        (4, {"byte_offset": 2}),
        (4, {"data": None}),
        (4, {"strides": (ctypes.c_int64 * 1)(2)}),
    ],
)
def test_it_refuses_a_wrong_tensor(call, count, changes):
    x, y = np.ones(8, np.float32), np.zeros(8, np.float32)
    assert call(tensor(x, 4), tensor(y, count, **changes)).startswith("Y must be a contiguous tensor")
    assert not y.any()


def test_it_refuses_overlap_and_a_null_tensor(call):
    x = np.ones(8, np.float32)
    assert "overlap" in call(tensor(x, 4), tensor(x, 4, byte_offset=12))
    assert call(None, tensor(x, 4)).startswith("X must be")
