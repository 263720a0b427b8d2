"""The CPU back end against the interpreter. Set TILERY_TEST_SEEDS to `first:stop` for more programs."""

import os

import numpy as np
import pytest

from support.random_programs import Program

FIRST, STOP = map(int, os.environ.get("TILERY_TEST_SEEDS", "0:24").split(":"))


@pytest.mark.parametrize("seed", range(FIRST, STOP))
def test_random_program_agrees_with_the_interpreter(seed):
    program = Program(seed)
    expected, found = program.run("interpreter"), program.run("cpu")
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], f"{name} of\n{program.source}")
