"""Lowered tiles against the interpreter. Set TILERY_TEST_SEEDS to `first:stop` for more programs."""

import os
from functools import partial

import numpy as np
import pytest

from support.lowered_tiles import MODELS, interpreted
from support.random_fragments import FragmentProgram
from support.random_programs import Program

FIRST, STOP = map(int, os.environ.get("TILERY_TEST_SEEDS", "9:13").split(":"))


@pytest.mark.parametrize("seed", range(FIRST, STOP))
@pytest.mark.parametrize("kind", [Program, FragmentProgram])
def test_random_program_agrees_with_the_interpreter(kind, seed):
    program, model = kind(seed), list(MODELS.values())[seed % len(MODELS)]
    expected, found = program.run("interpreter"), program.run(partial(interpreted, model=model))
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], f"{name} of\n{program.source}")
