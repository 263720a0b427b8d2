import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.toolchains import require_module
from tilery import ptxsim
from tilery.drivers.nvrtc import compile_to_ptx
from tilery.errors import remember_lines


@pytest.fixture(scope="session")
def triton(tmp_path_factory):
    """The contents of triton_kernels.py."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        require_module("triton")
        yield SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("triton_kernels.py"))))


@pytest.fixture(scope="session")
def cuda():
    """Runs a kernel given as parameters and a body, in which `t` is the thread and `b` the block."""
    require_module("cuda")

    compile_once = functools.cache(compile_to_ptx)

    def run(
        parameters, body, *args, grid=1, block=64, shared_bytes=0, cluster=None, arch="sm_80", prelude=""
    ):
        head = f'{prelude} extern "C" __global__ void k({parameters})'
        source = f"{head} {{ int t = threadIdx.x, b = blockIdx.x; {body} }}"
        remember_lines("/k.cu", source)
        return ptxsim.run(compile_once(source, "/k.cu", arch), "k", grid, block, args, shared_bytes, cluster)

    return run
