import os

import pytest

import tilery
from tilery import settings


def test_threads_default_to_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setenv("TILERY_NUM_THREADS", "")
    assert 1 <= settings.num_threads() <= os.cpu_count()
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3}, raising=False)
    assert settings.num_threads() == 1
    monkeypatch.setenv("TILERY_NUM_THREADS", " 7 ")
    assert settings.num_threads() == 7


@pytest.mark.parametrize("text", ["0", "-2", "two", "1.5", "100000", "9" * 5000])
def test_a_bad_thread_count_is_named(monkeypatch, text):
    monkeypatch.setenv("TILERY_NUM_THREADS", text)
    with pytest.raises(tilery.TileryError, match="TILERY_NUM_THREADS must be a whole number"):
        settings.num_threads()


def test_the_cache_directory_is_absolute(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILERY_CACHE_DIR", "here")
    assert settings.cache_dir() == tmp_path.resolve() / "here"
    monkeypatch.delenv("TILERY_CACHE_DIR")
    assert settings.cache_dir().name == "tilery"


def test_the_cache_switches_override_the_environment(monkeypatch):
    monkeypatch.setattr(settings, "_cache_switch", None)
    assert tilery.is_cache_enabled()
    monkeypatch.setenv("TILERY_DISABLE_CACHE", "maybe")
    with pytest.raises(tilery.TileryError, match="TILERY_DISABLE_CACHE must be 0 or 1, but is 'maybe'"):
        tilery.is_cache_enabled()
    monkeypatch.setenv("TILERY_DISABLE_CACHE", "True")
    assert not tilery.is_cache_enabled()
    tilery.enable_cache()
    assert tilery.is_cache_enabled()
    tilery.disable_cache()
    assert not tilery.is_cache_enabled()
