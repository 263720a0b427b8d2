from pathlib import Path

import pytest

from support.toolchains import require_module

require_module("cuda")

RACY = """\
import tilery.language as T

@T.prim_func
def scatter(Out: T.Tensor(4, "int32"), step: T.int32):
    with T.Kernel(4, threads=1) as b:
        Out[b // step] = b + 1
"""


def test_a_clean_program_shows_its_costs_beside_its_lines(cli):
    text = cli("check kernels.py:factory size=1024")
    assert "factory on cuda-sim -arch=sm_80" in text and "no findings" in text and "registers" in text
    assert "0 bank conflicts, 256 global sectors" in text and "  Y[i] = X[i] * factor" in text


def test_a_finding_quotes_the_users_line_and_fails(cli):
    Path("racy.py").write_text(RACY)
    assert cli("check racy.py step=1 --json")["findings"] == []
    assert "    Out[b // step] = b + 1" in cli("check racy.py step=2", status=1)
    report = cli("check racy.py step=2 --target sm_90a --json", status=1)
    (finding,) = report["findings"]
    assert (report["target"], finding["kind"], finding["line"]) == ("cuda-sim -arch=sm_90a", "race", 6)


def test_an_edited_source_is_checked(cli):
    source = cli("show kernels.py:factory size=8 -t cuda-sim")
    Path("edit.cu").write_text(source.replace("&X[", "&X[8 + ").replace("= X[", "= X[8 + "))
    (finding,) = cli("check kernels.py:factory size=8 --source edit.cu --json", status=1)["findings"]
    assert (finding["kind"], Path(finding["file"]).name) == ("out_of_bounds", "edit.cu")


@pytest.mark.parametrize(
    "options, message",
    [("--grid 2", "are for .ptx and .cu files"), ("-t cpu", "runs CUDA, and not cpu"), ("sise=1", "size")],
)
def test_wrong_calls(cli, options, message):
    assert message in cli(f"check kernels.py:plain {options}", status=2)


def test_show_compiles_for_cuda_unless_told_otherwise(cli):
    assert ".target sm_80" in cli("show kernels.py:factory size=8 --stage ptx")
    assert "sm_90" in cli("show kernels.py:factory size=8 --stage sass -t 'cuda -arch=sm_90'")


def test_the_sanitizer_points_to_check_for_a_gpu(cli):
    assert "use tilery check" in cli("run kernels.py:plain -t cuda-sim --sanitize", status=2)
