import pytest

import tilery
from support import programs


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache directory. This process has the runtime library already."""
    tilery.compile(programs.scale(1), target="cpu")
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
