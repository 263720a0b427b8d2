"""Entries survive damage, crashes, races and a disk that cannot be written."""

import errno
import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilery
from support import programs
from support.programs import finish, run_python, start_python
from tilery.cache import directory


def is_hit(n=8, target="interpreter"):
    kernel = tilery.compile(programs.scale(n), [1], target=target)
    np.testing.assert_array_equal(kernel(np.ones(n, np.float32)), 2)
    return kernel.from_cache


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": os.unlink,
    "flipped": flip_a_bit,
    "newer": lambda path: path.write_bytes(path.read_bytes().replace(b"kernel 1", b"kernel 2", 1)),
    "shared": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    is_hit(target="cpu")
    (entry,) = cache.glob("kernels/*")
    DAMAGES[damage](entry)
    assert [is_hit(target="cpu"), is_hit(target="cpu")] == [False, True]


def test_an_entry_under_another_name_is_not_taken(cache):
    is_hit(8), is_hit(9)
    first, second = cache.glob("kernels/*")
    first.write_bytes(second.read_bytes())
    assert sorted([is_hit(8), is_hit(9)]) == [False, True]


def test_rebuilding_the_runtime_library_counts_as_compiling(cache):
    code = "print(tilery.compile(programs.scale(), target='cpu').from_cache)"
    run_python(code)
    (library,) = cache.glob("runtime/*")
    flip_a_bit(library)
    assert [run_python(code), run_python(code)] == ["False", "True"]


def test_entries_are_private_whatever_the_umask(cache):
    previous = os.umask(0)
    try:
        is_hit()
    finally:
        os.umask(previous)
    assert [path.stat().st_mode & 0o777 for path in (cache, *sorted(cache.rglob("*")))] == [
        0o700,
        0o700,
        0o600,
    ]


@pytest.mark.parametrize("folder", [".", "kernels"])
def test_a_directory_that_others_can_write_is_not_used(cache, folder):
    is_hit()
    (cache / folder).chmod(0o777)
    with pytest.warns(tilery.TileryWarning, match="another user can write"):
        assert not is_hit()


def test_eight_threads_share_an_empty_cache(cache):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: is_hit(8 + index % 2, "cpu"), range(8)))
    assert len(list(cache.glob("kernels/*"))) == 2 and is_hit(9, "cpu")


def test_eight_processes_share_an_empty_cache(cache):
    code = "assert tilery.compile(programs.scale(), [1], target='cpu')(np.ones(8, np.float32))[7] == 2"
    for process in [start_python(code) for _ in range(8)]:
        finish(process)
    assert len(list(cache.glob("kernels/*"))) == 1


def test_a_writer_that_is_killed_leaves_only_a_draft_that_is_swept(cache, monkeypatch):
    process = start_python("""
        import os, signal
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        tilery.compile(programs.scale(), [1], target="interpreter")
    """)
    process.communicate(timeout=300)
    assert process.returncode == -signal.SIGKILL
    (draft,) = cache.glob("kernels/.draft-*")
    assert [is_hit(), is_hit()] == [False, True]
    os.utime(draft, (1, 1))
    monkeypatch.setenv("TILERY_CACHE_MAX_SIZE", "100K")
    is_hit(9)
    assert not draft.exists()


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_a_disk_that_cannot_be_written_gives_one_warning_and_still_serves(cache, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    is_hit(8)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [is_hit(n) for n in (8, 9, 10, 9)] == [True, False, False, False]
    assert len(caught) == 1 and os.strerror(code) in str(caught[0].message)
    assert len(list(cache.glob("kernels/*"))) == 1


def test_the_least_recently_used_are_evicted_and_nothing_else(cache, monkeypatch):
    for n in (11, 12, 13):
        is_hit(n)
    entries = list(cache.glob("kernels/*"))
    for entry in entries:
        os.utime(entry, (1, 1))
    (cache / "tuning").mkdir()
    kept = [cache / "tuning" / f"scale-{'0' * 32}.json", cache / "kernels" / "notes.txt"]
    for path in kept:
        path.write_bytes(bytes(100_000))
    monkeypatch.setenv("TILERY_CACHE_MAX_SIZE", str(int(entries[0].stat().st_size * 3.9)))
    assert is_hit(11) and is_hit(13) and not is_hit(14)
    assert [is_hit(n) for n in (11, 13, 14, 12)] == [True, True, True, False]
    assert all(path.exists() for path in kept)


def test_the_cap_holds_with_few_scans(cache, monkeypatch, rng):
    scans, listing = [], directory.stored_files
    monkeypatch.setattr(directory, "stored_files", lambda folder: scans.append(folder) or listing(folder))
    monkeypatch.setenv("TILERY_CACHE_MAX_SIZE", "300")
    monkeypatch.setattr(directory, "_TRIMS_PER_CAP", 50)
    for _ in range(400):
        directory.write(rng.bytes(32).hex(), b"x")
    assert 270 <= len(os.listdir(cache / "kernels")) <= 300 and len(scans) < 100


def test_a_cap_that_is_no_size_is_an_error(cache, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_MAX_SIZE", "lots")
    with pytest.raises(tilery.TileryError, match="TILERY_CACHE_MAX_SIZE must be a size"):
        is_hit()
