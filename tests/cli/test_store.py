from pathlib import Path

import numpy as np
import pytest

import tilery


@pytest.fixture
def cache(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_info_and_clear_create_nothing(cli, cache):
    assert cli("cache info --json")["kernels"] == cli("cache clear --json")["kernels"]
    assert str(cache) in cli("cache info") and not cache.exists()


def test_clear_removes_only_what_tilery_wrote(cli, cache, tmp_path):
    cli("show kernels.py:bare --target interpreter")
    (entry,) = cache.glob("kernels/*")
    assert cli("cache info --json")["kernels"] == {"count": 1, "size_bytes": entry.stat().st_size}
    record, library = f"tuning/f-{'0' * 32}.json", f"elsewhere/runtime-{'0' * 24}-{'0' * 24}.so"
    kept = [cache / name for name in ("notes", "kernels/notes.kernel", "tuning/mine.json", library)]
    for path in (*kept, cache / record):
        path.parent.mkdir(exist_ok=True)
        path.write_text("kept")
    (cache / "runtime").symlink_to(cache / "elsewhere")
    (link := cache / "kernels" / f"{'0' * 64}.kernel").symlink_to(cache / "notes")

    assert "Tuning records are kept" in cli("cache clear")
    assert not entry.exists() and (cache / record).exists()
    assert cli("cache clear --tuning --json")["tuning"]["count"] == 1
    assert not (cache / record).exists() and all(path.read_text() == "kept" for path in (*kept, link))


def test_an_unknown_action_is_a_wrong_call(cli):
    assert "purge" in cli("cache purge", status=2)


def test_export_writes_a_folder_that_loads(cli):
    report = cli("export kernels.py:factory size=4 factor=3.0 -o out --json")
    assert report["files"] == ["kernel.h", "libkernel.so", "manifest.json", "src/"]
    assert tilery.load("out")(np.ones(4, np.float32)).tolist() == [3] * 4


def test_export_leaves_other_folders_alone(cli):
    assert "is not an export" in cli("export kernels.py:bare -o .", status=2)
    assert Path("kernels.py").exists()
