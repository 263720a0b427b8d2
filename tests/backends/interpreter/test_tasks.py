"""Tasks that split and merge, against plain lockstep."""

import numpy as np
import pytest

from support.random_programs import Program
from tilery.backends.interpreter import launch


@pytest.mark.parametrize("seed", range(6))
def test_a_program_that_never_waits_gives_the_same_as_tasks(monkeypatch, seed):
    program = Program(seed)
    expected = program.run("interpreter")
    monkeypatch.setattr(launch, "is_concurrent", lambda _: True)
    found = program.run("interpreter")
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], f"{name} of\n{program.source}")
