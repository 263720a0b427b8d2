import sys
from pathlib import Path

import numpy as np
import pytest

from support.toolchains import require_module
from tilery.drivers.nvrtc import compile_to_ptx

SOURCE = """\
__global__ void reverse(const float *x, float *y, int n, float scale) {
    __shared__ float s[256];
    s[2 * threadIdx.x] = x[threadIdx.x] * scale;
#ifndef RACY
    __syncthreads();
#endif
    if (threadIdx.x < n) y[threadIdx.x] = s[2 * (blockDim.x - 1 - threadIdx.x)];
}
"""


@pytest.fixture(autouse=True)
def source(cli):
    require_module("cuda")
    Path("reverse.cu").write_text(SOURCE)


def test_a_clean_kernel_shows_its_costs_beside_its_source(cli):
    np.save("x.npy", np.ones(64, np.float32))
    text = cli("check reverse.cu:reverse x.npy float32[64]=0 64 0.5 --block 64")
    assert "no findings" in text and "assumed" not in text
    assert next(line for line in text.splitlines() if "reverse.cu:3  s[2 *" in line).split()[1:3] == [
        "2",
        "8",
    ]


def test_a_finding_quotes_both_lines_and_fails(cli):
    text = cli("check reverse.cu -D RACY", status=1)
    assert "assumed the arguments float32[1048576] float32[1048576] 256 1.0" in text
    assert "reverse.cu:7: race" in text and "    s[2 * threadIdx.x] = x[threadIdx.x] * scale;" in text


def test_ptx_is_checked_too_and_reported_as_json(cli):
    Path("reverse.ptx").write_text(compile_to_ptx(SOURCE, "reverse.cu"))
    report = cli("check reverse.ptx --json")
    assert (report["findings"], report["bank_conflicts"], report["instructions"]["bar"]) == ([], 8, 4)
    (finding,) = cli("check reverse.ptx bfloat16[255] --json", status=1)["findings"]
    assert (finding["kind"], finding["line"]) == ("out_of_bounds", 3)


@pytest.mark.parametrize(
    "line, message",
    [
        ("kernel.txt", "not a .py, .ptx or .cu file"),
        ("absent.ptx", "cannot read absent.ptx"),
        ("reverse.cu:other", "has no kernel other"),
        ("reverse.cu null null 1 1 1", "takes 4 arguments"),
        ("reverse.cu float33[4]", "cannot pass 'float33[4]'"),
        ("reverse.cu absent.npy", "cannot pass 'absent.npy'"),
        ("reverse.cu null null 99999999999", "cannot pass"),
        ("reverse.cu --grid 2x2", "not a list of sizes"),
        ("reverse.cu --block 2048", "at most 1024"),
    ],
)
def test_a_wrong_call_is_named(cli, line, message):
    assert message in cli(f"check {line}", status=2)


def test_bad_cuda_gives_the_compiler_s_message(cli):
    Path("bad.cu").write_text("\n__global__ void k() { missing(); }")
    text = cli("check bad.cu", status=1)
    assert text.startswith("error: bad.cu:2:") and '"missing" is undefined' in text


def test_without_nvrtc_the_error_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert "tilery[cuda]" in cli("check reverse.cu", status=1)


def test_a_cluster_and_a_tensor_map_are_given_on_the_command_line(cli):
    Path("ring.cu").write_text("""
        struct alignas(64) Map { char bytes[128]; };
        __global__ void ring(const __grid_constant__ Map map, int *y) {
            __shared__ int s;
            s = 7;
            asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
            y[blockIdx.x] = *(int *)__cluster_map_shared_rank(&s, (blockIdx.x + 1) % 4);
            asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
        }
    """)
    command = "check ring.cu float16[256,64]@64,64/128 int32[4] --block 1"
    assert "grid (4), block (1), cluster (4)\nno findings" in cli(f"{command} --cluster 4")
    assert "rank 2, outside its cluster of 2" in cli(f"{command} --cluster 2 -t sm_90a", status=1)
    assert "must be given" in cli("check ring.cu --cluster 4", status=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_be_saved_as_windows_saves_it(cli, encoding):
    text = ".version 8.0\n.target sm_80\n.entry k() { ret; } // größe\n"
    Path("K.PTX").write_text(text, encoding, newline="\r\n")
    assert "no findings" in cli("check K.PTX")


def test_lines_are_quoted_from_a_file_of_any_name(cli):
    Path("数据é.cu").write_text(SOURCE)
    assert "数据é.cu:3  s[2 *" in cli("check 数据é.cu --block 64")


def test_a_nul_does_not_silently_end_the_source(cli):
    Path("cut.cu").write_text(f"\n\0{SOURCE}")
    assert "cut.cu:2: cut.cu holds a NUL" in cli("check cut.cu", status=1)
