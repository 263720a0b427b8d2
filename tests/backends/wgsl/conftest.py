import pytest

import tilery
from support.toolchains import require
from tilery.drivers.devices import attached


@pytest.fixture
def vulkan():
    require(attached("vulkan") is not None, "wgpu and a Vulkan device")
    with tilery.Target("vulkan") as target:
        yield target
