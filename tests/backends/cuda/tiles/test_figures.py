"""The examples against Triton's kernels with the same tiles, as the simulator and the assembler see them."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.toolchains import require_module
from tilery.backends.gpu.host.program import Program


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        patch.setattr("sys.path", [*sys.path])
        require_module("triton")
        yield SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[4] / "benchmarks/gpu.py")))


CASES = {
    "matmul x32": lambda benchmark: benchmark.matmul(128, 128, 256, (128, 128, 32)),
    "matmul x64": lambda benchmark: benchmark.matmul(128, 128, 256, (128, 128, 64)),
    "attention": lambda benchmark: benchmark.attention(1, 192, 64, False, (64, 64)),
}


def assert_is_clean(kernel, opcodes):
    sass = kernel.get_sass()
    assert all(opcode in sass for opcode in opcodes)
    assert not kernel.resources.stack_bytes and not kernel.last_report.bank_conflicts
    assert not kernel.remarks  # So no fragment passes through shared memory.


@pytest.mark.parametrize("name", CASES)
def test_sm_80_executes_about_as_much_as_triton(benchmark, name):
    case = CASES[name](benchmark)
    kernel, theirs = benchmark.simulate_ours(case, "sm_80"), benchmark.simulate_triton(case, "sm_80")
    ours = kernel.last_report
    assert_is_clean(kernel, ("HMMA", "LDSM", "LDGSTS"))
    assert ours.instructions["mma"] == theirs.instructions["mma"]
    assert ours.instructions.total() <= 1.2 * theirs.instructions.total()


@pytest.mark.parametrize("name", ["matmul x64", "attention"])
def test_sm_90a_takes_wgmma_unserialised(benchmark, name):
    kernel = benchmark.simulate_ours(CASES[name](benchmark), "sm_90a")
    assert_is_clean(kernel, ("HGMMA", "UTMALDG"))
    assert b"serialized" not in Program.of(kernel.artifact).parts["log"]
