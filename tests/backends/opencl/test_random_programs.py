"""OpenCL against the interpreter. Set TILERY_TEST_SEEDS to `first:stop` for more programs."""

import os

import numpy as np
import pytest

from support.random_programs import Program


# The first has barriers in a branch, which PoCL gets wrong unless another follows it.
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("TILERY_TEST_SEEDS", "0:1").split(":"))))
@pytest.mark.parametrize("target", ["opencl"], indirect=True)
def test_random_program_agrees_with_the_interpreter(target, seed):
    program = Program(seed)
    expected, found = program.run("interpreter"), program.run(target)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], f"{name} of\n{program.source}")
