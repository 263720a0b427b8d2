from dataclasses import replace

import pytest

import tilery
from support import programs
from tilery.passes.remarks import collect_remarks, remark
from tilery.passes.runner import run_passes


def drop_parameters(func):
    return replace(func, params=())


def test_verifying_each_pass_names_the_one_that_broke_the_ir():
    assert run_passes(programs.scale(), [drop_parameters], verify_each=False).params == ()
    with pytest.raises(tilery.CompileError) as caught:
        run_passes(programs.scale(), [lambda func: func, drop_parameters], verify_each=True)
    assert "drop_parameters" in caught.value.__notes__[0]


def test_remarks_are_collected_once_and_only_when_asked_for():
    remark("nobody listens")
    with collect_remarks() as notes:
        for _ in range(2):
            remark("slow", tilery.errors.Span("kernel.py", 3))
    assert notes == ["kernel.py:3: slow"]
