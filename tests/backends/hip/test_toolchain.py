"""What hipRTC makes of the generated HIP. None of it has run on a device."""

import pytest

import tilery
from examples import attention, matmul
from support import programs
from support.toolchains import require
from tilery.drivers import rocm


@pytest.fixture(autouse=True)
def _hiprtc():
    require(rocm.find_library("hiprtc") is not None, "hipRTC")


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_matmul_and_attention_do_not_spill(arch):
    with tilery.Target(f"hip -arch={arch}"):
        kernels = [
            matmul.matmul(1024, 1024, 1024, dtype="float16"),
            attention.attention(1, 4, 512, 64, True, 64, 64, "float16", 1),
        ]
    for kernel in kernels:
        assert kernel.resources.registers > 0
        assert (kernel.resources.spill_bytes, kernel.resources.stack_bytes) == (0, 0)
    assert "__shfl_xor" in kernels[1].kernel_source


def test_an_architecture_that_hiprtc_lacks_is_an_error_and_no_crash():
    with pytest.raises(tilery.TileryError, match=r"gfx9ff|hipRTC"), pytest.warns(tilery.TileryWarning):
        tilery.compile(programs.scale(), target="hip -arch=gfx9ff")
