import pytest

import tilery
from support.toolchains import require_module


@pytest.fixture(autouse=True)
def _hopper():
    require_module("cuda")
    with tilery.Target("cuda-sim -arch=sm_90a"):
        yield
