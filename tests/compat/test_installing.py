"""A file written for TileLang and a GPU runs with no edit."""

import subprocess
import sys

from support.toolchains import require_module

KERNELS = """
import tilelang
import tilelang.language as T
from tilelang.autotuner import autotune
from tvm import DataType, tirx
from tvm.script import tirx as TX

@tilelang.jit(out_idx=[1], target="cuda -arch=sm_90a")
def doubling(n):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                Y[i] = X[i] * DataType("int16").bits / 8
    return main
"""
SCRIPT = """
import sys
from kernels import doubling, tilelang
assert "torch" not in sys.modules
import torch

assert torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
gpu = torch.cuda.get_device_properties(0)
assert (gpu.shared_memory_per_block, gpu.shared_memory_per_block_optin, gpu.warp_size) == (49152, 166912, 32)
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
x = torch.ones(3, device="cuda") + torch.ones(3).cuda() + torch.ones(3).to("cuda:0", torch.float32)
x += torch.nn.Linear(3, 3).to("cuda").cuda()(x).detach() * 0
generator = torch.Generator(device="cuda").manual_seed(1)
x += torch.rand(3, generator=generator, device="cuda") * torch.zeros(3, pin_memory=True).to(0)
torch.cuda.set_rng_state(torch.cuda.get_rng_state())
torch.set_default_device("cuda")
y = doubling(3)(x + torch.zeros(3))
end.record()
torch.cuda.synchronize()
assert y.device == torch.device("cuda", 0) and start.elapsed_time(end) > 0
print(y.tolist(), sys.argv[1:], __name__, tilelang.__name__)
"""


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300)


def test_a_script_for_cuda_runs_and_says_once_where(tmp_path):
    torch = require_module("torch")
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "script.py").write_text(SCRIPT)
    done = python("-m", "tilery.compat", str(tmp_path / "script.py"), "--size", "3", cwd="/")
    assert done.stdout == "[6.0, 6.0, 6.0] ['--size', '3'] __main__ tilery\n", done.stderr
    assert done.stderr.count("no CUDA device is available") == (not torch.cuda.is_available())


def test_an_alias_is_the_same_module_and_a_missing_one_is_missing(tmp_path):
    code = """
import sys, tilery.compat, tilery.language
tilery.compat.install(); tilery.compat.install()
import tilelang.jit, tilelang.language, tilelang.utils.tensor, tvm.tirx
assert tilelang is tilery and callable(tilelang.jit) and tvm is tilery.tvm
assert sys.modules["tilelang.language"] is tilery.language and tilery.__spec__.name == "tilery"
import tilelang.absent
"""
    assert python("-c", code, cwd=tmp_path).stderr.endswith("No module named 'tilelang.absent'\n")


def test_the_real_tilelang_is_not_half_replaced(tmp_path):
    (tmp_path / "tilelang.py").touch()
    done = python("-c", "import tilelang, tilery.compat; tilery.compat.install()", cwd=tmp_path)
    assert "tilelang has been imported already" in done.stderr


def test_a_missing_script_is_named(tmp_path):
    done = python("-m", "tilery.compat", "absent.py", cwd=tmp_path)
    assert done.returncode and done.stderr.startswith("there is no file absent.py\nusage:")
