import numpy as np

import tilery
from support.toolchains import require_module


def test_the_ir_reads_back(cli):
    func = tilery.from_source(cli("show kernels.py:eager M=3 N=5 --stage ir"))
    assert [param.name for param in func.params] == ["X", "step", "Y"]


def test_the_stages_are_the_kernels_own(cli):
    kernel = tilery.compile(tilery.from_source(cli("show kernels.py:plain --stage ir")))
    assert cli("show kernels.py:plain").strip() == kernel.kernel_source.strip()
    assert "Gemm" not in cli("show kernels.py:plain --stage lowered --json")["text"]
    assert cli("show kernels.py:plain --stage host") != cli("show kernels.py:plain --stage source")


def test_a_definition_shows_its_bindings(cli):
    (definition,) = cli("show kernels.py:eager --stage definition --json")["definitions"]
    assert [(each["name"], each["visibility"]) for each in definition["buffers"]] == [
        ("X", "read"),
        ("Y", "read_write"),
    ]
    assert "scalars: 1 of int32" in cli("show kernels.py:eager --stage definition")


def test_only_cuda_has_ptx(cli):
    assert "only CUDA" in cli("show kernels.py:plain --stage ptx -t cpu", status=2)


def test_the_layout_gives_each_element_a_register_of_its_own(cli):
    require_module("cuda")
    (fragment,) = cli("show kernels.py:plain --stage layout --json")["fragments"]
    places = zip(np.ravel(fragment["threads"]), np.ravel(fragment["registers"]), strict=True)
    assert sorted(places) == [(thread, register) for thread in range(128) for register in range(8)]
    assert "c: float32 (32, 32), in 8 registers" in cli("show kernels.py:plain --stage layout")
    assert "only GPU" in cli("show kernels.py:plain --stage layout -t cpu", status=2)
