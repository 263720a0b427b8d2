from collections import defaultdict
from types import SimpleNamespace

import pytest

import tilery
from tilery.drivers import webgpu


@pytest.fixture
def having(monkeypatch):
    """Has `wgpu` list adapters of these names, types and APIs."""

    def install(*rows):
        fields = ("device", "adapter_type", "backend_type")
        adapters = [
            SimpleNamespace(
                info=dict(zip(fields, row, strict=True), description="Mesa 22.3.6"), limits=defaultdict(int)
            )
            for row in rows
        ]
        wgpu = SimpleNamespace(gpu=SimpleNamespace(enumerate_adapters_sync=lambda: adapters))
        monkeypatch.setattr(webgpu, "importlib", SimpleNamespace(import_module=lambda name: wgpu))
        found = webgpu._all_adapters.__wrapped__()
        monkeypatch.setattr(webgpu, "_all_adapters", lambda: found)
        return found

    return install


def test_vulkan_takes_only_its_own_adapters_and_webgpu_the_best(having):
    having(
        ("software", "CPU", "Vulkan"),
        ("card", "DiscreteGPU", "OpenGL"),
        ("chip", "IntegratedGPU", "Vulkan"),
        ("card", "DiscreteGPU", "D3D12"),
    )
    assert webgpu.find_adapter("vulkan").name == "chip on Vulkan"
    assert [each.name for each in webgpu.devices("webgpu")][:2] == ["card on D3D12", "chip on Vulkan"]


def test_a_driver_that_cuts_loops_is_refused_by_name(having):
    (adapter,) = having(("llvmpipe", "CPU", "Vulkan"))
    adapter.cuts_loops = True
    assert webgpu.devices("vulkan") == []
    with pytest.raises(
        tilery.TargetError, match=r"llvmpipe on Vulkan \(Mesa 22.3.6\), which silently stops loops"
    ):
        webgpu.find_adapter("vulkan")


def test_no_adapter_of_the_api(having):
    having(("chip", "IntegratedGPU", "Metal"))
    with pytest.raises(tilery.TargetError, match="finds no device"):
        webgpu.find_adapter("vulkan")
