"""The shared suite: what every target must do, checked through the public API against NumPy."""

import pytest


@pytest.fixture(autouse=True)
def _on_every_target(target):
    """Kernels here name no target, so they compile for the one that the fixture makes current."""
