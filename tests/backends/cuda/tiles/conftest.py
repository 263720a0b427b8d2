import pytest

from support.toolchains import require_module


@pytest.fixture(autouse=True)
def _nvrtc():
    require_module("cuda")
