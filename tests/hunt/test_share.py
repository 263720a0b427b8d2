"""A seeded share of the random tile programs, against the interpreter. `support.hunting` runs any number."""

import pytest

from support.hunting import SHARE, compare, seeded

GPUS = ["cuda-sim", "opencl", "vulkan", "cuda-sim", "cuda-sim -arch=sm_90a"]


@pytest.mark.parametrize("number", SHARE)
def test_on_the_cpu(number):
    assert compare(seeded(number), "cpu", reads_back=number % 10 == 0)


@pytest.mark.parametrize(
    "target, number", [(GPUS[number % 5], number) for number in SHARE], indirect=["target"]
)
def test_on_a_gpu(target, number):
    assert compare(seeded(number), target, reads_back=number % 13 == 4)
